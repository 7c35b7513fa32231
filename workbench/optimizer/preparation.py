"""Bringing a model into the form that rules expect, and tidying it afterwards."""

import functools

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench.optimizer.editor import Settings
from workbench.optimizer.nodes import FUNCTIONS, constant_node_tensor, with_nested
from workbench.runtime.checks import near_matches

MAX_INLINED_NODES = 1_000_000


def prepare(model: ir.Model, settings: Settings) -> tuple[set[ir.Value], set[ir.Node]]:
    """Inline local functions and turn Constant nodes into weights. Returns the values and nodes that must stay."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if model.ir_version < 4:
        _upgrade_ir_version(model)
    if model.functions:
        _inline_functions(model, set(settings.keep))
    kept, pinned = _find_kept(model, settings.keep)
    for graph in list(model.graphs()):
        for node in list(graph):
            if node.op_type == "Constant" and not node.domain and node not in pinned:
                _lift_constant(node, graph, kept)
    return kept, pinned


def finish(model: ir.Model) -> None:
    """Drop stored shapes, which may be stale, and the functions and domains that nothing uses any more."""
    called: set[ir.OperatorIdentifier] = set()
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        for value in () if node.domain else node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    for node in nodes:  # grows as calls are found
        if node.op_identifier() in model.functions and node.op_identifier() not in called:
            called.add(node.op_identifier())
            nodes += model.functions[node.op_identifier()].all_nodes()
    for identifier in model.functions.keys() - called:
        del model.functions[identifier]
    for domain in model.opset_imports.keys() - {node.domain for node in nodes} - {""}:
        if "" in model.opset_imports:
            del model.opset_imports[domain]
    for graph in model.graphs():
        for value in graph.initializers.values():
            if not (value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None


def _upgrade_ir_version(model: ir.Model) -> None:
    """Before IR version 4 every weight had to be listed as an input, though it could not be fed."""
    for graph in model.graphs():
        for value in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(value)
    if not model.opset_imports:
        model.opset_imports[""] = 1
    model.ir_version = 4


def _inline_functions(model: ir.Model, keep: set[str]) -> None:
    @functools.cache
    def size(identifier: ir.OperatorIdentifier) -> int:
        function = model.functions.get(identifier)
        return 1 if function is None else sum(size(node.op_identifier()) for node in function.all_nodes())

    try:
        total = sum(size(node.op_identifier()) for node in model.graph.all_nodes())
    except RecursionError:
        raise ValueError("The model is not valid: its local functions call each other without end.") from None
    if total > MAX_INLINED_NODES:
        raise ValueError(f"The model's local functions expand to {total:,} nodes. The limit is {MAX_INLINED_NODES:,}.")
    kept_calls = {node.op_identifier() for node in model.graph.all_nodes() if node.name in keep}

    def is_inlined(function: ir.Function) -> bool:
        versions = function.opset_imports.items()
        same_opsets = all(model.opset_imports.get(domain, version) == version for domain, version in versions)
        return same_opsets and function.domain != FUNCTIONS and function.identifier() not in kept_calls

    try:
        InlinePass(is_inlined)(model)
    except (ValueError, LookupError, AssertionError, RuntimeError) as error:
        raise ValueError(f"The model is not valid: a local function does not fit its call ({error}).") from None


def _find_kept(model: ir.Model, names: tuple[str, ...]) -> tuple[set[ir.Value], set[ir.Node]]:
    if not names:
        return set(), set()
    nodes, wanted = list(model.graph.all_nodes()), set(names)
    values = [value for node in nodes for value in node.outputs]
    values += [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    known = {str(node.name) for node in nodes} | {str(value.name) for value in values}
    for name in names:
        if name not in known:
            raise ValueError(f"keep names {name!r}, which is no node or value of the model.{near_matches(name, known)}")
    pinned = {node for node in nodes if node.name in wanted}
    kept = {value for value in values if value.name in wanted or value.producer() in pinned}
    for node in nodes:  # an If or Loop stays for the sake of what is kept inside it
        if any(inner is not node and kept.intersection(inner.outputs) for inner in with_nested(node)):
            pinned.add(node)
    return kept, pinned


def _lift_constant(node: ir.Node, graph: ir.Graph, kept: set[ir.Value]) -> None:
    old, tensor = node.outputs[0], constant_node_tensor(node)
    if tensor is None or old.is_graph_output() or old in kept:
        return
    new = ir.Value(name=old.name, const_value=tensor)
    old.replace_all_uses_with(new)
    graph.remove(node)
    graph.register_initializer(new)
