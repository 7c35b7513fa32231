"""LSTM and GRU, by backpropagation through time.

The gates are worked out again for all steps at once, from the states that the forward node gave. Only what really is
sequential runs in a Scan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from workbench.optimizer.nodes import attribute, operand
from workbench.training.backward import Backward, NoGradient, Rule, Value
from workbench.training.gradients.elementwise import sigmoid_slope, tanh_slope

_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


class Pass(NamedTuple):
    """One direction, in its own order of time. Sequences are [time, batch, ...]."""

    inputs: Value  # x
    weight: Value  # W
    input_bias: Value
    recurrent: Value  # R
    recurrent_bias: Value
    before: Value  # the hidden state before each step
    d_hidden: Value  # what reaches each step's hidden state from outside
    first_cell: Value
    d_cell: Value | None


def _scan(
    g: Backward, step: Callable[..., list[Value]], states: list[Value], series: list[Value], backward: bool
) -> Any:
    """`step(*states, *items)` gives the next states, then one item of each result."""
    outer, g.graph = g.graph, ir.Graph([], [], nodes=[], name=g.fresh_name("step"))
    for result in step(*(g.input("item", g.float_type, None) for _ in states + series)):
        g.output(g.Identity(result), "result", g.float_type, None)
    body, g.graph = g.graph, outer
    directions = {"scan_input_directions": [int(backward)] * len(series)}
    directions["scan_output_directions"] = [int(backward)] * (len(body.outputs) - len(states))
    return g.Scan(*states, *series, body=body, num_scan_inputs=len(series), outputs=len(body.outputs), **directions)


def _shifted(g: Backward, first: Value, series: Value) -> Value:
    return g.Concat(g.Unsqueeze(first, [0]), g.Slice(series, [0], [-1]), axis=0)


def _outer(g: Backward, gradients: Value, values: Value) -> Value:
    return g.Gemm(g.Flatten(gradients, axis=2), g.Flatten(values, axis=2), transA=1)


def _dense(g: Backward, series: Value, weight: Value, bias: Value) -> Value:
    rows = g.Gemm(g.Flatten(series, axis=2), weight, bias, transB=1)
    return g.Reshape(rows, g.join(g.Shape(series, end=2), g.size(weight, 0)))


def _lstm(g: Backward, node: ir.Node, p: Pass) -> list[Any]:
    """The gradients of x Wᵀ, R, its bias, and the first hidden and cell states."""
    both, weights = g.Concat(p.inputs, p.before, axis=2), g.Concat(p.weight, p.recurrent, axis=1)
    gates = _dense(g, both, weights, g.Add(p.input_bias, p.recurrent_bias))
    *opened, proposed = g.Split(gates, axis=2, num_outputs=4, outputs=4)
    (i, o, f), new = map(g.Sigmoid, opened), g.Tanh(proposed)
    _, cells = _scan(
        g, lambda c, keep, add: [g.Add(g.Mul(c, keep), add)] * 2, [p.first_cell], [f, g.Mul(i, new)], False
    )
    squashed = g.Tanh(cells)
    slopes = [g.Mul(new, sigmoid_slope(g, i)), g.Mul(squashed, sigmoid_slope(g, o))]
    slopes += [g.Mul(_shifted(g, p.first_cell, cells), sigmoid_slope(g, f)), g.Mul(i, tanh_slope(g, new))]

    def step(
        dh: Value, dc: Value, outer: Value, to_cell: Value, keep: Value, slope: Value, *more: Value
    ) -> list[Value]:
        dh = g.Add(dh, outer)
        dc = functools.reduce(g.Add, [dc, g.Mul(dh, to_cell), *more])
        d_gates = g.Mul(g.Concat(dc, dh, dc, dc, axis=1), slope)
        return [g.MatMul(d_gates, p.recurrent), g.Mul(dc, keep), d_gates]

    series = [p.d_hidden, g.Mul(o, tanh_slope(g, squashed)), f, g.Concat(*slopes, axis=2), *filter(None, [p.d_cell])]
    dh, dc, d_gates = _scan(g, step, [g.filled(g.Shape(p.first_cell))] * 2, series, True)
    return [d_gates, _outer(g, d_gates, p.before), g.total(d_gates, [0, 1], keep=False), dh, dc]


def _gru(g: Backward, node: ir.Node, p: Pass) -> list[Any]:
    """The reset gate scales the hidden state's product, as in PyTorch, or else the state before that product."""
    resets_product = attribute(node, "linear_before_reset")
    (xz, xr, xn), (rz, rr, rn), (bz, br, bn) = (
        g.Split(value, axis=axis, num_outputs=3, outputs=3)
        for value, axis in ((_dense(g, p.inputs, p.weight, p.input_bias), 2), (p.recurrent, 0), (p.recurrent_bias, 0))
    )
    z, r = g.Sigmoid(g.Add(xz, _dense(g, p.before, rz, bz))), g.Sigmoid(g.Add(xr, _dense(g, p.before, rr, br)))
    read = p.before if resets_product else g.Mul(r, p.before)
    product = _dense(g, read, rn, bn)
    new = g.Tanh(g.Add(xn, g.Mul(r, product) if resets_product else product))
    to_new, to_update = g.Mul(g.Sub(1.0, z), tanh_slope(g, new)), g.Mul(g.Sub(p.before, new), sigmoid_slope(g, z))
    to_reset = g.Mul(product if resets_product else p.before, sigmoid_slope(g, r))

    def step(
        dh: Value, outer: Value, z: Value, r: Value, to_new: Value, to_update: Value, to_reset: Value
    ) -> list[Value]:
        dh = g.Add(dh, outer)
        dn, dz = g.Mul(dh, to_new), g.Mul(dh, to_update)
        d_product = g.Mul(dn, r) if resets_product else dn
        d_read = g.MatMul(d_product, rn)
        dr = g.Mul(dn if resets_product else d_read, to_reset)
        earlier = g.Sum(
            g.Mul(dh, z), g.MatMul(dz, rz), g.MatMul(dr, rr), d_read if resets_product else g.Mul(d_read, r)
        )
        return [earlier, g.Concat(dz, dr, axis=1), dn, d_product]

    series = [p.d_hidden, z, r, to_new, to_update, to_reset]
    dh, d_gates, dn, d_product = _scan(g, step, [g.filled(g.Shape(p.first_cell))], series, True)
    d_recurrent = g.join(_outer(g, d_gates, p.before), _outer(g, d_product, read))
    d_bias = g.total(g.Concat(d_gates, d_product, axis=2), [0, 1], keep=False)
    return [g.Concat(d_gates, dn, axis=2), d_recurrent, d_bias, dh, None]


def _recurrence(g: Backward, node: ir.Node, *d_outputs: Value | None) -> list[Any]:
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        attribute(node, "direction", "forward")
    ]
    usual = _DEFAULTS[node.op_type] * len(directions)
    unusual = any(attribute(node, name) for name in ("clip", "input_forget", "layout")) or operand(node, 7)
    if unusual or attribute(node, "activations", usual) != usual:
        raise NoGradient("it has peepholes, clipping, coupled gates, other activations or the batch first")
    passes = [_one_direction(g, node, [*d_outputs, None, None], index, back) for index, back in enumerate(directions)]
    dx, *others = zip(*passes, strict=True)
    return [g.Sum(*dx), *(parts[0] and g.join(*(g.Unsqueeze(part, [0]) for part in parts)) for parts in others)]


def _one_direction(g: Backward, node: ir.Node, d_outputs: Sequence[Any], index: int, is_reversed: bool) -> list[Any]:
    x, w, r, b, lengths, first_hidden, first_cell = (operand(node, position) for position in range(7))
    lengths = g.Cast(lengths, to=ir.DataType.INT64) if lengths else g.Expand(g.size(x, 0), g.size(x, 1))
    times, last = g.Reshape(g.Range(1, g.Squeeze(g.Add(g.size(x, 0), 1)), 1), [-1, 1, 1]), g.Unsqueeze(lengths, [1])
    zeros = g.filled(g.join(g.size(x, 1), g.size(r, 2)))

    def ordered(series: Any) -> Value:
        return g.ReverseSequence(series, lengths, batch_axis=1, time_axis=0) if is_reversed else series

    def own(value: Any, axis: int = 0) -> Value:
        return zeros if value is None else g.Gather(value, index, axis=axis)

    d_hidden, d_cell = (g.Mul(g.real(g.Equal(times, last)), own(final)) for final in d_outputs[1:3])
    if d_outputs[0] is not None:
        every = ordered(own(d_outputs[0], 1))
        every = g.Mul(g.real(g.LessOrEqual(times, last)), every) if operand(node, 4) else every
        d_hidden = g.Add(d_hidden, every) if d_outputs[1] else every
    x, w, r = ordered(x), own(w), own(r)
    input_bias, recurrent_bias = g.Split(own(b), num_outputs=2, outputs=2) if b else [g.filled(g.size(r, 0))] * 2
    before = _shifted(g, own(first_hidden), ordered(own(g.extra_output(node, 0), 1)))
    one = Pass(x, w, input_bias, r, recurrent_bias, before, d_hidden, own(first_cell), d_outputs[2] and d_cell)
    d_gates, d_recurrent, d_bias, dh, dc = (_lstm if node.op_type == "LSTM" else _gru)(g, node, one)
    d_biases = g.join(g.total(d_gates, [0, 1], keep=False), d_bias)
    return [ordered(g.MatMul(d_gates, w)), _outer(g, d_gates, x), d_recurrent, d_biases, None, dh, dc]


RULES: dict[str, Rule] = dict.fromkeys(_DEFAULTS, _recurrence)
