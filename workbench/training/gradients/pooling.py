"""Pooling, in one to three dimensions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer import sizes
from workbench.optimizer.nodes import attribute, attributes
from workbench.training.backward import Backward, NoGradient, Rule, Value
from workbench.training.gradients.convolution import spread, window_of

_WIDEST_TILE = 4  # each element of a window's side costs a few nodes


def _max_pool(g: Backward, node: ir.Node, dy: Value, *_: Any) -> Value:
    """Of equal elements, the first in a window gets the gradient."""
    if attribute(node, "storage_order"):
        raise NoGradient("it numbers its elements by column")
    x, kernel, shape = node.inputs[0], attribute(node, "kernel_shape"), g.facts[node.inputs[0]].shape
    if shape is None or not _tiles(node, kernel, shape[2:]):
        return g.scattered(dy, g.extra_output(node, 1), x)
    # The kernel that gives indices is three times slower than all of this, which replaces the forward node too.
    pooled: Any = [size // side for size, side in zip(shape[2:], kernel, strict=True)]  # type: ignore[operator]
    y, ways_back = x, []
    for axis in reversed(range(len(kernel))):
        y, way_back = _largest_of_each(g, y, kernel[axis], math.prod(pooled[axis + 1 :]))
        ways_back.append(way_back)
    g.replace_forward(node.outputs[0], g.Reshape(y, g.join(g.Shape(x, end=2), pooled)))
    return g.shaped_as(functools.reduce(lambda d, way_back: way_back(d), reversed(ways_back), dy), x)


def _tiles(node: ir.Node, kernel: list[int], plane: Any) -> bool:
    """Whether its windows are small, and cover the input exactly once."""
    window = window_of(node)
    if len(node.outputs) > 1 or not sizes.is_static(plane):
        return False
    plain = window["strides"] == kernel and not any(window["pads"] or ()) and set(window["dilations"] or [1]) == {1}
    return plain and max(kernel) <= _WIDEST_TILE and not np.mod(plane, kernel).any()


def _largest_of_each(g: Backward, x: Any, count: int, inner: int) -> tuple[Value, Callable[[Value], Value]]:
    """The maximum along the middle axis of x as [-1, count, inner], and the way back for its gradient."""
    if count == 1:
        return x, lambda dy: dy
    axis, part = (0, [1, -1]) if inner == 1 else (1, [-1, 1, inner])  # splitting off single elements is slow
    x = g.Transpose(g.Reshape(x, [-1, count])) if inner == 1 else g.Reshape(x, [-1, count, inner])
    best, *rivals = g.Split(x, axis=axis, num_outputs=count, outputs=count)
    wins = []
    for rival in rivals:
        wins.append(g.real(g.Greater(rival, best)))
        best = g.Max(best, rival)

    def way_back(dy: Value) -> Value:
        left, shares = g.Reshape(dy, part), []
        for won in reversed(wins):
            shares.append(g.Mul(left, won))
            left = g.Sub(left, shares[-1])
        dx = g.Concat(left, *reversed(shares), axis=axis)
        return g.Transpose(dx) if inner == 1 else dx

    return best, way_back


def _average_pool(g: Backward, node: ir.Node, dy: Value) -> Value:
    x, kernel, window = node.inputs[0], attribute(node, "kernel_shape"), window_of(node)
    ones = np.ones((1, 1, *kernel), g.float_type)
    if any(window["pads"] or ()) or attribute(node, "ceil_mode") or (window["auto_pad"] or "").startswith("SAME"):
        # A window's divisor varies at the edges. Pooling ones gives real elements / divisor.
        plane = g.filled(g.join([1, 1], g.Shape(x, start=2)), 1)
        share = g.AveragePool(plane, **attributes(node))
        if attribute(node, "ceil_mode") and not (window["auto_pad"] or "").startswith("SAME"):
            pads = np.add(window["pads"] or 0, [0] * len(kernel) + (window["strides"] or [1] * len(kernel)))
            window |= {"pads": pads.tolist(), "auto_pad": None}
        real = g.Slice(g.Conv(plane, ones, **window), [0] * (2 + len(kernel)), g.Shape(share))
        dy = g.Mul(dy, g.Div(share, real))
    else:
        ones = ones / ones.size
    return g.shaped_as(spread(g, node, g.Reshape(dy, g.join([-1, 1], g.Shape(dy, start=2))), ones, x), x)


RULES: dict[str, Rule] = {"MaxPool": _max_pool, "AveragePool": _average_pool}
