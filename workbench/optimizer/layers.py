"""Between graph nodes and affine maps: finding a linear layer, reading its map, and writing a map back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer import sizes
from workbench.optimizer.affine import Affine, Incompatible, Linear, Scale, Window, compose, per_channel
from workbench.optimizer.editor import Editor
from workbench.optimizer.nodes import FLOATS, attribute, constant, constant_tensor, operand

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
LAYERS = (*ARITHMETIC, "BatchNormalization", *PRODUCTS)
_EPSILON = 2.0**-16  # of a BatchNormalization that is written here; its variance is 1 less this


@dataclass
class Layer:
    """One node, or a MatMul or Mul with the Add after it. Its weights are read when `map` is first used."""

    nodes: tuple[ir.Node, ...]
    input: ir.Value
    edit: Editor

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_product(self) -> bool:
        return self.nodes[0].op_type in PRODUCTS

    @property
    def transposes_input(self) -> bool:
        return bool(attribute(self.nodes[0], "transA"))

    @cached_property
    def map(self) -> Any:
        maps = [_read(node, self.edit) for node in self.nodes]
        return maps[0] if len(maps) == 1 else compose(*maps)


def layers_ending_at(value: ir.Value | None, edit: Editor) -> list[Layer]:
    """The two-node reading first, if there is one."""
    node = edit.producer(value, *LAYERS)
    data = node and _data_input(node, edit)
    if not data:
        return []
    found = [Layer((node,), data, edit)]
    before = edit.sole_producer(data, "MatMul", "Mul") if node.op_type == "Add" else None
    if before is not None and (start := _data_input(before, edit)):
        addend: Any = constant_tensor(node.inputs[node.inputs[0] is data])
        is_bias = addend.size == (addend.shape[-1] if len(addend.shape) else 1)
        if before.op_type == "Mul" or (is_bias and keeps_shape(found[0])):
            found.insert(0, Layer((before, node), start, edit))
    return found


def _data_input(node: ir.Node, edit: Editor) -> ir.Value | None:
    """The one input that is not constant, if the node is affine in it."""
    tensors = [constant_tensor(value) for value in node.inputs]
    if not any(tensors):
        return None
    free = [index for index, value in enumerate(node.inputs) if value is not None and tensors[index] is None]
    fixed = [tensor for tensor in tensors if tensor is not None]
    if len(free) != 1 or edit.opset < 7 or any(t.dtype not in FLOATS or 0 in t.shape.dims for t in fixed):
        return None
    if free[0] != 0 and node.op_type not in ("Add", "Sub", "Mul"):
        return None
    if node.op_type == "BatchNormalization":
        is_inference = len(node.outputs) == 1 and not attribute(node, "training_mode") and attribute(node, "spatial", 1)
        return node.inputs[0] if is_inference and (edit.rank(node.inputs[0]) or 0) >= 2 else None
    if node.op_type in ("MatMul", "Gemm") and len(fixed[0].shape) != 2:
        return None
    return node.inputs[free[0]]


def keeps_shape(layer: Layer) -> bool:
    """Whether broadcasting against a Scale's constants is sure to leave the input's shape alone."""
    shape = layer.edit.shape(layer.input)
    for node in layer.nodes:
        for tensor in map(constant_tensor, node.inputs) if node.op_type in ARITHMETIC else ():
            dims = () if tensor is None else tensor.shape.dims
            if dims and (shape is None or len(dims) > len(shape)):
                return False
            if any(size not in (1, own) for size, own in zip(dims[::-1], (shape or ())[::-1], strict=False)):
                return False
    return True


def _doubles(value: ir.Value | None) -> Any:
    array = constant(value)
    if array is not None and not np.isfinite(array).all():
        raise Incompatible("a constant is not finite")
    return None if array is None else array.astype(np.float64)


def _read(node: ir.Node, edit: Editor) -> Affine:
    op, arrays = node.op_type, [_doubles(operand(node, index)) for index in range(5)]
    if op == "BatchNormalization":
        gain, bias, mean, variance = (a.reshape(-1, *[1] * ((edit.rank(node.inputs[0]) or 2) - 2)) for a in arrays[1:])
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return Scale(scale, bias - mean * scale)
    if op in ARITHMETIC:
        on_left = arrays[0] is not None
        number, one, zero = arrays[not on_left], np.ones(()), np.zeros(())
        if op == "Sub":
            return Scale(-one, number) if on_left else Scale(one, -number)
        return Scale(one, number) if op == "Add" else Scale(number if op == "Mul" else np.asarray(1 / number), zero)
    weight, bias = arrays[1:3]
    if op in ("MatMul", "Gemm"):
        weight = (weight if attribute(node, "transB") else weight.T) * attribute(node, "alpha", 1.0)
        bias = np.zeros(()) if bias is None else bias * attribute(node, "beta", 1.0)
        return Linear(weight, per_channel(bias, len(weight), 0))
    groups = attribute(node, "group", 1)
    weight = _swap_channels(weight, groups) if op == "ConvTranspose" else weight
    return Linear(weight, np.zeros(len(weight)) if bias is None else bias, groups, window_of(node, weight.shape[2:]))


def _swap_channels(weight: np.ndarray, groups: int) -> np.ndarray:
    """[in, out / groups, ...] to [out, in / groups, ...], or back."""
    blocks = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return blocks.reshape(-1, *blocks.shape[2:])


def window_of(node: ir.Node, kernel: tuple[int, ...]) -> Window:
    axes = len(kernel)
    strides, dilations = (tuple(attribute(node, name, [1] * axes)) for name in ("strides", "dilations"))
    window = Window(kernel, strides, dilations, tuple(attribute(node, "pads", [0] * 2 * axes)), node.op_type != "Conv")
    others = {name: attribute(node, name) for name in ("auto_pad", "output_padding", "output_shape")}
    others = {name: given for name, given in others.items() if given not in (None, "NOTSET", "VALID", [0] * axes)}
    if "auto_pad" in others and not window.transposed and set(strides + dilations) == {1}:
        halves = [(size - 1) // 2 for size in kernel], [size // 2 for size in kernel]
        begins, ends = halves if others["auto_pad"] == "SAME_UPPER" else halves[::-1]
        return replace(window, pads=(*begins, *ends))
    return replace(window, others=others)


def write(merged: Affine, layers: list[Layer], dtype: np.dtype) -> ir.Value:
    """The nodes that apply `merged` to the first layer's input."""
    edit, x, name = layers[0].edit, layers[0].input, layers[-1].output.name
    if isinstance(merged, Scale):
        return _write_scale(merged, layers, dtype)
    bias = edit.constant(merged.bias.astype(dtype), f"{name}.bias") if merged.bias.any() else None
    unchanged = next(
        (layer.nodes[0] for layer in layers if layer.is_product and layer.map.weight is merged.weight), None
    )
    if unchanged is not None and unchanged.op_type != "MatMul":
        if bias is None and unchanged.op_type == "Gemm" and edit.opset < 11:
            bias = edit.constant(np.zeros(1, dtype))
        return edit.repeat(unchanged, x, unchanged.inputs[1], bias, beta=None)
    window = merged.window
    if window.kernel:
        array = _swap_channels(merged.weight, merged.groups) if window.transposed else merged.weight
        geometry: dict[str, Any] = {
            "kernel_shape": window.kernel,
            "strides": window.strides,
            "dilations": window.dilations,
        }
        geometry |= {} if "auto_pad" in window.others else {"pads": window.pads}
        inputs = (x, edit.constant(array.astype(dtype), f"{name}.weight"), bias)
        return edit.op(
            "ConvTranspose" if window.transposed else "Conv", *inputs, group=merged.groups, **geometry, **window.others
        )
    weight = (
        unchanged.inputs[1] if unchanged else edit.constant(merged.weight.T.astype(dtype, order="C"), f"{name}.weight")
    )
    if layers[0].transposes_input:
        return edit.Gemm(x, weight, bias or np.zeros(1, dtype), transA=1)
    if bias is not None and edit.rank(x) == 2:
        return edit.Gemm(x, weight, bias)
    return edit.MatMul(x, weight) if bias is None else edit.Add(edit.MatMul(x, weight), bias)


def _write_scale(merged: Scale, layers: list[Layer], dtype: np.dtype) -> ir.Value:
    edit, x = layers[0].edit, layers[0].input
    scale, shift = np.broadcast_arrays(merged.scale, merged.shift)  # either alone must give the result's shape
    if not shift.any():
        return edit.Mul(x, scale.astype(dtype))
    if (scale == 1).all():
        return edit.Add(x, shift.astype(dtype))
    if (scale == -1).all():
        return edit.Sub(shift.astype(dtype), x)
    shape = edit.shape(x)
    was_normalization = any(node.op_type == "BatchNormalization" for layer in layers for node in layer.nodes)
    if was_normalization and shape and len(shape) > 1 and isinstance(shape[1], int) and all(map(keeps_shape, layers)):
        try:
            gain, bias = (per_channel(part, shape[1], len(shape) - 2).astype(dtype) for part in (scale, shift))
            mean, variance = np.zeros(shape[1], dtype), np.full(shape[1], 1 - _EPSILON, dtype)
            return edit.BatchNormalization(x, gain, bias, mean, variance, epsilon=_EPSILON)
        except Incompatible:
            pass
    return edit.Add(edit.Mul(x, np.asarray(merged.scale, dtype)), np.asarray(merged.shift, dtype))


def positions(layer: Layer) -> int | None:
    """How many times the layer applies its weights to one item of a batch, if that is known."""
    window = layer.map.window
    shape = layer.edit.shape(layer.input if window.transposed else layer.output)
    if not window.kernel:
        return 1
    return sizes.smallest_count(shape[2:]) if shape and sizes.is_static(shape[2:]) else None
