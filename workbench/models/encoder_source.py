"""Which files make up an encoder. Light to import: a cached model never needs its graph built."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from workbench.models.encoders import ENCODERS, unsupported_part
from workbench.models.safetensors_files import no_weights, weight_files
from workbench.models.sentence_spec import SentenceSpec, read_spec
from workbench.models.source import Source

DEFAULT_MAX_LENGTH = 512  # where neither the model nor its tokenizer says


@dataclass(frozen=True)
class EncoderSource:
    source: Source
    spec: SentenceSpec
    config: dict[str, Any]
    from_checkpoint: bool
    onnx_name: str | None

    @classmethod
    def locate(cls, source: Source) -> Self:
        folder = source.folder
        if folder is None or source.bare:
            return cls(source, SentenceSpec(), {}, False, source.file)
        spec = read_spec(folder)
        config = folder.json(spec.subfolder + "config.json")
        problem = unsupported_part(config)
        if not source.file and not problem and weight_files(folder, spec.subfolder):
            return cls(source, spec, config, True, None)
        if name := source.onnx_file():
            return cls(source, spec, config, False, name)
        if not config:
            raise FileNotFoundError(f"{folder.label} has no config.json and no ONNX file, so it holds no model.")
        if not problem:
            raise no_weights(folder, spec.subfolder)
        raise ValueError(
            f"{folder.label} has {problem} and no ONNX file. Checkpoints of {', '.join(ENCODERS)} load directly. "
            f"Export any other with `optimum-cli export onnx --model {folder.label} --task feature-extraction out/` "
            "and pass that folder."
        )

    def max_length(self, spec: SentenceSpec, of_tokenizer: Any, of_graph: int | None) -> int:
        """Where sentence-transformers would cut a text."""
        positions = self.config.get("max_position_embeddings") or of_graph
        stated = [limit for limit in (of_tokenizer, positions) if limit and limit > 0]
        length = spec.max_length or min(stated, default=DEFAULT_MAX_LENGTH)
        return min(length, of_graph or length)

    def fingerprint(self) -> list[Any] | None:
        """None for a graph in memory."""
        folder = self.source.folder
        if folder is None:
            return None
        names = [self.onnx_name] if self.onnx_name else weight_files(folder, self.spec.subfolder)
        for step in self.spec.head:
            names += weight_files(folder, step["folder"]) if step["kind"] == "Dense" else []
        return [folder.fingerprint(names), self.config, asdict(self.spec)]
