"""Counting multiply-adds. A size that is unknown until run time, such as the batch, counts as 1."""

import onnx_ir as ir

from workbench.optimizer.nodes import attribute, base_operator
from workbench.optimizer.shapes import Inference
from workbench.optimizer.sizes import smallest_count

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
_PRODUCTS = {"MatMul", "Gemm", "Dense", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"}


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
        depth = smallest_count(first[:1] if attribute(node, "transA") else first[-1:])
        return outputs * (depth + (op == "Dense"))  # Dense is a MatMul and its Add
    if op in ("Attention", "MultiHeadAttention"):
        return 2 * outputs * smallest_count(second[-2:-1])
    return 0
