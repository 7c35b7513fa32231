"""Spelled-out formulas become the single operator that has a kernel for them."""

import numpy as np
import onnx_ir as ir

from workbench.models.builder import MICROSOFT
from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.patterns import match_gelu, match_normalization, match_swish


def has_kernels(edit: Editor, value: ir.Value | None) -> bool:
    """The runtime's own operators exist for float32, and on CUDA for float16."""
    types = (ir.DataType.FLOAT,) if edit.settings.device == "cpu" else (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return edit.settings.target == "onnxruntime" and edit.dtype(value) in types


@rule("kernels", "Mul", "Div")
def gelu(node: ir.Node, edit: Editor) -> ir.Value | None:
    found = match_gelu(edit, node.outputs[0])
    if found is None:
        return None
    x, approximation = found
    if edit.opset >= 20 and edit.dtype(x) == ir.DataType.FLOAT:
        return edit.Gelu(x, approximate=approximation)
    return (
        edit.op("Gelu" if approximation == "none" else "FastGelu", x, domain=MICROSOFT)
        if has_kernels(edit, x)
        else None
    )


@rule("kernels", "Div")
def layer_normalization(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Its gain starts as ones. The linear rules then fold in the Mul and Add that follow."""
    found = match_normalization(edit, node.outputs[0]) if edit.opset >= 17 else None
    shape = found and edit.shape(found[0])
    if not found or not shape or not isinstance(shape[-1], int) or edit.dtype(found[0]) != ir.DataType.FLOAT:
        return None
    return edit.LayerNormalization(found[0], np.ones(shape[-1], np.float32), epsilon=float(found[1]))


@rule("kernels", "Mul")
def swish(node: ir.Node, edit: Editor) -> ir.Value | None:
    x = match_swish(edit, node.outputs[0])
    return edit.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0) if x is not None and has_kernels(edit, x) else None
