"""Nodes and weights that repeat an earlier one."""

from typing import Any

import onnx_ir as ir

from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.nodes import RANDOM, constant_tensor, settings_key, subgraphs, tensor_key
from workbench.optimizer.records import NodeLabel

_GLANCE_BYTES = 64  # weights that differ nearly always do so at once


@rule("constants")
def duplicate_node(node: ir.Node, edit: Editor) -> Any:
    """An operator from another domain may be random or keep state, so it is never merged."""
    if node.domain or node.op_type in RANDOM or node.op_type in ("Constant", "Identity") or subgraphs(node):
        return None
    dtype, shape, content = edit.facts[node.outputs[0]]
    if content is not None:  # the same sizes, however they were worked out
        key: Any = (node.graph, dtype, shape, *content.flat)
    else:
        inputs = frozenset(node.inputs) if node.op_type in ("Add", "Mul") else tuple(node.inputs)
        key = (node.graph, node.op_type, inputs, settings_key(node), *(not value.name for value in node.outputs))
    earlier = edit.seen.get(key)
    if earlier is None or earlier.graph is None or earlier is node:
        edit.seen[key] = node
        return None
    return list(earlier.outputs)


@rule("constants", whole_graph=True)
def duplicate_weights(graph: ir.Graph, edit: Editor) -> None:
    alike: dict[Any, list[ir.Value]] = {}
    glances = edit.memory.setdefault(duplicate_weights, {})
    for value in graph.initializers.values():
        if (tensor := constant_tensor(value)) is not None and not edit.is_visible(value):
            if value not in glances:
                glances[value] = tensor_key(tensor, _GLANCE_BYTES)
            alike.setdefault(glances[value], []).append(value)
    merged = []
    for values in alike.values():
        first: dict[Any, ir.Value] = {}
        for value in values if len(values) > 1 else ():
            original = first.setdefault(tensor_key(value.const_value), value)
            if original is not value:
                value.replace_all_uses_with(original)
                del graph.initializers[str(value.name)]
                merged.append(NodeLabel(str(value.name), "weight"))
    if merged:
        edit.record(duplicate_weights, tuple(merged), ())
