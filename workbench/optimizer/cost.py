"""Counting multiply-adds. A size that is unknown until run time, such as the batch, counts as 1."""

import onnx_ir as ir

from workbench.optimizer.nodes import attribute
from workbench.optimizer.shapes import Inference
from workbench.optimizer.sizes import smallest_count

FUNCTIONS = "workbench.fused"  # the domain of the local functions that target="functions" writes
_ONE_PER_ELEMENT = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Sum",
    "BatchNormalization",
    "InstanceNormalization",
    "LayerNormalization",
}
_PRODUCTS = {"MatMul", "Gemm", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}


def base_operator(node: ir.Node) -> str:
    """The layer inside a fused node: Conv for FusedConv and for the function Conv_Relu."""
    return node.op_type.partition("_")[0] if node.domain == FUNCTIONS else node.op_type.removeprefix("Fused")


def multiply_adds(node: ir.Node, facts: Inference) -> int:
    op = base_operator(node)
    if not node.outputs or len(node.inputs) < 2:
        return 0
    first, second = (facts[value].shape or () for value in node.inputs[:2])
    outputs = smallest_count(facts[node.outputs[0]].shape or ())
    if op in _ONE_PER_ELEMENT:
        return outputs
    if op == "Conv":
        return outputs * smallest_count(second[1:])
    if op == "ConvTranspose":
        return smallest_count(first) * smallest_count(second[1:])
    if op in _PRODUCTS:
        return outputs * smallest_count(first[:1] if attribute(node, "transA") else first[-1:])
    if op in ("Attention", "MultiHeadAttention"):
        return 2 * outputs * smallest_count(second[-2:-1])
    return 0
