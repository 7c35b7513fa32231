"""softmax(scale · Q Kᵀ + bias) V, with its splitting into heads and merging back, becomes one kernel."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.models.builder import MICROSOFT
from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.nodes import attribute, constant_tensor, scalar
from workbench.optimizer.patterns import either_order, unscaled
from workbench.optimizer.rules.kernels import has_kernels

_HEADS_FIRST, _KEYS_LAST = [0, 2, 1, 3], [0, 2, 3, 1]


class Heads(NamedTuple):
    source: ir.Value  # [batch, tokens, heads × size]
    shape: tuple[Any, ...]  # batch, tokens, heads, size
    factor: float


@rule("kernels", "Reshape")
def attention(node: ir.Node, edit: Editor) -> ir.Value | None:
    merge = edit.sole_producer(node.inputs[0], "Transpose")
    mix = merge and attribute(merge, "perm") == _HEADS_FIRST and edit.sole_producer(merge.inputs[0], "MatMul")
    if not mix or not has_kernels(edit, node.inputs[0]) or edit.opset < 9:
        return None
    softmax, zeroes_nan = _softmax(edit, mix.inputs[0])
    product, bias, factor = _scores(edit, softmax.inputs[0]) if softmax else (None, None, 0.0)
    if product is None:
        return None
    q, k = _heads(edit, product.inputs[0], _HEADS_FIRST), _heads(edit, product.inputs[1], _KEYS_LAST)
    v = _heads(edit, mix.inputs[1], _HEADS_FIRST)
    if not (q and k and v) or v.factor != 1 or k.shape != v.shape or k.shape != (q.shape[0], k.shape[1], *q.shape[2:]):
        return None
    batch, queries, heads, size = q.shape
    scale = factor * q.factor * k.factor
    if edit.shape(softmax.outputs[0]) != (batch, heads, queries, k.shape[1]) or not 0 < scale < np.inf:
        return None
    if edit.shape(node.outputs[0]) != (batch, queries, heads * size):
        return None

    keys, _ = _split_bias(edit, k.source)  # it adds the same to all of a query's scores, which softmax ignores
    # Shares sum to 1, so the values' bias can come afterwards, where it folds into the next layer.
    values, shift = (v.source, None) if zeroes_nan else _split_bias(edit, v.source)
    is_standard = edit.opset >= 23 and edit.settings.device == "cpu"  # there it is the faster kernel
    mask = bias and _full_mask(edit, _off_the_floor(edit, bias()) if is_standard else bias(), q.source, keys)
    if is_standard:
        result = edit.Attention(q.source, keys, values, mask, q_num_heads=heads, kv_num_heads=heads, scale=scale)
    else:
        inputs = (q.source, keys, values, None, None, mask)
        result = edit.op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=heads, scale=scale)
    if zeroes_nan:  # a query that sees no key gives 0
        return edit.Where(edit.IsNaN(result), np.zeros((), edit.dtype(result).numpy()), result)
    return result if shift is None else edit.Add(result, shift)


def _softmax(edit: Editor, shares: Any) -> tuple[Any, bool]:
    """The Softmax node, and whether PyTorch's Where(IsNaN(p), 0, p) follows it."""
    guard = edit.sole_producer(shares, "Where")
    if guard is None:
        node = edit.sole_producer(shares, "Softmax")
    else:
        test, node = edit.sole_producer(guard.inputs[0], "IsNaN"), edit.producer(guard.inputs[2], "Softmax")
        if not (test and node and test.inputs[0] is guard.inputs[2] and scalar(guard.inputs[1]) == 0):
            return None, False
    on_keys = node is not None and attribute(node, "axis", -1 if edit.opset >= 13 else 1) in (-1, 3)
    return node if on_keys else None, guard is not None


def _scores(edit: Editor, scores: Any) -> tuple[Any, Any, float]:
    """The MatMul of Q and K, a function that builds the bias (or None), and the factor between them."""
    choices: list[tuple[Any, Any]] = [(scores, None)]
    choices += [(raw, lambda bias=bias: bias) for raw, bias in either_order(edit.sole_producer(scores, "Add"))]
    if fill := edit.sole_producer(scores, "Where"):  # masked_fill: adding so low a number swallows any score
        condition, low, raw = fill.inputs
        if (scalar(low) or 0) < -1e30:
            choices.append((raw, lambda: edit.Where(condition, low, np.zeros((), edit.dtype(low).numpy()))))
    for raw, bias in choices:
        raw, factor = unscaled(edit, raw)
        if product := edit.sole_producer(raw, "MatMul"):
            return product, bias, factor
    return None, None, 0.0


def _heads(edit: Editor, value: Any, order: list[int]) -> Heads | None:
    value, factor = unscaled(edit, value)
    move = edit.producer(value, "Transpose")
    split = move and attribute(move, "perm") == order and edit.producer(move.inputs[0], "Reshape")
    if not split:
        return None
    flat, shape = edit.shape(split.inputs[0]), edit.shape(split.outputs[0])
    if not flat or not shape or len(flat) != 3 or flat[:2] != shape[:2]:
        return None
    return Heads(split.inputs[0], shape, factor) if all(isinstance(size, int) for size in shape[2:]) else None


def _split_bias(edit: Editor, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    for rest, bias in either_order(edit.sole_producer(value, "Add")):
        tensor = constant_tensor(bias)
        if tensor is not None and len(tensor.shape) == 1 and edit.shape(rest) == edit.shape(value):
            return rest, bias
    return value, None


def _off_the_floor(edit: Editor, bias: ir.Value) -> ir.Value:
    """Attention takes the lowest float as a special mark, and then treats a query that sees no key differently."""
    return edit.Where(edit.Less(bias, -1e30), edit.Mul(bias, 0.25), bias)


def _full_mask(edit: Editor, bias: ir.Value, q: ir.Value, k: ir.Value) -> ir.Value:
    """The kernels broadcast a bias over batch and heads only."""
    lengths = [edit.Gather(edit.Shape(value), [1]) for value in (q, k)]
    return edit.Expand(bias, edit.Concat([1, 1], *lengths, axis=0))
