"""Recognising formulas that exporters spell out in several nodes."""

import math
from typing import Any

import onnx_ir as ir

from workbench.optimizer.editor import Editor
from workbench.optimizer.nodes import attribute, constant_tensor, scalar, setting


def close(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=2e-6)


def with_scalar(edit: Editor, value: Any, operator: str) -> tuple[Any, Any]:
    """(x, c) if `value` is x `operator` c for a constant c that leaves the shape alone, else (None, None)."""
    node = edit.producer(value, operator)
    for index in () if node is None else (1, 0) if operator in ("Add", "Mul") else (1,):
        tensor, other = constant_tensor(node.inputs[index]), node.inputs[1 - index]
        if tensor is not None and tensor.size == 1 and len(tensor.shape) <= (edit.rank(other) or 0):
            return other, scalar(node.inputs[index])
    return None, None


def unscaled(edit: Editor, value: Any) -> tuple[Any, float]:
    """(x, c) with value = c · x, through any multiplications and divisions by a number."""
    factor = 1.0
    while True:
        inner, number = with_scalar(edit, value, "Mul")
        if inner is None:
            inner, number = with_scalar(edit, value, "Div")
            if not number:
                return value, factor
            number = 1 / number
        value, factor = inner, factor * number


def either_order(node: Any) -> list[tuple[Any, Any]]:
    return [] if node is None or len(node.inputs) != 2 else [tuple(node.inputs), tuple(node.inputs)[::-1]]


def match_swish(edit: Editor, value: Any) -> Any:
    """x, if `value` is x · Sigmoid(x)."""
    for x, gate in either_order(edit.producer(value, "Mul")):
        sigmoid = edit.sole_producer(gate, "Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is x:
            return x
    return None


def match_gelu(edit: Editor, value: Any) -> tuple[Any, str] | None:
    """(x, approximation) if `value` is ½ x (1 + erf(x / √2)) or its tanh form, wherever the ½ is."""
    product, outer = unscaled(edit, value)
    for left, right in either_order(edit.producer(product, "Mul")):
        (x, left_factor), (gate, right_factor) = _without_half(edit, left), unscaled(edit, right)
        curve, one = with_scalar(edit, gate, "Add")
        node = edit.producer(curve, "Erf", "Tanh")
        if node is None or one != 1 or not close(outer * left_factor * right_factor, 0.5):
            continue
        inner, slope = _scaled_once(edit, node.inputs[0])
        if node.op_type == "Erf" and inner is x and close(slope, math.sqrt(0.5)):
            return x, "none"
        if node.op_type == "Tanh" and close(slope, math.sqrt(2 / math.pi)) and _is_cubic(edit, inner, x):
            return x, "tanh"
    return None


def _scaled_once(edit: Editor, value: Any) -> tuple[Any, float | None]:
    inner, number = with_scalar(edit, value, "Div")
    return (inner, 1 / number) if number else with_scalar(edit, value, "Mul")


def _without_half(edit: Editor, value: Any) -> tuple[Any, float]:
    inner, number = _scaled_once(edit, value)
    return (inner, 0.5) if number == 0.5 else (value, 1.0)


def _is_cubic(edit: Editor, value: Any, x: ir.Value) -> bool:
    """x + 0.044715 x³."""
    for plain, term in either_order(edit.producer(value, "Add")):
        cube, factor = with_scalar(edit, term, "Mul")
        if plain is x and close(factor, 0.044715) and _power(edit, cube, x) == 3:
            return True
    return False


def _power(edit: Editor, value: Any, x: ir.Value, depth: int = 2) -> float:
    """n if `value` is xⁿ, else NaN."""
    if value is x:
        return 1
    base, exponent = with_scalar(edit, value, "Pow")
    if base is x:
        return exponent
    node = edit.producer(value, "Mul") if depth else None
    return math.nan if node is None else sum(_power(edit, part, x, depth - 1) for part in node.inputs)


def _row_mean_of(edit: Editor, value: Any) -> Any:
    node = edit.producer(value, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1):
        return None
    rank = edit.rank(node.inputs[0])
    return node.inputs[0] if setting(node, "axes", 1) in ([-1], [rank - 1] if rank else [-1]) else None


def match_normalization(edit: Editor, value: Any) -> tuple[Any, float] | None:
    """(x, ε) if `value` is (x − mean) / √(variance + ε) along the last axis."""
    divide = edit.producer(value, "Div")
    root = divide and edit.producer(divide.inputs[1], "Sqrt")
    centre = root and edit.producer(divide.inputs[0], "Sub")
    if not centre or _row_mean_of(edit, centre.inputs[1]) is not centre.inputs[0]:
        return None
    variance, epsilon = with_scalar(edit, root.inputs[0], "Add")
    squares = _row_mean_of(edit, variance)
    return (centre.inputs[0], epsilon) if squares and _power(edit, squares, centre.outputs[0]) == 2 else None


def ends_a_formula(edit: Editor, node: ir.Node, affine_too: bool) -> bool:
    """Whether `node` is the last step of a GELU or, with `affine_too`, the gain or bias of a normalization."""
    if node.op_type in ("Mul", "Div") and match_gelu(edit, node.outputs[0]):
        return True
    gains = [node] if node.op_type == "Mul" else [edit.producer(value, "Mul") for value in node.inputs]
    divides = [edit.producer(value, "Div") for gain in gains if gain for value in gain.inputs]
    return affine_too and any(divide and edit.producer(divide.inputs[1], "Sqrt") for divide in divides)
