"""What a gradient rule is written with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.builder import Builder
from workbench.optimizer.shapes import Inference

Value = ir.Value
# (g, node, gradient of each output) -> the gradient of each input, or of the first alone. None where there is none.
Rule = Callable[..., Any]


class NoGradient(Exception):
    """Raised by a rule, with the setting of its node that it cannot handle."""


class Backward(Builder):
    """`float_type` follows the node that is being differentiated."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.facts = Inference(model).infer_all()

    def rank(self, value: Any) -> int:
        rank = self.facts[value].rank
        if rank is None:
            raise NoGradient(f"the rank of {value.name!r} is unknown")
        return rank

    def size(self, value: Any, axis: int) -> Value:
        """As a vector of one element."""
        return self.Gather(self.Shape(value), [axis])

    def join(self, *parts: Any) -> Value:
        return self.Concat(*parts, axis=0)

    def real(self, value: Value) -> Value:
        return self.Cast(value, to=ir.DataType.from_numpy(np.dtype(self.float_type)))

    def filled(self, shape: Value, number: float = 0) -> Value:
        return self.ConstantOfShape(shape, value=ir.tensor(np.array([number], self.float_type)))

    def shaped_as(self, value: Value, like: Any) -> Value:
        return self.Reshape(value, self.Shape(like), allowzero=1)

    def total(self, value: Value, axes: Any, keep: bool = True) -> Value:
        return self.ReduceSum(value, axes, keepdims=int(keep))

    def channel_means(self, value: Any, rank: int, over_batch: bool = True) -> Value:
        """In two steps, each of which the runtime has a fast way for. The axes are kept."""
        value = self.ReduceMean(value, list(range(2, rank))) if rank > 2 else value
        return self.ReduceMean(value, [0]) if over_batch else value

    def by_channel(self, vector: Any, rank: int) -> Value:
        return self.Reshape(vector, [1, -1, *[1] * (rank - 2)])

    def swapped(self, value: Any, rank: int) -> Value:
        return self.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2])

    def extra_output(self, node: ir.Node, index: int) -> Value:
        """An optional output of the forward node, such as a mean that it works out anyway."""
        node.resize_outputs(max(len(node.outputs), index + 1))
        for value in node.outputs:
            value.name = value.name or self.fresh_name(f"{node.name}:extra")
        return node.outputs[index]

    def replace_forward(self, old: Value, new: Value) -> None:
        """For a rule that works out its node's result anyway, and faster."""
        if not old.is_graph_output():
            old.replace_all_uses_with(new)

    def unbroadcast(self, gradient: Value, operand: Any, result: Any, shapes: Sequence[Any] = ()) -> Value:
        """Sum over the axes along which `operand` was stretched to the shape of `result`."""
        own, full = shapes or (self.facts[operand].shape, self.facts[result].shape)
        if own is not None and full is not None:
            padded = (1,) * (len(full) - len(own)) + tuple(own)
            stretched = [axis for axis, size in enumerate(padded) if size != full[axis]]
            if all(padded[axis] == 1 for axis in stretched):
                if stretched == list(range(len(full) - len(own))):  # only new leading axes, as for a bias
                    return self.total(gradient, stretched, keep=False) if stretched else gradient
                summed = self.total(gradient, stretched) if stretched else gradient
                return summed if len(own) == len(full) else self.shaped_as(summed, operand)
        sizes, wanted = self.Shape(gradient), self.Shape(operand)  # only the run can tell
        ones = self.Expand([1], self.Sub(self.Shape(sizes), self.Shape(wanted)))
        axes = self.Reshape(self.NonZero(self.Sub(sizes, self.join(ones, wanted))), [-1])
        return self.shaped_as(self.ReduceSum(gradient, axes, noop_with_empty_axes=1), operand)

    def scattered(self, gradient: Value, indices: Value, like: Any) -> Value:
        """Each element of `gradient`, added at its flat index into zeros of the shape of `like`."""
        zeros = self.filled(self.Unsqueeze(self.Size(like), [0]))
        flat = [self.Reshape(value, [-1]) for value in (indices, gradient)]
        return self.shaped_as(self.ScatterElements(zeros, *flat, reduction="add"), like)
