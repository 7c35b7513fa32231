"""Nodes and weights that no output needs."""

import onnx_ir as ir

from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.records import NodeLabel


@rule("unused")
def unused_node(node: ir.Node, edit: Editor) -> list[ir.Value] | None:
    """The chain that only this node reads goes with it."""
    return None if any(map(edit.is_read, node.outputs)) else []


@rule("unused", whole_graph=True)
def unused_weights(graph: ir.Graph, edit: Editor) -> None:
    names = [name for name, value in graph.initializers.items() if not (edit.is_read(value) or value.is_graph_input())]
    for name in names:
        del graph.initializers[name]
    if names:
        edit.record(unused_weights, tuple(NodeLabel(name, "weight") for name in names), ())
