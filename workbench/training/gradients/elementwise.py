"""Operators that treat each element alone."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from workbench.optimizer.nodes import attribute, operand
from workbench.training.backward import Backward, Rule, Value


def sigmoid_slope(g: Backward, y: Value) -> Value:
    return g.Mul(y, g.Sub(1.0, y))


def tanh_slope(g: Backward, y: Value) -> Value:
    return g.Sub(1.0, g.Mul(y, y))


# y = f(x): (g, x, y, dy) -> dx
UNARY: dict[str, Callable[..., Value]] = {
    "Identity": lambda g, x, y, dy: dy,
    "Neg": lambda g, x, y, dy: g.Neg(dy),
    "Abs": lambda g, x, y, dy: g.Mul(dy, g.Sign(x)),
    "Relu": lambda g, x, y, dy: g.Mul(dy, g.real(g.Greater(y, 0.0))),
    "Tanh": lambda g, x, y, dy: g.Mul(dy, tanh_slope(g, y)),
    "Sigmoid": lambda g, x, y, dy: g.Mul(dy, sigmoid_slope(g, y)),
    "Softplus": lambda g, x, y, dy: g.Mul(dy, g.Sigmoid(x)),
    "Sqrt": lambda g, x, y, dy: g.Div(dy, g.Add(y, y)),
    "Reciprocal": lambda g, x, y, dy: g.Neg(g.Mul(dy, g.Mul(y, y))),
    "Exp": lambda g, x, y, dy: g.Mul(dy, y),
    "Log": lambda g, x, y, dy: g.Div(dy, x),
    "Erf": lambda g, x, y, dy: g.Mul(g.Mul(dy, 2 / math.sqrt(math.pi)), g.Exp(g.Neg(g.Mul(x, x)))),
    "Sin": lambda g, x, y, dy: g.Mul(dy, g.Cos(x)),
    "Cos": lambda g, x, y, dy: g.Neg(g.Mul(dy, g.Sin(x))),
    "Tan": lambda g, x, y, dy: g.Mul(dy, g.Add(1.0, g.Mul(y, y))),
    "Sinh": lambda g, x, y, dy: g.Mul(dy, g.Cosh(x)),
    "Cosh": lambda g, x, y, dy: g.Mul(dy, g.Sinh(x)),
    "Asin": lambda g, x, y, dy: g.Div(dy, g.Sqrt(g.Sub(1.0, g.Mul(x, x)))),
    "Acos": lambda g, x, y, dy: g.Neg(g.Div(dy, g.Sqrt(g.Sub(1.0, g.Mul(x, x))))),
    "Atan": lambda g, x, y, dy: g.Div(dy, g.Add(1.0, g.Mul(x, x))),
    "Asinh": lambda g, x, y, dy: g.Div(dy, g.Sqrt(g.Add(g.Mul(x, x), 1.0))),
    "Acosh": lambda g, x, y, dy: g.Div(dy, g.Sqrt(g.Sub(g.Mul(x, x), 1.0))),
    "Atanh": lambda g, x, y, dy: g.Div(dy, g.Sub(1.0, g.Mul(x, x))),
}
# y = f(*inputs), broadcast: (g, y, dy, *inputs) -> each input's gradient, in the shape of y
BROADCAST: dict[str, Any] = {
    "Add": lambda g, y, dy, a, b: [dy, dy],
    "Sub": lambda g, y, dy, a, b: [dy, g.Neg(dy)],
    "Mul": lambda g, y, dy, a, b: [g.Mul(dy, b), g.Mul(dy, a)],
    "Div": lambda g, y, dy, a, b: [(da := g.Div(dy, b)), g.Neg(g.Mul(da, y))],
    "Pow": lambda g, y, dy, a, b: [
        g.Mul(dy, g.Mul(g.real(b), g.Pow(a, g.Sub(g.real(b), 1.0)))),
        g.Mul(dy, g.Mul(y, g.Log(g.Max(a, 1e-37)))),
    ],
    "Sum": lambda g, y, dy, *terms: [dy] * len(terms),
    "Mean": lambda g, y, dy, *terms: [g.Mul(dy, 1 / len(terms))] * len(terms),
    "Max": lambda g, y, dy, *terms: _to_winners(g, y, dy, terms),
    "Min": lambda g, y, dy, *terms: _to_winners(g, y, dy, terms),
    "Where": lambda g, y, dy, test, a, b: [None, g.Where(test, dy, 0.0), g.Where(test, 0.0, dy)],
    "Expand": lambda g, y, dy, x, shape: [dy, None],
}


def _to_winners(g: Backward, y: Value, dy: Value, terms: tuple[Value, ...]) -> list[Value]:
    """Ties share it."""
    wins = [g.real(g.Equal(term, y)) for term in terms]
    share = g.Div(dy, g.Sum(*wins))
    return [g.Mul(share, win) for win in wins]


def _unary(formula: Callable[..., Value]) -> Rule:
    return lambda g, node, dy: formula(g, node.inputs[0], node.outputs[0], dy)


def _broadcast(formula: Callable[..., list[Any]]) -> Rule:
    def rule(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
        y = node.outputs[0]
        return [
            dx and g.unbroadcast(dx, x, y) for x, dx in zip(node.inputs, formula(g, y, dy, *node.inputs), strict=True)
        ]

    return rule


def _gelu(g: Backward, node: ir.Node, dy: Value) -> Value:
    x = node.inputs[0]
    square = g.Mul(x, x)
    if attribute(node, "approximate") != "tanh":  # Φ(x) + x φ(x)
        density = g.Exp(g.Sub(g.Mul(square, -0.5), math.log(math.sqrt(2 * math.pi) / 2)))
        return g.Mul(g.Mul(dy, 0.5), g.Add(g.Add(g.Erf(g.Mul(x, math.sqrt(0.5))), 1.0), g.Mul(x, density)))
    slope = 2 * math.sqrt(2 / math.pi)  # y = x σ(u), with u = slope · (x + 0.044715 x³)
    gate = g.Sigmoid(g.Mul(x, g.Add(g.Mul(square, slope * 0.044715), slope)))
    du = g.Add(g.Mul(square, slope * 3 * 0.044715), slope)
    return g.Mul(dy, g.Add(gate, g.Mul(g.Mul(node.outputs[0], g.Sub(1.0, gate)), du)))


def _clip(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
    x, y = node.inputs[0], node.outputs[0]
    bounds = [(operand(node, 1), "Less"), (operand(node, 2), "Greater")]
    outside = [bound and g.unbroadcast(g.Mul(dy, g.real(g.op(test, x, bound))), bound, y) for bound, test in bounds]
    return [g.Mul(dy, g.real(g.Equal(x, y))), *outside]


def _exponential_unit(g: Backward, node: ir.Node, dy: Value) -> Value:
    """Elu and Selu. Their definitions take exp of large inputs too, whose zero gradient would come out as NaN."""
    alpha, gamma = (1.0, 1.0) if node.op_type == "Elu" else (1.6732632, 1.050701)
    alpha, gamma = attribute(node, "alpha", alpha), attribute(node, "gamma", gamma)
    return g.Mul(dy, g.Where(g.Greater(node.inputs[0], 0.0), gamma, g.Add(node.outputs[0], alpha * gamma)))


RULES: dict[str, Rule] = {
    **{op: _unary(formula) for op, formula in UNARY.items()},
    **{op: _broadcast(formula) for op, formula in BROADCAST.items()},
    **dict.fromkeys(("Cast", "CastLike"), lambda g, node, dy: g.CastLike(dy, node.inputs[0])),
    **dict.fromkeys(("Elu", "Selu"), _exponential_unit),
    "Gelu": _gelu,
    "Clip": _clip,
}
