"""Chains of nodes that only move elements about."""

from typing import Any

import onnx_ir as ir

from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.nodes import attribute, constant
from workbench.optimizer.sizes import Shape

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def permutation(node: ir.Node, edit: Editor) -> list[int] | None:
    rank = edit.rank(node.inputs[0])
    return attribute(node, "perm", None if rank is None else list(range(rank))[::-1])


@rule("noops", "Transpose")
def transposes(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Two in a row are one, and one that swaps nothing is none."""
    outer = permutation(node, edit)
    if outer is None:
        return None
    if outer == sorted(outer):
        return node.inputs[0]
    first = edit.producer(node.inputs[0], "Transpose")
    inner = first and permutation(first, edit)
    if not inner:
        return None
    order = [inner[axis] for axis in outer]
    if order == sorted(order):
        return first.inputs[0]
    return edit.Transpose(first.inputs[0], perm=order) if edit.has_one_reader(node.inputs[0]) else None


def _reshaped(edit: Editor, value: ir.Value, wanted: Shape | None, may_infer: bool) -> ir.Value | None:
    """One node with constant settings that gives `value` the shape `wanted`, if there is one.

    A target with both 0 (copy) and -1 (infer) fails on an empty batch, so it needs the original's `may_infer`.
    """
    shape = edit.shape(value)
    if wanted is None or 0 in wanted or edit.opset < 7:
        return None
    if shape == wanted:
        return value
    copied = [shape is not None and axis < len(shape) and size == shape[axis] for axis, size in enumerate(wanted)]
    target = [size if isinstance(size, int) else 0 if same else -1 for size, same in zip(wanted, copied, strict=True)]
    if -1 not in target or (target.count(-1) == 1 and (may_infer or 0 not in target)):
        return edit.Reshape(value, target)
    if shape is not None and (axes := _inserted_axes(shape, wanted)):
        return edit.with_axes("Unsqueeze", value, axes)
    return None


def _inserted_axes(shape: Shape, wanted: Shape) -> list[int] | None:
    rest, axes = list(shape), []
    for axis, size in enumerate(wanted):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def _infers_a_size(node: ir.Node, edit: Editor) -> bool:
    content = edit.facts[node.inputs[1]].content if node.op_type == "Reshape" and len(node.inputs) > 1 else None
    return content is not None and -1 in content.tolist()


@rule("constants", "Reshape")
def constant_target(node: ir.Node, edit: Editor) -> ir.Value | None:
    """A computed target becomes a constant one, with 0 for "as in the input" and -1 for "the rest"."""
    data: Any = node.inputs[0]
    if len(node.inputs) < 2 or constant(node.inputs[1]) is not None or edit.facts[node.inputs[1]].content is None:
        return None
    return _reshaped(edit, data, edit.shape(node.outputs[0]), _infers_a_size(node, edit))


@rule("noops", *RESHAPES)
def reshapes(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Two in a row are one."""
    first = edit.producer(node.inputs[0], *RESHAPES)
    if first is None:
        return None
    data, wanted = first.inputs[0], edit.shape(node.outputs[0])
    if wanted is not None and wanted == edit.shape(data):
        return data
    if not edit.has_one_reader(node.inputs[0]):
        return None
    target = constant(node.inputs[1]) if node.op_type == "Reshape" and len(node.inputs) > 1 else None
    if target is not None and (target.all() or attribute(node, "allowzero")):
        return edit.repeat(node, data, node.inputs[1])
    return _reshaped(edit, data, wanted, _infers_a_size(node, edit))


@rule("noops", "Reshape")
def batched_transpose(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Merging the leading axes, swapping the last two and splitting the leading ones again is one Transpose."""
    swap = edit.sole_producer(node.inputs[0], "Transpose")
    merge = swap and edit.sole_producer(swap.inputs[0], "Reshape")
    if not merge or permutation(swap, edit) != [0, 2, 1]:
        return None
    before, merged = edit.shape(merge.inputs[0]), edit.shape(merge.outputs[0])
    if not before or not merged or len(before) < 3 or before[-2:] != merged[-2:]:
        return None
    if edit.shape(node.outputs[0]) != (*before[:-2], before[-1], before[-2]):
        return None
    rank = len(before)
    return edit.Transpose(merge.inputs[0], perm=[*range(rank - 2), rank - 1, rank - 2])


@rule("noops", "Gemm")
def transposed_operand(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Gemm transposes its own operands."""
    for index, flag in enumerate(("transA", "transB")):
        swap = edit.sole_producer(node.inputs[index], "Transpose")
        if swap and permutation(swap, edit) == [1, 0]:
            inputs = [swap.inputs[0] if position == index else value for position, value in enumerate(node.inputs)]
            return edit.repeat(node, *inputs, **{flag: int(not attribute(node, flag))})
    return None
