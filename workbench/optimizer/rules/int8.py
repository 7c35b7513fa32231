"""Dense layers in 8-bit integers: one scale per output channel, and one per row of the input, found at run time.

A scale per row makes a row's result independent of the rest of its batch.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.models.builder import MICROSOFT
from workbench.optimizer.calibration import best_zero_point, channel_factors, rounded_weights, sample_rows
from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.nodes import attribute, constant, constant_tensor, operand

MIN_WEIGHTS = 1024  # below this, quantizing the input costs more than the product
_FLOORS = {"Relu": 0.0, "Gelu": -0.1701, "FastGelu": -0.1701}  # the least that these give, so none is searched for


class Rounded(NamedTuple):
    """x · factors ≈ (rows − zero) · scales."""

    rows: ir.Value
    scales: ir.Value
    zero: np.uint8
    factors: np.ndarray | None
    sample: np.ndarray | None  # of x · factors, from calibration


def _is_dense(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", "Gemm") or node.domain or attribute(node, "transA"):
        return False
    weight = constant_tensor(node.inputs[1])
    if weight is None or weight.dtype != ir.DataType.FLOAT or constant_tensor(node.inputs[0]) is not None:
        return False
    return len(weight.shape) == 2 and weight.size >= MIN_WEIGHTS


def _weight(node: ir.Node) -> np.ndarray:
    weight: Any = constant(node.inputs[1])
    return (weight.T if attribute(node, "transB") else weight) * np.float32(attribute(node, "alpha", 1))  # [in, out]


@rule("precision", "MatMul", "Gemm")
def int8_dense(node: ir.Node, edit: Editor) -> ir.Value | None:
    """x W ≈ s · (round(x m / s) · round(W / m / t)) · t, where m evens out the channels of x."""
    if not _is_dense(node):
        return None
    x, weight = node.inputs[0], _weight(node)
    if edit.opset < 11:
        raise Decline("int8 needs opset 11 or later", node)
    if not np.isfinite(weight).all():
        raise Decline("its weights are not finite", node)
    if (int8_dense, x, node.graph) not in edit.seen:  # the projections of attention share their input
        edit.seen[int8_dense, x, node.graph] = _quantized_rows(edit, x, len(weight))
    rows, row_scales, zero, factors, sample = edit.seen[int8_dense, x, node.graph]
    weight = weight if factors is None else weight / factors[:, None]
    scales = np.maximum(np.abs(weight).max(axis=0), np.float32(1e-30)) / 127
    integers = edit.constant(rounded_weights(weight / scales, sample), f"{node.inputs[1] and node.inputs[1].name}.int8")
    if edit.settings.target == "onnxruntime":
        y = edit.op("MatMulIntegerToFloat", rows, integers, row_scales, scales, zero, domain=MICROSOFT)
    else:
        y = edit.Mul(edit.Mul(edit.Cast(edit.MatMulInteger(rows, integers, zero), to=1), row_scales), scales)
    if (bias := operand(node, 2)) is not None:  # the kernel's own bias input would be scaled with the rows
        return edit.Add(y, edit.Mul(bias, float(attribute(node, "beta", 1))))
    return y


def _quantized_rows(edit: Editor, x: Any, width: int) -> Rounded:
    producer, sample = x.producer(), edit.memory.get(calibrate, {}).get(x.name)
    floor = _FLOORS.get(producer.op_type) if producer and producer.domain in ("", MICROSOFT) else None
    factors, zero = None, 128 if floor is None else 24
    if sample is None or not sample.size or not np.isfinite(sample).all():
        sample = None
    else:
        readers = [node for node in x.consumers() if _is_dense(node) and node.inputs[0] is x]
        factors = channel_factors(sample, np.hstack([_weight(node) for node in readers])) if floor is None else None
        sample = sample if factors is None else sample * factors
        zero = best_zero_point(sample)
    even = x if factors is None else edit.Mul(x, factors)
    above = edit.Mul(edit.with_axes("ReduceMax", even, [-1]), 1 / (255 - zero))
    below = [edit.Mul(edit.with_axes("ReduceMin", even, [-1]), -1 / zero)] if floor is None else []
    scales = edit.Max(above, *below, -(floor or -1e-30) / zero)  # [..., 1]
    if edit.opset >= 21:  # divides and rounds in one pass
        zeros = edit.ConstantOfShape(edit.Shape(scales), value=ir.tensor(np.array([zero], np.uint8)))
        rows = edit.QuantizeLinear(even, scales, zeros, axis=-1, block_size=width)
    else:
        rows = edit.QuantizeLinear(edit.Div(even, scales), 1.0, np.uint8(zero))
    return Rounded(rows, scales, np.uint8(zero), factors, sample)


@rule("precision", whole_graph=True)
def calibrate(graph: ir.Graph, edit: Editor) -> None:
    """Changes nothing: it measures the float graph, before any layer is quantized."""
    if graph is edit.model.graph and edit.settings.calibration and calibrate not in edit.memory:
        inputs: list[Any] = [node.inputs[0] for node in graph if _is_dense(node)]
        edit.memory[calibrate] = sample_rows(edit.model, inputs, edit.settings.calibration) if inputs else {}
