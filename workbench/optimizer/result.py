"""An optimized model, with the record of how it came about."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from workbench.models.onnx_reader import OnnxFile
from workbench.models.onnx_writer import to_proto, write_onnx
from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.optimizer.nodes import FUNCTIONS, counted_nodes
from workbench.optimizer.records import operators
from workbench.runtime.files import PathLike

if TYPE_CHECKING:
    from workbench.optimizer.verification import Verification


class OptimizationResult:
    """`rewrites` lists each step in order, and `declined` each fusion that was found and left."""

    def __init__(self, original: OnnxFile, settings: Settings) -> None:
        self.original, self.settings = original, settings
        self.ir_model: ir.Model = original.load()
        self.nodes_before = len(counted_nodes(self.ir_model))
        defaults = sum(value.is_initializer() for value in self.ir_model.graph.inputs) * (self.ir_model.ir_version > 3)
        with original.blamed_if_invalid():
            edit = rewrite(self.ir_model, settings)
        self.rewrites, self.declined = edit.rewrites, list(edit.declined.values())
        nodes = counted_nodes(self.ir_model)
        self.nodes_after = len(nodes)
        self.notes: list[str] = []
        if calls := sum(node.domain == FUNCTIONS for node in nodes):
            self.notes.append(f"Local functions ({calls:,}) have no kernel of their own: a runtime runs their parts.")
        if defaults:
            self.notes.append(
                f"Weights that are also inputs ({defaults:,}) can be overridden, so they were not folded."
            )

    @cached_property
    def model(self) -> onnx.ModelProto:
        """A copy: changing it does not change what `save` writes."""
        return to_proto(self.ir_model)

    def save(self, path: PathLike) -> None:
        """One file, or over 2 GB a second one named `<path>.data`."""
        write_onnx(self.ir_model, path)

    def after(self, rewrites: int) -> "OptimizationResult":
        """The same run, stopped after this many steps."""
        return OptimizationResult(self.original, replace(self.settings, max_rewrites=rewrites))

    def verify(self, inputs: Any = None, rtol: float | None = None, atol: float | None = None) -> "Verification":
        """Run both models on `inputs`, a feed or a list of feeds, or on generated ones."""
        from workbench.optimizer.verification import verify

        return verify(self, inputs, rtol, atol)

    def to_frame(self) -> Any:
        import pandas as pd

        rows = [
            (step.rule, step.family, operators(step.before), operators(step.after), step.multiply_adds_saved)
            for step in self.rewrites
        ]
        columns = ["rule", "family", "before", "after", "multiply_adds_saved"]
        return pd.DataFrame(rows, columns=columns, index=pd.RangeIndex(1, len(rows) + 1, name="step"))

    def report(self) -> str:
        """Each kind of step and of declined fusion once, with its count."""
        lines = [repr(self)]
        for title, entries in (("Rewrites", self.rewrites), ("Declined", self.declined)):
            counts = Counter(map(repr, entries)).most_common()
            lines += [f"{title}:"] * bool(counts) + [f"{count:6,} × {entry}" for entry, count in counts]
        return "\n".join(lines + self.notes)

    def __repr__(self) -> str:
        saved = sum(step.multiply_adds_saved for step in self.rewrites)
        return (
            f"{self.nodes_before:,} → {self.nodes_after:,} nodes; rewrites: {len(self.rewrites):,}, "
            f"declined: {len(self.declined):,}, multiply-adds saved: {saved:,}"
        )

    def _repr_html_(self) -> str:
        from workbench.views.picture import preformatted

        return preformatted(self.report())
