"""Neighbours that a layer can take into its own settings."""

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer.affine import Incompatible, Scale, compose, per_channel
from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.layers import ARITHMETIC, keeps_shape, layers_ending_at
from workbench.optimizer.nodes import FLOATS, attribute, constant, constant_tensor, operand, setting
from workbench.optimizer.patterns import either_order, with_scalar
from workbench.optimizer.precision_guard import check_cancellation, check_range

_NORMALIZATIONS = ("LayerNormalization", "InstanceNormalization")
_FARTHEST = 4  # nodes that a factor is carried back through


@rule("linear", "Add")
def dense_bias(node: ir.Node, edit: Editor) -> ir.Value | None:
    """x W + b = Gemm(x, W, b), for matrices."""
    for left, bias in either_order(node):
        product, tensor, shape = edit.sole_producer(left, "MatMul"), constant_tensor(bias), edit.shape(left)
        if product is None or tensor is None or tensor.dtype not in FLOATS or edit.opset < 7:
            continue
        if all(edit.rank(value) == 2 for value in product.inputs) and shape == edit.shape(node.outputs[0]):
            return edit.Gemm(*product.inputs, bias) if tensor.size > 0 else None
    return None


@rule("linear", "Conv")
def zero_padding(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Conv pads with zeros itself. It cannot crop, or pad the channels."""
    pad = edit.sole_producer(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or operand(pad, 3) is not None:
        return None
    pads, fill = setting(pad, "pads", 1), setting(pad, "value", 2, 0)
    if (
        pads is None
        or fill is None
        or np.any(fill)
        or min(pads) < 0
        or attribute(node, "auto_pad", "VALID") not in ("NOTSET", "VALID")
    ):
        return None
    amounts = np.reshape(pads, (2, -1))
    if amounts[:, :2].any():
        return None
    total = amounts[:, 2:].ravel() + attribute(node, "pads", 0)
    return edit.repeat(node, pad.inputs[0], *node.inputs[1:], pads=total.tolist(), auto_pad=None)


@rule("linear", *ARITHMETIC)
def normalization_gain(node: ir.Node, edit: Editor) -> ir.Value | None:
    """(x̂ γ + β) s + t = x̂ (γ s) + (β s + t)."""
    if not any(edit.sole_producer(value, *_NORMALIZATIONS) for value in node.inputs):
        return None
    for after in layers_ending_at(node.outputs[0], edit)[-1:]:
        norm = edit.sole_producer(after.input, *_NORMALIZATIONS)
        if norm is None or any(map(edit.is_read, norm.outputs[1:])) or not keeps_shape(after):
            return None
        gain, rank = constant(norm.inputs[1]), edit.rank(after.input)
        bias: Any = constant(norm.inputs[2]) if operand(norm, 2) else gain is not None and np.zeros_like(gain)
        if gain is None or bias is None or gain.ndim != 1 or bias.shape != gain.shape or rank is None:
            return None
        spatial = rank - 2 if norm.op_type == "InstanceNormalization" else 0
        own = Scale(*(part.astype(np.float64).reshape(-1, *[1] * spatial) for part in (gain, bias)))
        try:
            merged: Any = compose(own, after.map)
            parts = [per_channel(part, len(gain), spatial) for part in (merged.scale, merged.shift)]
            check_cancellation(own, after.map, merged, gain.dtype)
            check_range(merged, gain.dtype)
        except Incompatible as reason:
            raise Decline(str(reason), norm, node) from None
        return edit.repeat(norm, norm.inputs[0], *(part.astype(gain.dtype) for part in parts))
    return None


@rule("linear", "Mul", "Div")
def distant_factor(node: ir.Node, edit: Editor) -> ir.Value | None:
    """A factor moves back through reshapes and a product's left side, to a layer that will absorb it."""
    value, factor = with_scalar(edit, node.outputs[0], node.op_type)
    if not factor or not 1e-4 < abs(factor) < 1e4 or edit.dtype(value) not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    path: list[ir.Node] = []
    while not any(layer.is_product for layer in layers_ending_at(value, edit)):
        step = edit.sole_producer(value, "Transpose", "Reshape", "MatMul")
        if step is None or len(path) == _FARTHEST or step.inputs[0] in step.inputs[1:]:
            return None
        path.append(step)
        value = step.inputs[0]
    if not path or not edit.has_one_reader(value):
        return None
    value = edit.op(node.op_type, value, np.array(factor, edit.dtype(value).numpy()))
    for step in reversed(path):
        value = edit.repeat(step, value, *step.inputs[1:])
    return value
