"""The layers of a decoder whose beams share one cache.

Each prompt is a row of the batch, and its beams are that row's tokens. A token's keys and values go into the cache slot
that the caller picks, and `mask` shows each token only the slots of its ancestors. So nothing is ever reordered.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.models.checkpoint import Weights
from workbench.models.layers import Layers, Value


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    scale: float


class DecoderLayers(Layers):
    def __init__(self, model: ir.Model, weights: Weights) -> None:
        super().__init__(model, weights)
        self.ids, self.positions = (self.input(name, np.int64, ["prompts", "new"]) for name in ("ids", "positions"))
        self.mask = self.input("mask", np.float32, ["prompts", 1, "new", "slots"])
        self._places = self.input("places", np.int64, ["prompts", "heads", "new", 3])  # prompt, head and slot
        self._wanted = self.input("wanted", np.int64, ["wanted"])  # among prompts × new, the rows that need logits
        self.cache_shapes: list[tuple[int, int]] = []  # heads and size of each cache_<i>, which updated_<i> overwrites
        self._sources = 0

    @cached_property
    def slot_positions(self) -> Value:
        return self.input("slot_positions", np.int64, ["prompts", "slots"])

    @cached_property
    def _source_mask(self) -> Value:
        return self.input("source_mask", np.float32, ["prompts", 1, "new", "source"])

    def self_attention(self, q: Value, k: Value, v: Value, heads: Heads, bias: Value | None = None) -> Value:
        """q, k, v and the result are [prompts, new, heads × size]."""
        cached, shape = [], ["prompts", heads.keys, "slots", heads.size]
        for new in (k, v):
            index = len(self.cache_shapes)
            cache = self.input(f"cache_{index}", np.float32, shape)
            updated = self.ScatterND(cache, self._places, self.split_heads(new, heads.keys, heads.size))
            cached.append(self.output(updated, f"updated_{index}", np.float32, shape))
            self.cache_shapes.append((heads.keys, heads.size))
        return self._attend(q, cached[0], cached[1], bias or self.mask, heads)

    def cross_attention(self, q: Value, heads: Heads) -> Value:
        shape = ["prompts", heads.keys, "source", heads.size]
        k, v = (self.input(f"source_{self._sources + offset}", np.float32, shape) for offset in (0, 1))
        self._sources += 2
        return self._attend(q, k, v, self._source_mask, heads)

    def _attend(self, q: Value, k: Value, v: Value, mask: Value, heads: Heads) -> Value:
        mixed = self.Attention(self.split_heads(q, heads.queries, heads.size), k, v, mask, scale=float(heads.scale))
        return self.merge_heads(mixed, heads.queries * heads.size)

    def narrowed(self, x: Value, width: int) -> Value:
        """Only the rows that need logits. After the last attention, the others have no further use."""
        return self.Gather(self.Reshape(x, [-1, width]), self._wanted)

    def log_probabilities(self, x: Value, name: str) -> Value:
        # Adding one number to all logits changes nothing. Taking out the mean row spares int8 the largest such term.
        shape = ir.Shape(self.weights.shape(f"{name}.weight")[::-1])

        def centred() -> ir.Tensor:
            matrix = self.weights.array(f"{name}.weight")
            return ir.Tensor(np.ascontiguousarray((matrix - matrix.mean(axis=0)).T))

        logits = self.MatMul(x, self.constant(ir.LazyTensor(centred, ir.DataType.FLOAT, shape), "head.weight"))
        if "final_logits_bias" in self.weights:
            logits = self.Add(logits, self.weight("final_logits_bias"))
        return self.LogSoftmax(logits, axis=-1)
