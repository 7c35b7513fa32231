"""Finding the files of a `source`: a hub name, a folder, an .onnx file, bytes or a ModelProto."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.models.decoders import DECODERS
from workbench.models.encoders import ENCODERS
from workbench.runtime import checks
from workbench.runtime.cache import cache_folder, digest
from workbench.runtime.files import read_json, stamp, write_json

HUB_SECONDS = 10  # for the first answer
MAX_SIZE = 1 << 24  # of a layer, or a count of layers, heads or positions
_SIZE = f"a whole number from 1 to {MAX_SIZE:,}"
_FITS: dict[str, Callable[[Any], bool]] = {
    _SIZE: lambda value: type(value) is int and 0 < value <= MAX_SIZE,
    "a number": lambda value: isinstance(value, int | float),
    "a string": lambda value: isinstance(value, str),
    "strings by name": lambda value: isinstance(value, dict) and {*map(type, value.values())} <= {str, type(None)},
    "file names by weight": lambda value: isinstance(value, dict) and {*map(type, value.values())} <= {str},
}
_SETTINGS = {
    "config.json": {"model_type": "a string"},
    "model.safetensors.index.json": {"weight_map": "file names by weight"},
    "sentence_bert_config.json": {"max_seq_length": "a number"},
    "config_sentence_transformers.json": {
        "prompts": "strings by name",
        "default_prompt_name": "a string",
        "truncate_dim": _SIZE,
    },
}
_SIZES = (
    "d_kv d_model decoder_attention_heads decoder_layers dim encoder_attention_heads encoder_layers head_dim "
    "hidden_size max_position_embeddings n_embd n_head n_heads n_layer n_layers n_positions num_attention_heads "
    "num_decoder_layers num_heads num_hidden_layers num_key_value_heads num_layers relative_attention_max_distance "
    "vocab_size"
)
_HOME_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Folder:
    """The files of a model on this disk, by their names relative to the folder."""

    def __init__(self, path: Path) -> None:
        self.root, self.label = path, str(path)
        self.used: dict[str, list[int]] = {}  # each file that was fetched, with its size and time then

    def is_unchanged(self) -> bool:
        return all(self.has(name) and stamp(self.root / name) == known for name, known in self.used.items())

    def has(self, name: str) -> bool:
        return (self.root / name).is_file()

    def names(self, suffix: str) -> list[str]:
        found = [*self.root.glob(f"*{suffix}"), *self.root.glob(f"*/*{suffix}")]
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def fetch(self, name: str) -> Path:
        path = self._place(name)
        self.used.setdefault(name, stamp(path))
        return path

    def _place(self, name: str) -> Path:
        if PurePosixPath(name).is_absolute() or ".." in re.split(r"[/\\]", name):
            raise ValueError(f"{self.label} refers to {name!r}, which is outside its folder.")
        if not self.has(name):
            raise FileNotFoundError(f"{self.label} has no file {name!r}.")
        return self.root / name

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        """A settings file, or {} if there is none."""
        content = read_json(self.fetch(name)) if required or self.has(name) else {}
        if not isinstance(content, dict):
            raise ValueError(f"{name} of {self.label} must hold a JSON object.")
        return _checked_settings(content, name, self.label)

    def fingerprint(self, names: list[str]) -> list[Any]:
        """Something that changes whenever one of these files does."""
        statuses = [self.fetch(name).stat() for name in names]
        return [str(self.root.resolve()), names, [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]]


class HubRepository(Folder):
    """One commit of a Hugging Face repository. Files are downloaded when first asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        # huggingface_hub takes longer to import than a cached model takes to load, so its answer is remembered.
        places = [os.environ.get(variable) for variable in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
        memo = cache_folder() / "listings" / f"{digest([name, revision, places])}.json"
        try:
            root, self._names = read_json(memo)
            reference = Path(root).parents[1] / "refs" / (revision or "main")
            current = Path(root).is_dir() and Path(root).name in (revision, _read_reference(reference))
        except (OSError, ValueError, TypeError, IndexError):
            current = False
        if not current:
            root, self._names = _list_snapshot(name, revision)
            with contextlib.suppress(OSError):
                write_json(memo, [root, self._names])
        self.root, self.label = Path(root), name

    def __reduce__(self) -> tuple[Any, ...]:
        return HubRepository, (self.label, self.root.name)  # the same commit, from that machine's own cache

    def has(self, name: str) -> bool:
        return name in self._names

    def names(self, suffix: str) -> list[str]:
        return sorted(name for name in self._names if name.endswith(suffix))

    def fetch(self, name: str) -> Path:
        path = self._place(name)
        if not path.is_file():
            from huggingface_hub import hf_hub_download

            with _hub_errors(self.label):
                _reach_hub()
                hf_hub_download(self.label, name, revision=self.root.name)
        return path

    def fingerprint(self, names: list[str]) -> list[Any]:
        return [self.label, self.root.name, names]


def _checked_settings(settings: dict[str, Any], name: str, label: str) -> dict[str, Any]:
    """Those that are read here must be of their kind. One that is null counts as left out."""
    kinds = _SETTINGS.get(PurePosixPath(name).name, {})
    if kinds and str(settings.get("model_type")) in ENCODERS | DECODERS:  # other architectures' sizes may be lists
        kinds = kinds | dict.fromkeys(_SIZES.split(), _SIZE)
    for key, kind in kinds.items():
        if settings.get(key) is None:
            settings.pop(key, None)
        elif not _FITS[kind](settings[key]):
            raise ValueError(f"{key} in {name} of {label} must be {kind}, not {settings[key]!r:.60}.")
    return settings


def _read_reference(path: Path) -> str | None:
    return path.read_text().strip() if path.is_file() else None


def _list_snapshot(name: str, revision: str | None) -> tuple[str, list[str]]:
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    def listed(offline: bool) -> tuple[str, list[str]]:
        root = hub.snapshot_download(name, revision=revision, allow_patterns="config.json", local_files_only=offline)
        return root, [file.path for file in hub.get_cached_repo_tree(name, revision=Path(root).name)]

    with _hub_errors(name):
        try:
            return listed(offline=True)
        except (CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
            _reach_hub()
            return listed(offline=False)


def _reach_hub() -> None:
    """Any answer will do. With none, huggingface_hub would wait for ever, or retry for minutes."""
    from huggingface_hub import constants, get_session

    get_session().head(constants.ENDPOINT, timeout=HUB_SECONDS, follow_redirects=False)


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{name} has no such revision on the Hugging Face Hub.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status not in (401, 403, 404):
            raise ConnectionError(f"The Hugging Face Hub answered {status} for {name}. Try again later.") from None
        raise FileNotFoundError(
            f"{name!r} is neither a file or folder here nor a model that the Hugging Face Hub will give you. "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        ) from None
    except (
        errors.LocalEntryNotFoundError,
        errors.CachedRepoTreeNotFoundError,
        errors.OfflineModeIsEnabled,
        httpx2.TransportError,
    ):
        raise ConnectionError(
            f"{name!r} is not a local path, is not (fully) in the cache, and the Hugging Face Hub did not supply it. "
            "Check the name and the network, or pass the folder of a copy. For the course's models, run "
            "`workbench download` where there is a network, and set HF_HUB_CACHE to a copy of its folder."
        ) from None


@dataclass(frozen=True)
class Source:
    """A folder of files, one of which may have been chosen as the graph, or else a graph in memory."""

    folder: Folder | None = None
    file: str | None = None
    content: bytes | None = field(default=None, repr=False)
    bare: bool = False  # the user gave a graph, not a model's folder

    @property
    def label(self) -> str:
        if self.folder is None:
            return "the model"
        return str(self.folder.root / self.file) if self.bare and self.file else self.folder.label

    def home(self) -> Folder | None:
        """Where the settings and the tokenizer are. Hub repositories keep their graphs one level below, in onnx/."""
        folder = self.folder
        if folder and self.bare and folder.root.name == "onnx" and not any(map(folder.has, _HOME_FILES)):
            return Folder(folder.root.parent)
        return folder

    def onnx_file(self, preferred: tuple[str, ...] = ("model.onnx", "onnx/model.onnx")) -> str | None:
        """The chosen graph, else the folder's usual or only one."""
        if self.file or self.folder is None:
            return self.file
        names = self.folder.names(".onnx")
        usual = [name for name in preferred if name in names] or names
        if len(usual) > 1 and usual[0] not in preferred:
            raise ValueError(f"{self.label} has several ONNX files: {checks.listing(names)}. Pick one with file=.")
        return usual[0] if usual else None


def open_source(source: Any, revision: str | None = None, file: str | None = None) -> Source:
    if hasattr(source, "SerializeToString"):
        from google.protobuf.message import EncodeError

        try:
            source = source.SerializeToString()
        except (EncodeError, ValueError):
            raise ValueError("A model over 2 GB cannot be passed in memory. Save it with external data.") from None
    if isinstance(source, bytes | bytearray | memoryview):
        _reject_unused("a model in memory", revision=revision, file=file)
        return Source(content=bytes(source), bare=True)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "source must be a Hugging Face name, a folder, an .onnx path, bytes or an onnx.ModelProto, "
            f"not {type(source).__name__}."
        )
    path = Path(source).expanduser().absolute()
    if path.is_file():
        _reject_unused("a file", revision=revision, file=file)
        return Source(Folder(path.parent), path.name, bare=True)
    if source and path.is_dir():
        _reject_unused("a folder", revision=revision)
        folder = Folder(path)
    elif isinstance(source, str) and _HUB_NAME.fullmatch(source) and path.suffix.lower() != ".onnx":
        folder = HubRepository(source, revision)
    else:
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")
    if file is not None and not folder.has(file):
        if not folder.has(f"onnx/{file}"):
            choices = checks.listing(folder.names(".onnx")) or "none"
            raise FileNotFoundError(f"{folder.label} has no file {file!r}. Its ONNX files: {choices}.")
        file = f"onnx/{file}"
    return Source(folder, file)


def _reject_unused(kind: str, **options: str | None) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}= does not apply to {kind}.")
