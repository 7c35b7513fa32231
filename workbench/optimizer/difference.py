"""wb.diff: what changed between any two models."""

from collections import Counter
from typing import Any, NamedTuple

import onnx_ir as ir

from workbench.models.onnx_reader import OnnxFile
from workbench.optimizer.cost import multiply_adds
from workbench.optimizer.matching import Change, group_changes, match_nodes
from workbench.optimizer.nodes import constant_node_tensor, counted_nodes
from workbench.optimizer.result import OptimizationResult
from workbench.optimizer.shapes import Inference
from workbench.runtime.files import PathLike


class Totals(NamedTuple):
    nodes: int
    weights: int
    multiply_adds: int


def as_graph(source: Any) -> ir.Model:
    """Any `source`, or what wb.optimize gave."""
    if isinstance(source, OptimizationResult):
        return source.ir_model
    return source if isinstance(source, ir.Model) else OnnxFile.of(source).load()


def totals(model: ir.Model) -> Totals:
    facts, nodes = Inference(model).infer_all(), counted_nodes(model)
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [constant_node_tensor(node) for node in model.graph.all_nodes() if node.op_type == "Constant"]
    weights = sum(tensor.size for tensor in tensors if tensor is not None)
    return Totals(len(nodes), weights, sum(multiply_adds(node, facts) for node in nodes))


class Diff:
    """`changes` lists each group of nodes that was removed, added, or fused into others."""

    def __init__(self, before: ir.Model, after: ir.Model) -> None:
        self.before, self.after = before, after
        twins = match_nodes(before, after)
        self.unchanged = len(twins)
        self.changes: list[Change] = group_changes(before, after, twins)
        self.totals = totals(before), totals(after)

    def rows(self) -> list[list[Any]]:
        return [
            [name, *pair, pair[1] - pair[0]]
            for name, *pair in zip(("nodes", "weights", "multiply-adds"), *self.totals, strict=True)
        ]

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.rows(), columns=["", "before", "after", "change"]).set_index("")

    def save(self, path: PathLike) -> None:
        """The drawing, as .svg or as one .html file."""
        from workbench import views

        views.draw_diff(self).save(path)

    def __repr__(self) -> str:
        kinds = Counter(change.kind for change in self.changes)
        listed = ", ".join(f"{kinds[kind]:,} {kind}" for kind in ("removed", "fused", "added") if kinds[kind])
        return f"Diff: {self.totals[0].nodes:,} → {self.totals[1].nodes:,} nodes; changes: {listed or 'none'}"

    def _repr_html_(self) -> str:
        from workbench import views

        return views.draw_diff(self)._repr_html_()


def diff(before: Any, after: Any) -> Diff:
    """Compare two models, from this optimizer or any other. In a notebook, the result draws itself."""
    return Diff(as_graph(before), as_graph(after))
