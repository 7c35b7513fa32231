"""Reading the inputs of a user's text model: which is which, and what values each can take."""

import re
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.models.onnx_writer import to_proto
from workbench.runtime.checks import listing

ROLES = {
    "input_ids": ("input_ids", "ids", "input_word_ids", "token_ids", "tokens"),
    "attention_mask": ("attention_mask", "input_mask", "mask"),
    "token_type_ids": ("token_type_ids", "segment_ids", "input_type_ids", "type_ids"),
    "position_ids": ("position_ids", "positions"),
}
_PASS_THROUGH = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")


def made_editable(model: ir.Model) -> ir.Model:
    """With no weight that a feed could override, in an opset that has the operators which get added here."""
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)
    if model.opset_imports.setdefault("", 13) >= 11:
        return model
    try:
        newer = ir.from_proto(onnx.version_converter.convert_version(to_proto(model), 13))
    except (RuntimeError, onnx.version_converter.ConvertError):
        raise ValueError(
            f"The model's opset, {model.opset_imports['']}, is too old. Export it with 11 or later."
        ) from None
    newer.meta.update(model.meta)
    return newer


def input_roles(graph: ir.Graph, label: str) -> dict[str, ir.Value]:
    roles, unknown = {}, []
    for value in graph.inputs:
        name = re.sub(r"[:.]\d+$", "", str(value.name).lower())
        role = next((role for role, names in ROLES.items() if name in names and role not in roles), None)
        if role:
            roles[role] = value
        else:
            unknown.append(value)
    if "input_ids" not in roles and len(unknown) == 1 and unknown[0].dtype and unknown[0].dtype.is_integer():
        roles["input_ids"] = unknown.pop()
    if unknown or "input_ids" not in roles:
        raise ValueError(
            f"{label} takes {listing(value.name for value in graph.inputs) or 'no input'}, but an encoder's inputs are "
            "input_ids and any of attention_mask, token_type_ids and position_ids."
        )
    return roles


def fixed_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None and len(value.shape) > axis else None
    return size if isinstance(size, int) and size > 0 else None


def describe(value: ir.Value) -> list[str]:
    return [str(value.name), np.dtype((value.dtype or ir.DataType.INT64).numpy()).name]


def table_sizes(graph: ir.Graph, roles: dict[str, ir.Value]) -> dict[str, int]:
    """The rows of the embedding table that each input indexes. Positions may be worked out inside the graph."""
    role_of = {value: role for role, value in roles.items()}
    tables: dict[str, Any] = {}
    others = []
    for node in graph:
        data = node.inputs[0] if node.op_type == "Gather" and not node.attributes.get_int("axis") else None
        table: Any = data and (data.const_value or (data.is_graph_input() and data))  # an input, in training
        if not table or table.shape is None or len(table.shape) != 2 or not table.shape.is_static():
            continue
        index: Any = node.inputs[1]
        while (producer := index.producer()) and producer.op_type in _PASS_THROUGH:
            index = producer.inputs[0]
        if index in role_of:
            tables.setdefault(role_of[index], table.shape.numpy())
        elif index.const_value is None:
            others.append((table.shape.numpy(), index))
    sizes = {role: shape[0] for role, shape in tables.items()}
    width = tables.get("input_ids", (0, None))[1]
    for (rows, columns), index in others:
        sources = _operators_behind(index)
        if columns == width and rows > 2 and sources & {"Range", "Slice", "CumSum"} and "input_ids" in sizes:
            sizes.setdefault("position_ids", rows - 2 if "CumSum" in sources else rows)  # RoBERTa skips two
    return sizes


def _operators_behind(value: ir.Value) -> set[str]:
    seen: set[ir.Node] = set()
    pending = [value.producer()]
    while pending:
        if (node := pending.pop()) and node not in seen and node.op_type != "Shape":
            seen.add(node)
            pending += node.predecessors()
    return {node.op_type for node in seen}
