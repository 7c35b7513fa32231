"""Nodes that provably give back their input."""

import numpy as np
import onnx_ir as ir

from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.nodes import attribute, constant, constant_tensor, operand, operands, scalar, setting

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_COMMUTATIVE = {"Add", "Mul", "And", "Or", "Xor"}


def _keeps_shape(node: ir.Node, edit: Editor, value: ir.Value | None) -> bool:
    shape = edit.shape(value)
    return shape is not None and shape == edit.shape(node.outputs[0])


@rule("noops", "Identity")
def identity(node: ir.Node, edit: Editor) -> ir.Value | None:
    return node.inputs[0]


@rule("noops", "Dropout")
def inference_dropout(node: ir.Node, edit: Editor) -> ir.Value | None:
    if any(map(edit.is_read, node.outputs[1:])) or (edit.opset < 7 and not attribute(node, "is_test")):
        return None
    mode = operand(node, 2)
    return node.inputs[0] if mode is None or scalar(mode) is False or scalar(operand(node, 1)) == 0 else None


@rule("noops", "Reshape", "Flatten", "Expand", "Squeeze", "Tile")
def same_shape(node: ir.Node, edit: Editor) -> ir.Value | None:
    return node.inputs[0] if _keeps_shape(node, edit, node.inputs[0]) else None


@rule("noops", "Cast", "CastLike")
def same_type(node: ir.Node, edit: Editor) -> ir.Value | None:
    wanted = attribute(node, "to") if node.op_type == "Cast" else edit.dtype(node.inputs[1])
    dtype = edit.dtype(node.inputs[0])
    saturates = dtype in (ir.DataType.FLOAT8E5M2, ir.DataType.FLOAT8E8M0)
    return node.inputs[0] if dtype is not None and dtype == wanted and not saturates else None


@rule("noops", "Slice")
def whole_slice(node: ir.Node, edit: Editor) -> ir.Value | None:
    steps = setting(node, "steps", 4, [])
    if steps is None or any(step != 1 for step in steps):
        return None
    starts, ends = setting(node, "starts", 1), setting(node, "ends", 2)
    unbounded = starts is not None and ends is not None and not any(starts) and all(end >= 2**31 - 1 for end in ends)
    return node.inputs[0] if unbounded or _keeps_shape(node, edit, node.inputs[0]) else None


@rule("noops", "Pad")
def empty_pad(node: ir.Node, edit: Editor) -> ir.Value | None:
    pads = setting(node, "pads", 1)
    return node.inputs[0] if pads is not None and not any(pads) else None


@rule("noops", "Concat", "Sum", "Max", "Min", "Mean")
def single_operand(node: ir.Node, edit: Editor) -> ir.Value | None:
    parts, axis = operands(node), attribute(node, "axis", 1)
    if node.op_type == "Concat":
        parts = [part for part in parts if not (shape := edit.shape(part)) or shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return edit.repeat(node, *parts) if len(parts) < len(node.inputs) else None


@rule("noops", "Split")
def single_split(node: ir.Node, edit: Editor) -> ir.Value | None:
    return node.inputs[0] if len(node.outputs) == 1 else None


@rule("noops", *_NEUTRAL)
def neutral_operand(node: ir.Node, edit: Editor) -> ir.Value | None:
    """x + 0 and x · 1, unless broadcasting against the constant changes the shape."""
    for index in (1, 0) if node.op_type in _COMMUTATIVE else (1,):
        tensor, other = constant_tensor(node.inputs[index]), node.inputs[1 - index]
        if tensor is None or not (len(tensor.shape) == 0 or _keeps_shape(node, edit, other)):
            continue
        if np.all(tensor.numpy() == _NEUTRAL[node.op_type]):
            return other
    return None


@rule("noops", "Where")
def settled_choice(node: ir.Node, edit: Editor) -> ir.Value | None:
    condition = constant(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    chosen = node.inputs[1 if condition.all() else 2]
    return chosen if _keeps_shape(node, edit, chosen) else None


@rule("noops", "Cast")
def widening_cast(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Cast(Cast(x)) = Cast(x), if the inner one loses nothing."""
    inner = edit.producer(node.inputs[0], "Cast")
    if inner is None or (edit.dtype(inner.inputs[0]), attribute(inner, "to")) not in _LOSSLESS:
        return None
    return edit.repeat(node, inner.inputs[0]) if attribute(node, "to") in _PLAIN_TYPES else None


_T = ir.DataType
_PLAIN_TYPES = (_T.BOOL, _T.INT32, _T.INT64, _T.FLOAT16, _T.FLOAT, _T.DOUBLE)
_LOSSLESS = {(_T.BOOL, wider) for wider in _PLAIN_TYPES} | {
    (_T.INT32, _T.INT64),
    (_T.FLOAT16, _T.FLOAT),
    (_T.FLOAT, _T.DOUBLE),
}
