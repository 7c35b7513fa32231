"""Mixed precision for CUDA: products run in float16, while sums of layers, normalization and softmax stay float32."""

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.nodes import constant, constant_tensor, operands

_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "MultiHeadAttention"}
# These run in float16 only where their input already is, which saves casting back and forth.
_FOLLOWERS = {"Add", "Relu", "Gelu", "FastGelu", "QuickGelu", "Tanh", "Sigmoid", "Reshape", "Transpose", "MaxPool"}
_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float16).max)


@rule("precision")
def float16(node: ir.Node, edit: Editor) -> ir.Value | None:
    if node.op_type not in _PRODUCTS | _FOLLOWERS or len(node.outputs) != 1 or node.domain not in ("", "com.microsoft"):
        return None
    floats = [value for value in operands(node) if edit.dtype(value) == _SINGLE]
    computed = [value for value in floats if constant_tensor(value) is None]
    if not computed or edit.dtype(node.outputs[0]) != _SINGLE:
        return None
    if node.op_type in _FOLLOWERS and (len(computed) > 1 or _narrow_source(edit, computed[0]) is None):
        return None
    narrowed = {value: _narrowed(edit, node, value) for value in floats}
    result = edit.repeat(node, *(narrowed.get(value, value) if value else None for value in node.inputs))
    return edit.Cast(result, to=_SINGLE)


def _narrow_source(edit: Editor, value: ir.Value) -> Any:
    cast = edit.producer(value, "Cast")
    return cast.inputs[0] if cast is not None and edit.dtype(cast.inputs[0]) == _HALF else None


def _narrowed(edit: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    array = constant(value)
    if array is not None:
        if np.abs(array).max(initial=0) > _LARGEST:
            raise Decline("its weights do not fit in float16", node)
        return edit.constant(array.astype(np.float16), f"{value.name}.float16")
    if node.op_type == "MultiHeadAttention" and value not in node.inputs[:3]:
        value = edit.Max(value, -_LARGEST / 2)  # a mask's -1e9 would become -inf
    return _narrow_source(edit, value) or edit.Cast(value, to=_HALF)
