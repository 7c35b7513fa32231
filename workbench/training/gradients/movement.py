"""Operators that move, copy or drop elements."""

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer.nodes import attribute, attributes, operand, scalar, setting
from workbench.training.backward import Backward, NoGradient, Rule, Value

_INT64 = ir.DataType.INT64


def _retraced(g: Backward, node: ir.Node, dy: Value) -> Value:
    """For any way of copying: move each element's own index in the same way, and send its gradient back there."""
    x = node.inputs[0]
    if node.op_type == "Resize" and attribute(node, "mode", "nearest") != "nearest":
        raise NoGradient("it interpolates")
    exact = ir.DataType.INT32 if node.op_type == "Resize" else ir.DataType.DOUBLE  # a type that its kernel has
    indices = g.Cast(g.shaped_as(g.Range(0, g.Size(x), 1), x), to=exact)
    others = [None if (node.op_type, index) == ("Pad", 2) else value for index, value in enumerate(node.inputs)][1:]
    return g.scattered(dy, g.Cast(g.op(node.op_type, indices, *others, **attributes(node)), to=_INT64), x)


def _transpose(g: Backward, node: ir.Node, dy: Value) -> Value:
    order = attribute(node, "perm")
    return g.Transpose(dy, perm=order and np.argsort(order).tolist())


def _concat(g: Backward, node: ir.Node, dy: Value) -> Any:
    axis = attribute(node, "axis")
    return g.Split(dy, g.join(*(g.size(part, axis) for part in node.inputs)), axis=axis, outputs=len(node.inputs))


def _split(g: Backward, node: ir.Node, *dys: Value | None) -> Value:
    parts = [dy or g.filled(g.Shape(y)) for y, dy in zip(node.outputs, dys, strict=True)]
    return g.Concat(*parts, axis=attribute(node, "axis", 0))


def _put_back(g: Backward, dy: Value, x: Any, starts: Any, axes: Any) -> Value:
    """Zeros around a block that was cut out of x."""
    sizes = g.Gather(g.Shape(x), axes)
    begins = g.Min(g.Max(g.Where(g.Less(starts, 0), g.Add(starts, sizes), starts), 0), sizes)
    return g.Pad(dy, g.join(begins, g.Sub(g.Sub(sizes, begins), g.Gather(g.Shape(dy), axes))), None, axes)


def _slice(g: Backward, node: ir.Node, dy: Value) -> Value:
    steps, starts, axes = setting(node, "steps", 4, [1]), g.Cast(node.inputs[1], to=_INT64), operand(node, 3)
    if steps is None or set(steps) != {1}:
        return _retraced(g, node, dy)
    return _put_back(g, dy, node.inputs[0], starts, g.Cast(axes, to=_INT64) if axes else g.Range(0, g.Size(starts), 1))


def _pad(g: Backward, node: ir.Node, dy: Value) -> Value:
    if attribute(node, "mode", "constant") != "constant":
        return _retraced(g, node, dy)
    return g.Pad(dy, g.Neg(node.inputs[1]), None, operand(node, 3))


def _gather(g: Backward, node: ir.Node, dy: Value) -> Value:
    """ScatterND sums repeated rows wrongly on several threads, so they are summed first: sorted, in a running total."""
    (x, indices), axis = node.inputs, attribute(node, "axis", 0)
    if g.facts[indices].rank == 0 and scalar(indices) is not None:
        return _put_back(g, g.Unsqueeze(dy, [axis]), x, [scalar(indices)], [axis])
    if axis % g.rank(x):
        return _retraced(g, node, dy)
    rows = g.Mod(g.Reshape(g.Cast(indices, to=_INT64), [-1]), g.size(x, 0))
    rows, order = g.TopK(rows, g.Shape(rows), largest=0, outputs=2)
    lasts = g.Reshape(g.NonZero(g.Sub(rows, g.Slice(g.join(rows, [-1]), [1], [2**62]))), [-1])  # of each row's run
    in_order = g.Gather(g.Reshape(dy, g.join([-1], g.Shape(x, start=1))), order)
    totals = g.Gather(g.CumSum(g.Cast(in_order, to=ir.DataType.DOUBLE), 0), lasts)
    sums = g.real(g.Sub(totals, g.Slice(g.Pad(totals, [1, 0], None, [0]), [0], [-1])))
    # Each row of x then fetches its sum, or the zeros after the last: one pass over a table that may be large.
    found = g.ScatterElements(g.Expand([-1], g.size(x, 0)), g.Gather(rows, lasts), g.Range(0, g.Size(lasts), 1))
    return g.Gather(g.join(sums, g.filled(g.join([1], g.Shape(x, start=1)))), found)


def _gather_elements(g: Backward, node: ir.Node, dy: Value) -> Value:
    x, indices = node.inputs
    return g.ScatterElements(g.filled(g.Shape(x)), indices, dy, axis=attribute(node, "axis", 0), reduction="add")


def _scatter(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
    _, indices, updates = node.inputs
    reduction, axis = attribute(node, "reduction", "none"), attribute(node, "axis")
    if reduction not in ("none", "add"):
        raise NoGradient(f"it reduces with {reduction}")
    kept = dy if reduction == "add" else g.op(node.op_type, dy, indices, g.filled(g.Shape(updates)), axis=axis)
    return [kept, None, g.op(node.op_type.replace("Scatter", "Gather"), dy, indices, axis=axis)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda g, node, dy: g.shaped_as(dy, node.inputs[0])
    ),
    **dict.fromkeys(("Tile", "GatherND", "Resize", "DepthToSpace", "SpaceToDepth"), _retraced),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    "Trilu": lambda g, node, dy: g.Trilu(dy, operand(node, 1), **attributes(node)),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
}
