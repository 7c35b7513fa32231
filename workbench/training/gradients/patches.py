"""A convolution as one matrix product for the whole batch.

The runtime multiplies image by image, which is slow on small planes and for depthwise layers. With the batch as the
last axis, unfolding is a Gather of short rows, and the weights are used as they lie.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer.nodes import attribute
from workbench.training.backward import Backward, Value


class Patches:
    """For a Conv node from x to y. The shapes are fixed, and leave out the batch."""

    def __init__(self, g: Backward, node: ir.Node, x_shape: Any, y_shape: Any, kernel: Any) -> None:
        self.g, self.x, self.x_shape, self.y_shape = g, node.inputs[0], x_shape, y_shape
        self.groups, self.area, self.taps = attribute(node, "group", 1), math.prod(x_shape[1:]), math.prod(kernel)
        self.sources = _sources(node, np.array(x_shape[1:]), np.array(y_shape[1:]), np.array(kernel))

    def _batch_last(self, value: Any, shape: Any) -> Value:
        """[channels, places, batch]"""
        g = self.g
        return g.Reshape(g.Transpose(g.Flatten(value)), [shape[0], math.prod(shape[1:]), -1])

    def _batch_first(self, value: Value, shape: Any) -> Value:
        g = self.g
        return g.Reshape(g.Transpose(g.Reshape(value, [math.prod(shape), -1])), [-1, *shape])

    def _gathered(self, rows: Value, count: int, places: np.ndarray) -> Value:
        """Of the `count` places of `rows`. −1 gives zeros."""
        if np.array_equal(places.ravel(), np.arange(count)):
            return rows
        return self.g.Gather(self.g.Pad(rows, [0, 0, 0, 0, 1, 0]) if places.min() < 0 else rows, places, axis=1)

    def _grouped(self, value: Value, rows: int) -> Value:
        return self.g.Reshape(value, [self.groups, rows // self.groups, -1])

    @cached_property
    def _unfolded(self) -> Value:
        """[groups, inputs × taps, positions × batch]"""
        patches = self._gathered(self._batch_last(self.x, self.x_shape), self.area, self.sources)
        return self._grouped(patches, self.x_shape[0] * self.taps)

    def forward(self, weight: Any, bias: Any) -> Value:
        g, outputs = self.g, self.y_shape[0]
        y = g.MatMul(self._grouped(weight, outputs), self._unfolded)
        return self._batch_first(y if bias is None else g.Add(y, self._grouped(bias, outputs)), self.y_shape)

    def _output_rows(self, dy: Value) -> Value:
        """[groups, outputs, positions × batch]"""
        return self._grouped(self._batch_last(dy, self.y_shape), self.y_shape[0])

    def weight_gradient(self, dy: Value) -> Value:
        return self.g.MatMul(self._output_rows(dy), self.g.swapped(self._unfolded, 3))

    def input_gradient(self, dy: Value, weight: Any) -> Value:
        """Each place sums the gradients of its copies in the patches."""
        g, inputs, outputs = self.g, self.x_shape[0], self.y_shape[0]
        d_patches = g.MatMul(g.swapped(self._grouped(weight, outputs), 3), self._output_rows(dy))
        d_patches = g.Reshape(d_patches, [inputs, self.sources.size, -1])
        copies = _inverse(self.sources.ravel(), self.area)
        dx = self._gathered(d_patches, self.sources.size, copies)
        if len(copies) > 1:  # ReduceSum is slower along a middle axis
            dx = g.MatMul(np.ones((1, len(copies)), g.float_type), g.Reshape(dx, [inputs, len(copies), -1]))
        return self._batch_first(dx, self.x_shape)


def _inverse(sources: np.ndarray, area: int) -> np.ndarray:
    """[copies, area]: where each place stands in `sources`, filled up with −1."""
    order = np.argsort(sources, kind="stable")[np.count_nonzero(sources < 0) :]
    places = sources[order]
    turns = np.arange(len(order)) - np.searchsorted(places, places)
    copies = np.full((turns.max(initial=0) + 1, area), -1)
    copies[turns, places] = order
    return copies


def _sources(node: ir.Node, plane: np.ndarray, result: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """[taps, positions]: the place in the plane that each tap reads, or −1 in the padding."""
    axes, mode = len(plane), attribute(node, "auto_pad", "")
    strides, dilations = (np.array(attribute(node, name, [1] * axes)) for name in ("strides", "dilations"))
    begins = np.array(attribute(node, "pads", [0] * axes)[:axes])
    if mode.startswith("SAME"):
        excess = np.maximum((result - 1) * strides + (kernel - 1) * dilations + 1 - plane, 0)
        begins = (excess + (mode == "SAME_LOWER")) // 2
    taps, positions = (np.indices(tuple(sizes)).reshape(axes, -1).T for sizes in (kernel, result))
    places = (taps * dilations)[:, None] + positions * strides - begins  # [taps, positions, axes]
    inside = ((places >= 0) & (places < plane)).all(axis=2)
    return np.where(inside, np.ravel_multi_index(tuple(np.moveaxis(places, 2, 0)), tuple(plane), mode="clip"), -1)
