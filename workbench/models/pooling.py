"""Pooling and what follows it, as graph nodes. Inference, export and training all use these."""

from typing import Any

import onnx_ir as ir

from workbench.models.builder import Builder
from workbench.models.layers import ACTIVATIONS

Value = ir.Value


def pool(g: Builder, tokens: Value, mask: Value, attention_mask: Value, pooling: str) -> Value:
    """[batch, tokens, width] to [batch, width], over the tokens where `mask` is 1.0. Padding must be finite."""
    parts = [_pool_once(g, tokens, mask, attention_mask, mode) for mode in pooling.split("+")]
    return parts[0] if len(parts) == 1 else g.Concat(*parts, axis=1)


def _pool_once(g: Builder, tokens: Value, mask: Value, attention_mask: Value, mode: str) -> Value:
    count = g.with_axes("ReduceSum", mask, [1])  # [batch, 1]
    if mode == "max":
        sunk = g.Add(tokens, g.with_axes("Unsqueeze", g.Mul(g.Sub(mask, 1.0), 1e30), [2]))
        return g.Mul(g.with_axes("ReduceMax", sunk, [1], keepdims=0), g.Min(count, 1.0))
    if mode in ("first", "last"):
        chosen = g.Equal(g.CumSum(mask, 1), count if mode == "last" else 1.0)
        weights = g.Mul(mask, g.Cast(chosen, to=ir.DataType.FLOAT))
    else:
        weights = g.Mul(mask, g.CumSum(attention_mask, 1)) if mode == "weighted_mean" else mask
        total = g.Max(g.with_axes("ReduceSum", weights, [1]), 1.0)
        weights = g.Div(weights, g.Sqrt(total) if mode == "mean_sqrt_length" else total)
    return g.with_axes("Squeeze", g.MatMul(g.with_axes("Unsqueeze", weights, [1]), tokens), [1])


def unit_length(g: Builder, vectors: Value) -> Value:
    return g.Div(vectors, g.Max(g.Sqrt(g.with_axes("ReduceSum", g.Mul(vectors, vectors), [1])), 1e-12))


def apply_head(g: Builder, x: Value, head: list[dict[str, Any]]) -> Value:
    """A Dense step's weights are already in the graph, under the name of its folder."""
    weights = g.graph.initializers
    for step in head:
        if step["kind"] == "Normalize":
            x = unit_length(g, x)
            continue
        weight, bias, shortcut = (weights.get(step["folder"] + name) for name in DENSE_WEIGHTS)
        y = ACTIVATIONS[step["activation"]](g, g.Gemm(x, weight, bias, transB=1))
        if step["residual"]:
            y = g.Add(y, x if shortcut is None else g.Gemm(x, shortcut, transB=1))
        x = y
    return x


DENSE_WEIGHTS = ("linear.weight", "linear.bias", "residual.weight")
