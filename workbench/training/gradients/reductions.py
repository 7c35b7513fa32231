"""Reductions, and the softmaxes and normalizations that are built on them."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from workbench.optimizer.nodes import attribute, operand
from workbench.training.backward import Backward, NoGradient, Rule, Value


def _reduction(formula: Callable[..., Value]) -> Rule:
    """`formula(g, x, y, dy, total)` gets y and dy with the reduced axes kept, and a way to sum over those axes."""

    def rule(g: Backward, node: ir.Node, dy: Value) -> Value:
        x, y, axes, is_noop = node.inputs[0], node.outputs[0], operand(node, 1), attribute(node, "noop_with_empty_axes")
        if axes is not None and not attribute(node, "keepdims", 1) and g.facts[axes].shape != (0,):
            y, dy = g.Unsqueeze(y, axes), g.Unsqueeze(dy, axes)
        return formula(g, x, y, dy, lambda value: g.ReduceSum(value, axes, noop_with_empty_axes=is_noop))

    return rule


def _mean(g: Backward, x: Value, y: Value, dy: Value, total: Any = None) -> Value:
    return g.Expand(g.Mul(dy, g.Div(g.real(g.Size(y)), g.real(g.Size(x)))), g.Shape(x))


def _extreme(g: Backward, x: Value, y: Value, dy: Value, total: Any) -> Value:
    wins = g.real(g.Equal(x, y))
    return g.Mul(wins, g.Div(dy, total(wins)))


def _product(g: Backward, x: Value, y: Value, dy: Value, total: Any) -> Value:
    """The product of the others, which y / x would get wrong where x is 0."""
    is_zero = g.real(g.Equal(x, 0.0))
    safe = g.Add(x, is_zero)
    sign = g.Sub(1.0, g.Mul(2.0, g.Mod(total(g.real(g.Less(x, 0.0))), 2.0, fmod=1)))
    others = g.Div(g.Mul(sign, g.Exp(total(g.Log(g.Abs(safe))))), safe)
    return g.Mul(dy, g.Mul(others, g.real(g.Equal(total(is_zero), is_zero))))


def _softmax(g: Backward, node: ir.Node, dy: Value) -> Value:
    y = node.outputs[0]
    return g.Mul(y, g.Sub(dy, g.total(g.Mul(dy, y), [attribute(node, "axis", -1)])))


def _log_softmax(g: Backward, node: ir.Node, dy: Value) -> Value:
    return g.Sub(dy, g.Mul(g.Exp(node.outputs[0]), g.total(dy, [attribute(node, "axis", -1)])))


def _cross_entropy(g: Backward, node: ir.Node, dy: Value | None, d_log_probs: Value | None = None) -> Value:
    """(softmax − one-hot) times each row's weight."""
    if d_log_probs is not None:
        raise NoGradient("its log-probabilities feed the loss too")
    (scores, labels), weights = node.inputs[:2], operand(node, 2)
    labels = g.Cast(labels, to=ir.DataType.INT64)
    counted = g.Not(g.Equal(labels, attribute(node, "ignore_index", -(2**62))))
    share = g.real(counted)
    if weights is not None:
        share = g.Mul(share, g.Gather(weights, g.Where(counted, labels, 0)))
    if attribute(node, "reduction", "mean") == "mean":
        dy = g.Div(dy, g.total(share, None, keep=False))
    classes = g.Reshape(g.Range(0, g.Squeeze(g.size(scores, 1)), 1), [-1] + [1] * (g.rank(scores) - 2))
    one_hot = g.real(g.Equal(g.Unsqueeze(labels, [1]), classes))
    return g.Mul(g.Sub(g.Softmax(scores, axis=1), one_hot), g.Unsqueeze(g.Mul(share, dy), [1]))


def _layer_norm(g: Backward, node: ir.Node, dy: Value, *_: Any) -> list[Any]:
    x, gain, bias, y = *(operand(node, index) for index in range(3)), node.outputs[0]
    axis = attribute(node, "axis", -1)
    axes = list(range(axis - g.rank(x) if axis >= 0 else axis, 0))
    mean, inverse = (g.real(g.extra_output(node, index)) for index in (1, 2))
    normal, scaled = g.Mul(g.Sub(x, mean), inverse), g.Mul(dy, gain)
    along = g.Add(g.ReduceMean(scaled, axes), g.Mul(normal, g.ReduceMean(g.Mul(scaled, normal), axes)))
    return [
        g.Mul(g.Sub(scaled, along), inverse),
        g.unbroadcast(g.Mul(dy, normal), gain, y),
        bias and g.unbroadcast(dy, bias, y),
    ]


def _batch_norm(g: Backward, node: ir.Node, dy: Value) -> list[Value]:
    """Its mean and variance are those of x, and what flows through them is included."""
    (x, gain, _, mean, variance), epsilon = node.inputs, attribute(node, "epsilon", 1e-5)
    rank, count, spread = g.rank(x), g.real(g.Div(g.Size(x), g.Size(gain))), g.Add(variance, epsilon)
    centred = g.Sub(x, g.by_channel(mean, rank))
    level, along = (g.Reshape(g.channel_means(value, rank), [-1]) for value in (dy, g.Mul(dy, centred)))
    across = g.Sub(dy, g.Mul(centred, g.by_channel(g.Div(along, spread), rank)))
    dx = g.BatchNormalization(across, gain, g.filled(g.Shape(gain)), level, variance, epsilon=epsilon)
    return [dx, g.Div(g.Mul(along, count), g.Sqrt(spread)), g.Mul(level, count)]


def _cumulative_sum(g: Backward, node: ir.Node, dy: Value) -> Value:
    return g.CumSum(
        dy, node.inputs[1], exclusive=attribute(node, "exclusive"), reverse=1 - attribute(node, "reverse", 0)
    )


def _lp_normalization(g: Backward, node: ir.Node, dy: Value) -> Value:
    x, y, axes, is_l1 = node.inputs[0], node.outputs[0], [attribute(node, "axis", -1)], attribute(node, "p") == 1
    length = g.Max(g.op("ReduceL1" if is_l1 else "ReduceL2", x, axes), 1e-12)
    return g.Div(g.Sub(dy, g.Mul(g.Sign(x) if is_l1 else y, g.total(g.Mul(dy, y), axes))), length)


def _global_max(g: Backward, node: ir.Node, dy: Value) -> Value:
    x: Any = node.inputs[0]
    return _extreme(g, x, node.outputs[0], dy, lambda wins: g.total(wins, list(range(2, g.rank(x)))))


RULES: dict[str, Rule] = {
    "ReduceSum": _reduction(lambda g, x, y, dy, total: g.Expand(dy, g.Shape(x))),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_extreme),
    "ReduceMin": _reduction(_extreme),
    "ReduceProd": _reduction(_product),
    "ReduceL2": _reduction(lambda g, x, y, dy, total: g.Mul(x, g.Div(dy, g.Max(y, 1e-30)))),
    "ReduceLogSumExp": _reduction(lambda g, x, y, dy, total: g.Mul(dy, g.Exp(g.Sub(x, y)))),
    "GlobalAveragePool": lambda g, node, dy: _mean(g, node.inputs[0], node.outputs[0], dy),
    "GlobalMaxPool": _global_max,
    "LpNormalization": _lp_normalization,
    "CumSum": _cumulative_sum,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
}
