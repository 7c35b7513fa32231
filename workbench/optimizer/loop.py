"""The rewrite loop: sweep the graph in order, stage by stage, until no rule applies.

Rules look backward, and the nodes that a rewrite makes are visited at once, so one sweep collapses a whole chain and
time grows linearly with the graph.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from workbench.optimizer.editor import Decline, Editor, Rule, Settings, labels
from workbench.optimizer.nodes import subgraphs
from workbench.optimizer.preparation import finish, prepare
from workbench.optimizer.records import Declined
from workbench.optimizer.rules import stages


class _Enough(Exception):
    """max_rewrites was reached."""


def rewrite(model: ir.Model, settings: Settings) -> Editor:
    """Optimize `model` in place. The editor that comes back holds the record."""
    edit = Editor(model, settings, *prepare(model, settings))
    active: list[Rule] = []
    try:
        for stage in stages(settings):
            active += stage
            while _sweep(edit, active) and any(rule.family != "unused" for rule in active):
                pass
    except _Enough:
        edit.discard()
    edit.graph = model.graph
    finish(model)
    return edit


def _sweep(edit: Editor, rules: Sequence[Rule]) -> bool:
    on_nodes = [rule for rule in rules if not rule.whole_graph]
    on_any = [rule for rule in on_nodes if not rule.operators]
    by_operator: dict[str, list[Rule]] = defaultdict(lambda: on_any)
    for op in {op for rule in on_nodes for op in rule.operators}:
        by_operator[op] = [rule for rule in on_nodes if op in rule.operators or not rule.operators]
    done = len(edit.rewrites)
    edit.seen.clear()
    edit.declined.clear()

    graphs: list[ir.Graph] = []

    def visit(graph: ir.Graph) -> None:
        graphs.append(graph)
        worklist = list(reversed(graph))
        while worklist:
            node = worklist.pop()
            if node.graph is None:
                continue
            for inner in subgraphs(node):
                visit(inner)
            edit.facts.infer(node)
            if node not in edit.pinned:
                worklist += reversed(_apply_first(edit, node, on_any if node.domain else by_operator[node.op_type]))

    visit(edit.model.graph)
    for graph in graphs:
        for rule in rules:
            if rule.whole_graph:
                _check_budget(edit)
                rule.apply(graph, edit)
    return len(edit.rewrites) > done


def _apply_first(edit: Editor, node: ir.Node, rules: Sequence[Rule]) -> list[ir.Node]:
    _check_budget(edit)
    assert node.graph is not None
    edit.graph, edit.prefix = node.graph, f"{(node.name or '').partition('>')[0]}>"
    for rule in rules:
        try:
            results = rule.apply(node, edit)
        except Decline as decline:
            edit.declined[decline.nodes] = Declined(rule.name, labels(decline.nodes), decline.reason)
            edit.discard()
            continue
        if results is not None:
            added = edit.commit(rule, node, [results] if isinstance(results, ir.Value) else results)
            if added is not None:
                return added
        edit.discard()
    return []


def _check_budget(edit: Editor) -> None:
    if len(edit.rewrites) == edit.settings.max_rewrites:
        raise _Enough
