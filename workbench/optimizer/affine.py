"""The two forms of affine map that every linear layer takes, and how they compose. All in float64.

A Dense layer is a convolution with no spatial axes, so one form covers both.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np


class Incompatible(Exception):
    """The two maps have no single form. The message says why."""


@dataclass(frozen=True)
class Scale:
    """x · scale + shift, broadcast as in NumPy."""

    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class Window:
    """Where a kernel's taps fall on each spatial axis."""

    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()  # all beginnings, then all ends
    transposed: bool = False
    others: dict[str, Any] = field(default_factory=dict)  # attributes that are carried along unread, such as auto_pad

    @property
    def is_padded(self) -> bool:
        return any(self.pads) or bool(self.others)

    @property
    def is_plain(self) -> bool:
        return not self.transposed and not self.others

    @property
    def is_pointwise(self) -> bool:
        return not self.is_padded and all(size == 1 for size in self.kernel + self.strides)


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # [out, in / groups, *kernel], for a transposed convolution too
    bias: np.ndarray  # [out]
    groups: int = 1
    window: Window = field(default_factory=Window)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def blocks(self, groups: int) -> np.ndarray:
        """The weight as [groups, out, in, *kernel], for any divisor of its own number of groups."""
        merged, (rows, columns) = self.groups // groups, (self.outputs // self.groups, self.weight.shape[1])
        own = self.weight.reshape(groups, merged, rows, columns, *self.window.kernel)
        if merged == 1:
            return own[:, 0]
        wide = np.zeros((groups, merged, rows, merged, columns, *self.window.kernel))
        for block in range(merged):
            wide[:, block, :, block] = own[:, block]
        return wide.reshape(groups, merged * rows, merged * columns, *self.window.kernel)

    def of_constant(self, channels: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """The output, less the bias, for an input that is `channels` everywhere."""
        weight = self.weight if weight is None else weight
        summed = weight.reshape(self.groups, self.outputs // self.groups, weight.shape[1], -1).sum(axis=3)
        return (summed @ channels.reshape(self.groups, -1, 1)).ravel()


Affine = Scale | Linear


def per_channel(array: np.ndarray, channels: int, spatial_axes: int) -> np.ndarray:
    size = array.shape[-1 - spatial_axes] if array.ndim > spatial_axes else 1
    if size != array.size or size not in (1, channels):
        raise Incompatible("the constant is not one number per channel")
    return np.broadcast_to(array.ravel(), channels)


def compose(first: Affine, second: Affine) -> Affine:
    """second(first(x)). The weight is the same object wherever it is unchanged."""
    if isinstance(second, Scale):
        if isinstance(first, Scale):
            return Scale(first.scale * second.scale, first.shift * second.scale + second.shift)
        return _scale_outputs(first, second)
    return _scale_inputs(first, second) if isinstance(first, Scale) else _chain(first, second)


def _scale_outputs(layer: Linear, after: Scale) -> Linear:
    scale, shift = (per_channel(part, layer.outputs, len(layer.window.kernel)) for part in (after.scale, after.shift))
    weight = layer.weight if (scale == 1).all() else layer.weight * scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
    return replace(layer, weight=weight, bias=layer.bias * scale + shift)


def _scale_inputs(before: Scale, layer: Linear) -> Linear:
    spatial = len(layer.window.kernel)
    scale, shift = (per_channel(part, layer.inputs, spatial) for part in (before.scale, before.shift))
    _check_shift_passes(shift, layer)
    factors = scale.reshape(layer.groups, 1, -1, *[1] * spatial)
    weight = layer.weight if (scale == 1).all() else (layer.blocks(layer.groups) * factors).reshape(layer.weight.shape)
    return replace(layer, weight=weight, bias=layer.bias + layer.of_constant(shift))


def _check_shift_passes(shift: np.ndarray, layer: Linear) -> None:
    if shift.any() and (layer.window.is_padded or (layer.window.transposed and not layer.window.is_pointwise)):
        raise Incompatible("the second layer pads with zeros, which the first one's shift would not reach")


def chained_window(first: Window, second: Window) -> Window:
    """Kernel k0 + (k1 − 1)·s0 and stride s0·s1, in steps of whatever dilation the taps share."""
    if len(first.kernel) != len(second.kernel):
        raise Incompatible("they mix along different axes")
    if second.is_pointwise or first.is_pointwise:
        return first if second.is_pointwise else second
    if not (first.is_plain and second.is_plain):
        raise Incompatible("a transposed or automatically padded convolution merges only with a 1×1 one")
    if second.is_padded:
        raise Incompatible("the second layer pads the first one's result, which padding the input cannot imitate")
    kernel, dilations = [], []
    for k0, d0, s0, k1, d1 in zip(
        first.kernel, first.dilations, first.strides, second.kernel, second.dilations, strict=True
    ):
        dilations.append(math.gcd(d0 * (k0 > 1), d1 * s0 * (k1 > 1)) or 1)
        kernel.append(((k0 - 1) * d0 + (k1 - 1) * d1 * s0) // dilations[-1] + 1)
    strides = tuple(s0 * s1 for s0, s1 in zip(first.strides, second.strides, strict=True))
    return Window(tuple(kernel), strides, tuple(dilations), first.pads)


def merged_weights(first: Linear, second: Linear, window: Window) -> int:
    """How many weights the merged layer has, which is its multiply-adds at each position."""
    return second.outputs * first.inputs // math.gcd(first.groups, second.groups) * math.prod(window.kernel)


def _chain(first: Linear, second: Linear) -> Linear:
    window, groups = chained_window(first.window, second.window), math.gcd(first.groups, second.groups)
    _check_shift_passes(first.bias, second)
    inner = first.blocks(groups)
    outer: Any = second.blocks(groups)
    shape = (groups, outer.shape[1], inner.shape[2])
    weight = np.zeros((*shape, *window.kernel))
    steps = (
        second.window.dilations
        if first.window.is_pointwise
        else np.multiply(second.window.dilations, first.window.strides)
    )
    for tap in product(*map(range, second.window.kernel)):
        mixed = np.ascontiguousarray(outer[(..., *tap)]) @ inner.reshape(groups, inner.shape[1], -1)
        weight[_taps(first.window, np.multiply(tap, steps), window)] += mixed.reshape(*shape, *first.window.kernel)
    bias = second.bias + second.of_constant(first.bias)
    return Linear(weight.reshape(second.outputs, shape[2], *window.kernel), bias, groups, window)


def _taps(part: Window, offsets: Any, whole: Window) -> tuple[Any, ...]:
    """The index of `part`'s taps in `whole`'s kernel, when they start `offsets` pixels in."""
    index = []
    for size, dilation, offset, unit in zip(part.kernel, part.dilations, offsets, whole.dilations, strict=True):
        step = dilation // unit if size > 1 else 1
        index.append(slice(int(offset) // unit, int(offset) // unit + (size - 1) * step + 1, step))
    return (..., *index)


def summed_window(first: Window, second: Window) -> Window:
    """The smallest window that covers two which read one input."""
    if first == second:
        return first
    axes = len(first.kernel)
    if not (first.is_plain and second.is_plain) or first.strides != second.strides:
        raise Incompatible("they step through their input differently")
    kernel, dilations, begins, ends = [], [], [], []
    for axis in range(axes):
        spans = [(w.kernel[axis] - 1) * w.dilations[axis] for w in (first, second)]
        slack = {w.pads[axis] + w.pads[axes + axis] - span for w, span in zip((first, second), spans, strict=True)}
        if len(slack) > 1:
            raise Incompatible("their results differ in size")
        begins.append(max(first.pads[axis], second.pads[axis]))
        ends.append(max(first.pads[axes + axis], second.pads[axes + axis]))
        steps = [w.dilations[axis] * (w.kernel[axis] > 1) for w in (first, second)]
        dilations.append(math.gcd(*steps, first.pads[axis] - second.pads[axis]) or 1)
        kernel.append((begins[-1] + ends[-1] - slack.pop()) // dilations[-1] + 1)
    return Window(tuple(kernel), first.strides, tuple(dilations), (*begins, *ends))


def add(first: Linear, second: Linear) -> Linear:
    """first(x) + second(x)."""
    window, groups = summed_window(first.window, second.window), math.gcd(first.groups, second.groups)
    weight = np.zeros((groups, first.outputs // groups, first.inputs // groups, *window.kernel))
    for part in (first, second):
        offsets = np.subtract(window.pads, part.window.pads)[: len(window.kernel)]
        weight[_taps(part.window, offsets, window)] += part.blocks(groups)
    return Linear(weight.reshape(first.outputs, -1, *window.kernel), first.bias + second.bias, groups, window)


def as_linear(scale: Scale, like: Linear) -> Linear:
    """A depthwise 1×1 layer, as the identity branch beside `like`."""
    axes = len(like.window.kernel)
    weight, bias = (per_channel(part, like.inputs, axes) for part in (scale.scale, scale.shift))
    ones = (1,) * axes
    return Linear(weight.reshape(-1, 1, *ones), bias, like.inputs, Window(ones, ones, ones, (0,) * 2 * axes))
