"""Leaving out the padding, for the layers that treat each token alone.

Inference sorts texts into batches of equal length. A training batch is given, and often half padding.
"""

import onnx_ir as ir

from workbench.models.builder import Builder


class Padded:
    """Every token stays where it is."""

    def pack(self, x: ir.Value) -> ir.Value:
        return x

    def spread(self, rows: ir.Value) -> ir.Value:
        return rows


class Packed(Padded):
    def __init__(self, g: Builder, mask: ir.Value, width: int) -> None:
        self._g, self._width = g, width
        self._real = g.Reshape(g.NonZero(g.Reshape(mask, [-1])), [-1])
        self._shape = g.Concat(g.Shape(mask), [width], axis=0)

    def pack(self, x: ir.Value) -> ir.Value:
        """[batch, tokens, width] to [real tokens, width]."""
        return self._g.Gather(self._g.Reshape(x, [-1, self._width]), self._real)

    def spread(self, rows: ir.Value) -> ir.Value:
        """Back again, with zeros for padding."""
        g = self._g
        zeros = g.Reshape(g.ConstantOfShape(self._shape), [-1, self._width])
        return g.Reshape(g.ScatterND(zeros, g.Unsqueeze(self._real, [1]), rows), self._shape)
