"""Convolutions, in one to three dimensions."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer import sizes
from workbench.optimizer.nodes import attribute, operand
from workbench.training.backward import Backward, NoGradient, Rule, Value
from workbench.training.gradients.patches import Patches

# Output positions. Up to the first number Patches measured faster for everything. Up to the second it did too, except
# for the input's gradient of a layer that adds no channels.
_SMALL_PLANES, _SMALL_PLANES_OF_ONE_TAP = (64, 256), (16, 16)


def window_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in ("strides", "dilations", "pads", "auto_pad")}


def _weight_shape(g: Backward, node: ir.Node) -> Any:
    shape = g.facts[node.inputs[1]].shape
    if not sizes.is_static(shape):
        raise NoGradient("its kernel has no fixed shape")
    return shape


def spread(g: Backward, node: ir.Node, dy: Value, weight: Any, x: Any, groups: int = 1) -> Value:
    """Each output's gradient goes back to the window that it came from. Padding is then cut off, or zeros added."""
    window, axes = window_of(node), g.rank(x) - 2
    full = g.ConvTranspose(dy, weight, group=groups, strides=window["strides"], dilations=window["dilations"])
    excess = g.Sub(g.Shape(full, start=2), g.Shape(x, start=2))
    begins: Any = (window["pads"] or [0] * axes)[:axes]
    if (window["auto_pad"] or "").startswith("SAME"):
        begins = g.Div(g.Add(g.Max(excess, 0), int(window["auto_pad"] == "SAME_LOWER")), 2)
    return g.Pad(full, g.join(g.Neg(begins), g.Sub(begins, excess)), None, list(range(2, 2 + axes)))


def _input_gradient(g: Backward, node: ir.Node, dy: Value) -> Value:
    """With stride 1 it is a convolution by the flipped kernel, which is faster than ConvTranspose."""
    (x, weight), window, groups = node.inputs[:2], window_of(node), attribute(node, "group", 1)
    outputs, inputs, *kernel = _weight_shape(g, node)
    reach = np.subtract(kernel, 1) * (window["dilations"] or 1)
    pads = np.tile(reach, 2) - (window["pads"] or 0)
    if set(window["strides"] or [1]) != {1} or (window["auto_pad"] or "").startswith("SAME") or pads.min() < 0:
        return spread(g, node, dy, weight, x, groups)
    blocks = g.Transpose(g.Reshape(weight, [groups, outputs // groups, inputs, -1]), perm=[0, 2, 1, 3])
    flipped = g.Reshape(g.Slice(blocks, [-1], [-(2**62)], [3], [-1]), [groups * inputs, outputs // groups, *kernel])
    return g.Conv(dy, flipped, group=groups, dilations=window["dilations"], pads=pads.tolist())


def _weight_gradient(g: Backward, node: ir.Node, x: Any, dy: Any, positions: Any) -> Value:
    """dy times the input's unfolded patches. A convolution by one-hot kernels does the unfolding."""
    shape, groups = _weight_shape(g, node), attribute(node, "group", 1)
    outputs, inputs, *kernel = shape
    taps, window = math.prod(kernel), window_of(node)
    if taps > 1 or set(window["strides"] or [1]) != {1} or any(window["pads"] or ()):
        planes = g.Reshape(x, g.join([-1, 1], g.Shape(x, start=2)))
        x = g.Conv(planes, np.eye(taps, dtype=g.float_type).reshape(taps, 1, *kernel), **window)
    batch = g.size(dy, 0)
    patches = g.Reshape(x, g.join(batch, [groups, inputs * taps, -1]))
    dy = g.Reshape(dy, g.join(batch, [groups, outputs // groups, -1]))
    if sizes.is_static(positions) and math.prod(positions) < outputs // groups:  # else one for each image is huge
        dy, patches = (g.Reshape(g.Transpose(value, perm=[1, 2, 0, 3]), [0, 0, -1]) for value in (dy, patches))
        return g.Reshape(g.MatMul(dy, g.swapped(patches, 3)), shape)
    return g.Reshape(g.total(g.MatMul(dy, g.swapped(patches, 4)), [0]), shape)


def _bias_gradient(g: Backward, node: ir.Node, dy: Value) -> Value | None:
    return operand(node, 2) and g.total(g.total(g.Reshape(dy, [0, 0, -1]), [2], keep=False), [0], keep=False)


def _convolution(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
    (x, weight), y, bias = node.inputs[:2], node.outputs[0], _bias_gradient(g, node, dy)
    shapes: Any = g.facts[x].shape, g.facts[y].shape, _weight_shape(g, node)[2:]
    x_shape, y_shape, kernel = shapes
    is_fixed = x_shape and y_shape and sizes.is_static((*x_shape[1:], *y_shape[1:]))
    positions = math.prod(y_shape[2:]) if is_fixed else math.inf
    tiny, small = _SMALL_PLANES if math.prod(kernel) > 1 else _SMALL_PLANES_OF_ONE_TAP
    if positions > small:
        return [_input_gradient(g, node, dy), _weight_gradient(g, node, x, dy, y_shape and y_shape[2:]), bias]
    patches = Patches(g, node, x_shape[1:], y_shape[1:], kernel)
    g.replace_forward(y, patches.forward(weight, operand(node, 2)))
    folds = positions <= tiny or x_shape[1] < y_shape[1]
    dx = patches.input_gradient(dy, weight) if folds else _input_gradient(g, node, dy)
    return [dx, g.shaped_as(patches.weight_gradient(dy), weight), bias]


def _transposed_convolution(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
    """A convolution's, with input and output swapped."""
    (x, weight), window = node.inputs[:2], window_of(node)
    extra = np.array(attribute(node, "output_padding", 0)) >= (window["strides"] or 1)
    if "output_shape" in node.attributes or (window["auto_pad"] or "").startswith("SAME") or extra.any():
        raise NoGradient("its output size is not set by pads")
    shape = g.facts[x].shape
    dx = g.Conv(dy, weight, group=attribute(node, "group"), **window)
    return [dx, _weight_gradient(g, node, dy, x, shape and shape[2:]), _bias_gradient(g, node, dy)]


RULES: dict[str, Rule] = {"Conv": _convolution, "ConvTranspose": _transposed_convolution}
