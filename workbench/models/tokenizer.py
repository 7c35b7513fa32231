"""A model's tokenizer, without the padding and truncation that its file happened to be saved with."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from workbench.models.source import Folder, Source, open_source
from workbench.runtime.files import write_json

_NO_LIMIT = 10**9  # transformers writes 1e30 for "no limit"


class Tokenizer:
    """Text to ids and back. `prefix` and `suffix` are the special tokens that go around a text."""

    def __init__(self, spec: tokenizers.Tokenizer, settings: dict[str, Any] | None = None) -> None:
        self._spec, self._settings = spec, settings or {}
        self._compiled = spec.compile()
        bare, framed = (self._ids("a", special) for special in (False, True))
        start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        self.prefix, self.suffix = framed[:start], framed[start + len(bare) :]
        self.size = self._compiled.get_vocab_size()
        self.cuts_left = self._settings.get("truncation_side") == "left"
        limit = self._settings.get("model_max_length")
        self.max_length = int(limit) if isinstance(limit, int | float) and limit < _NO_LIMIT else None
        pad = self._compiled.token_to_id(_token_text(self._settings.get("pad_token")) or "")
        self.pad_id = pad if pad is not None else spec.padding.pad_id if spec.padding else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._spec, self._settings)

    def fingerprint(self) -> list[Any]:
        """Tells apart tokenizers that would give one model different ids."""
        return [self.size, self._ids("The 3 Naïve cafés aren't open, señor! 你好", special=True)]

    def _ids(self, text: str, special: bool) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=special, padding=None, truncation=None).ids

    def encode(self, texts: Sequence[str], most: int | None = None, parallel: bool = True) -> list[list[int]]:
        """Each text's ids, at most `most` of them, with no special tokens added."""
        cut = None if most is None else tokenizers.Truncation(most, direction="left" if self.cuts_left else "right")
        options: dict[str, Any] = {"add_special_tokens": False, "padding": None, "truncation": cut}
        if parallel and len(texts) > 1:
            return [encoding.ids for encoding in self._compiled.encode_batch(texts, **options)]
        return [self._compiled.encode(text, **options).ids for text in texts]

    def spellings(self, phrase: str) -> list[list[int]]:
        """The ids of a phrase after a space, and then, if they differ, without one."""
        spaced, bare = self.encode([" " + phrase.strip(), phrase.strip()])
        return [spaced] if spaced == bare else [spaced, bare]

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode(ids, skip_special_tokens=True)

    def token_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return [self._compiled.id_to_token(int(token)) or f"<{token}>" for token in ids]

    def save(self, folder: Path, max_length: int | None) -> None:
        content = json.loads(self._spec.to_str()) | {"padding": None, "truncation": None}
        write_json(folder / "tokenizer.json", content)
        settings = {name: self._settings[name] for name in ("truncation_side",) if name in self._settings}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": self.tokens([self.pad_id])[0]}
        write_json(
            folder / "tokenizer_config.json", settings | ({"model_max_length": max_length} if max_length else {})
        )


def find_tokenizer(
    source: Source, given: Any = None, subfolder: str = "", lower_case: bool = False
) -> Tokenizer | None:
    """The tokenizer that the user gave, else the one among the source's files, else None."""
    if given is not None:
        return _given_tokenizer(given, lower_case)
    home = source.home()
    try:
        return _read(home, subfolder, lower_case) if home else None
    except (ValueError, FileNotFoundError):
        if source.bare and home and not home.has("tokenizer.json"):  # some other word list lies beside the file
            return None
        raise


def _given_tokenizer(given: Any, lower_case: bool) -> Tokenizer:
    given = getattr(given, "backend_tokenizer", given)
    if hasattr(given, "to_str"):
        return _adjusted(tokenizers.Tokenizer.from_str(given.to_str()), {}, lower_case)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            "tokenizer must be a Hugging Face name, a folder, a tokenizer.json path or a tokenizers.Tokenizer, "
            f"not {type(given).__name__}."
        )
    place = open_source(given)
    assert place.folder is not None
    found = _read(place.folder, "", lower_case, place.file)
    if found is None:
        raise FileNotFoundError(f"tokenizer={os.fspath(given)!r} has no tokenizer.json, vocab.txt or vocab.json.")
    return found


def _read(folder: Folder, subfolder: str, lower_case: bool, file: str | None = None) -> Tokenizer | None:
    choices = [file] if file else [subfolder + name for name in ("tokenizer.json", "vocab.txt", "vocab.json")]
    name = next((choice for choice in choices if folder.has(choice)), None)
    if name is None:
        return None
    settings = folder.json(subfolder + "tokenizer_config.json")
    path = folder.fetch(name)
    try:
        if path.suffix.lower() == ".txt":
            size = folder.json(subfolder + "config.json").get("vocab_size")
            spec = _word_piece(path, folder.json(subfolder + "special_tokens_map.json") | settings, size)
        elif path.name == "vocab.json":
            model_type = folder.json(subfolder + "config.json").get("model_type")
            spec = _byte_pairs(folder.json(name), folder.fetch(subfolder + "merges.txt"), model_type == "gpt2")
        else:
            spec = tokenizers.Tokenizer.from_str(_text(path))
        return _adjusted(spec, settings, lower_case)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise ValueError(
            f"{path} is not a usable tokenizer ({cause}). Download it again, or save it as UTF-8."
        ) from None


def _adjusted(spec: tokenizers.Tokenizer, settings: dict[str, Any], lower_case: bool) -> Tokenizer:
    """As in transformers, tokenizer_config.json has the last word on BERT's normalizer."""
    current = spec.normalizer
    if isinstance(current, normalizers.BertNormalizer):
        current = spec.normalizer = normalizers.BertNormalizer(
            clean_text=current.clean_text,
            handle_chinese_chars=settings.get("tokenize_chinese_chars", current.handle_chinese_chars),
            strip_accents=settings.get("strip_accents", current.strip_accents),
            lowercase=settings.get("do_lower_case", current.lowercase),
        )
    if lower_case:
        spec.normalizer = normalizers.Sequence([normalizers.Lowercase(), *([current] if current else [])])
    return Tokenizer(spec, settings)


def _text(path: Path) -> str:
    """A model's own files are UTF-8, and have no encoding= to say otherwise."""
    return path.read_text(encoding="utf-8-sig")


def _token_text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _word_piece(path: Path, settings: dict[str, Any], size: int | None) -> tokenizers.Tokenizer:
    """The tokenizer of a BERT-like folder from before tokenizer.json.

    A blank line between words takes an id, as in transformers, unless the model's `size` has no room for it.
    """
    words = [line.rstrip(" \t") for line in _text(path).rstrip(" \t\n").split("\n")]
    vocabulary = {
        word: index for index, word in enumerate(filter(None, words) if size and len(words) > size else words)
    }
    roles = ("unk", "cls", "sep", "pad", "mask")
    special = {role: _token_text(settings.get(f"{role}_token")) or f"[{role.upper()}]" for role in roles}
    model: dict[str, Any] = {"type": "WordPiece", "vocab": vocabulary, "unk_token": special["unk"]}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    frame = _frame(vocabulary, special["cls"], special["sep"])
    spec = _assembled(model, special.values(), pre_tokenizer={"type": "BertPreTokenizer"}, post_processor=frame)
    spec.normalizer = normalizers.BertNormalizer()
    return spec


def _byte_pairs(vocabulary: dict[str, int], merges: Path, unframed: bool) -> tokenizers.Tokenizer:
    """The tokenizer of a RoBERTa or GPT-2 folder from before tokenizer.json."""
    pairs = [line.split() for line in _text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    special = ("<|endoftext|>",) if unframed else ("<s>", "</s>", "<pad>", "<unk>", "<mask>")
    frame = None if unframed else _frame(vocabulary, "<s>", "</s>")
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs}
    return _assembled(model, special, pre_tokenizer=byte_level, decoder=byte_level, post_processor=frame)


def _frame(vocabulary: dict[str, int], first: str, last: str) -> dict[str, Any]:
    return {"type": "BertProcessing", "cls": [first, vocabulary[first]], "sep": [last, vocabulary[last]]}


def _assembled(model: dict[str, Any], special: Iterable[str], **parts: Any) -> tokenizers.Tokenizer:
    spec = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], "model": model, **parts}))
    spec.add_special_tokens([token for token in special if token in model["vocab"]])
    return spec
