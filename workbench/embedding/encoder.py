"""Running a tuned encoder on rows of token ids."""

from collections.abc import Callable

import numpy as np

from workbench.embedding.batching import Layout, Rows, plan_batches
from workbench.models.encoder_source import EncoderSource
from workbench.models.sentence_spec import SentenceSpec
from workbench.models.tokenizer import Tokenizer
from workbench.optimizer.tuning import Plain, Tuned
from workbench.runtime.options import Runtime
from workbench.runtime.session import Session
from workbench.runtime.threads import for_each

# Tokens in one run, and the padding that is worth saving a run for.
CPU_TOKENS, CPU_PADDING = 512, 16
CUDA_TOKENS, CUDA_PADDING = 16_384, 2_048


class Encoder:
    def __init__(self, located: EncoderSource, tokenizer: Tokenizer | None, runtime: Runtime) -> None:
        def build() -> Plain:
            from workbench.embedding.graphs import inference_graph

            return inference_graph(located, tokenizer)

        self.runtime, self.fingerprint = runtime, located.fingerprint()
        calibrated_with = tokenizer.fingerprint() if tokenizer and runtime.precision == "int8" else None
        self._tuned = Tuned(self.fingerprint and ["encoder", self.fingerprint, calibrated_with], build, runtime)
        notes = self._tuned.notes
        self.layout, self.spec = Layout(**notes["layout"]), SentenceSpec(**notes["spec"])
        self.limits: dict[str, int] = notes["limits"]
        self.widths: dict[str, int] = {kind: width for kind, (_, width) in notes["outputs"].items()}
        self._output_names = {kind: name for kind, (name, _) in notes["outputs"].items()}
        self._tuned.session()
        # Padding changes the order of float sums, which int8's rounding magnifies. A user's graph may let it leak.
        if runtime.on_cuda:
            self._batching = CUDA_TOKENS, CUDA_PADDING if "attention_mask" in self.layout.inputs else 0
        else:
            self._batching = (
                CPU_TOKENS,
                CPU_PADDING if located.from_checkpoint and runtime.precision == "float32" else 0,
            )

    @property
    def longest(self) -> int | None:
        """The most tokens that the graph can take."""
        return min(filter(None, (self.layout.tokens, self.limits.get("position_ids"))), default=None)

    def embed(self, rows: Rows, pooling: str, on_batch: Callable[[int], None] = lambda rows: None) -> np.ndarray:
        """[rows, width]. A row with no tokens gives zeros."""
        most_rows = 1 if self.layout.one_by_one else self.layout.batch
        batches = plan_batches([len(ids) for ids in rows.ids], *self._batching, most_rows)
        vectors = np.zeros((len(rows.ids), self.widths[pooling]), np.float32)
        # One single-threaded run per core beats runs on all cores, once there are enough to go round.
        side_by_side = not self.runtime.on_cuda and len(batches) >= 2 * self.runtime.threads
        session = self._tuned.session(1 if side_by_side else None)

        def run(batch: list[int]) -> None:
            vectors[batch] = self._run(session, rows, batch, pooling)[: len(batch)]
            on_batch(len(batch))

        for_each(run, batches, self.runtime.threads if side_by_side else 1)
        return vectors

    def token_vectors(self, rows: Rows) -> np.ndarray:
        """Of the first row."""
        if not rows.ids[0]:
            return np.zeros((0, self.widths["tokens"]), np.float32)
        return self._run(self._tuned.session(), rows, [0], "tokens")[0, : len(rows.ids[0])]

    def _run(self, session: Session, rows: Rows, batch: list[int], output: str) -> np.ndarray:
        feeds, wanted = self.layout.feeds(rows, batch), [self._output_names[output]]
        if not self.runtime.on_cuda:
            return session.run(feeds, wanted)[0]
        binding = session.binding()
        binding.feed(feeds)
        return binding.run(wanted)[0]
