"""What SequenceGenerator needs from a model, whatever form it came in."""

from collections.abc import Sequence
from typing import Any

from workbench.beam.options import Options
from workbench.beam.search import Decoder
from workbench.models.source import Source
from workbench.optimizer.tuning import Plain, Tuned
from workbench.runtime.options import Runtime


class Backend:
    has_encoder = False  # then a prompt goes to the encoder, and decoding starts from the begin token
    context: int | None = None  # the positions that the model has
    width: int | None = None  # of its vocabulary, if that is known before it runs

    def batch_size(self, prompt_length: int, options: Options) -> int:
        """How many prompts up to this length may run together."""
        return 1

    def lanes(self, prompts: int, options: Options) -> int:
        """How many batches should run side by side, each on one thread."""
        return 1

    def decoder(self, prompts: Sequence[list[int]], start: list[int], options: Options, **given: Any) -> Decoder:
        """`start` is what the decoder reads first, if the prompts go to an encoder. `given` is state, inputs, lanes."""
        raise NotImplementedError


def tuned_file(source: Source, name: str | None, runtime: Runtime) -> Tuned:
    def build() -> Plain:
        from workbench.models.onnx_reader import OnnxFile
        from workbench.models.token_graph import table_sizes

        model = OnnxFile(source, name).load()
        roles = {str(value.name): value for value in model.graph.inputs}
        return Plain(model, {"limits": table_sizes(model.graph, roles)})

    return Tuned(["file", source.folder.fingerprint([name])] if source.folder and name else None, build, runtime)
