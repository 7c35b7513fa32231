"""Drawing graphs, their differences, and an optimizer's steps."""

import functools
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import onnx_ir as ir

from workbench.models.onnx_reader import OnnxFile
from workbench.optimizer.api import TARGETS
from workbench.optimizer.difference import Diff, as_graph
from workbench.optimizer.editor import Settings
from workbench.optimizer.matching import Change
from workbench.optimizer.nodes import constant_tensor, counted_nodes, operands
from workbench.optimizer.result import OptimizationResult
from workbench.optimizer.rules import FAMILIES
from workbench.views.canvas import Canvas
from workbench.views.explorer import Explorer, buttons, slider
from workbench.views.node_layout import STYLES, Layout, lay_out
from workbench.views.picture import FAINT, GREY, LITERAL, Picture, escaped, html_table

MAX_BOXES = 40  # on one side of a whole graph; with more changed nodes, each kind of change is drawn once
MAX_KINDS, MAX_BOXES_IN_A_KIND = 14, 18
_MARGIN, _GAP = 14, 60


def _ends(nodes: list[ir.Node], most: int) -> set[ir.Node]:
    return set(nodes if len(nodes) <= most else nodes[: most // 2] + nodes[-most // 2 :])


def draw_graph(*sources: Any, titles: tuple[str, ...] = ()) -> Picture:
    """One or more models side by side, with constants hidden and the middle of a large one folded."""
    graphs = [counted_nodes(as_graph(source)) for source in sources]
    canvas, layouts = Canvas(), [lay_out(nodes, {}, _ends(nodes, MAX_BOXES), ports=True) for nodes in graphs]
    width, height = _columns(canvas, layouts, titles or ("",) * len(graphs), 0)
    return Picture("Nodes drawn: " + " and ".join(f"{len(nodes):,}" for nodes in graphs), canvas.svg(width, height))


def _columns(canvas: Canvas, layouts: list[Layout], titles: tuple[str, ...], top: float) -> tuple[float, float]:
    left = float(_MARGIN)
    for layout, title in zip(layouts, titles, strict=True):
        width = max(layout.width, 150)
        canvas.label(left + width / 2, top + 14, title, "middle", font_weight="bold")
        layout.draw(canvas, left + (width - layout.width) / 2, top + 30)
        left += width + _GAP
    return left - _GAP + _MARGIN, top + 30 + max(layout.height for layout in layouts) + _MARGIN


def draw_diff(diff: Diff) -> Picture:
    canvas = Canvas()
    kinds = {node: change.kind for change in diff.changes for node in change.before + change.after}
    sides = counted_nodes(diff.before), counted_nodes(diff.after)
    top = _summary(canvas, diff)
    changed = [[node for node in nodes if node in kinds] for nodes in sides]
    if max(map(len, sides)) <= MAX_BOXES or max(map(len, changed)) <= MAX_BOXES // 2:
        layouts = [lay_out(nodes, kinds, _worth_showing(nodes, kinds), ports=True) for nodes in sides]
        width, height = _columns(canvas, layouts, ("before", "after"), top)
        rest = ""
    else:
        width, height, rest = _catalogue(canvas, diff, kinds, top)
    return Picture(repr(diff), canvas.svg(max(width, 520), height), rest)


def _worth_showing(nodes: list[ir.Node], kinds: dict[ir.Node, str]) -> set[ir.Node]:
    """All of a small graph. Otherwise what changed, with the nodes next to it in the graph's order."""
    if len(nodes) <= MAX_BOXES // 2 + 4:
        return set(nodes)
    near = {node for index, each in enumerate(nodes) if each in kinds for node in nodes[max(index - 1, 0) : index + 2]}
    return near | {nodes[0], nodes[-1]}


def _summary(canvas: Canvas, diff: Diff) -> float:
    """The table of totals, and the key to the colours."""
    for row, cells in enumerate([["", "before", "after"], *(row[:3] for row in diff.rows())]):
        canvas.label(_MARGIN, 18 + 18 * row, cells[0], fill=GREY)
        for right, cell in zip((235, 355), cells[1:], strict=True):
            canvas.label(right, 18 + 18 * row, f"{cell:,}" if row else cell, "end", **({} if row else {"fill": GREY}))
    for row, kind in enumerate(("removed", "fused", "added", "same")):
        canvas.box(400, 12 + 18 * row, 22, 12, **STYLES[kind])
        canvas.label(430, 18 + 18 * row, kind.replace("same", "unchanged"), fill=GREY)
    canvas.add("line", x1=_MARGIN, x2="98%", y1=88, y2=88, stroke=FAINT)
    return 92


def _main_nodes(nodes: list[ir.Node]) -> list[ir.Node]:
    """In a large change, those that handle the data and not only its shape."""
    shapes: set[ir.Node | None] = set()
    for node in nodes:
        computed = [value.producer() for value in operands(node) if constant_tensor(value) is None]
        if node.op_type == "Shape" or shapes.issuperset(computed):
            shapes.add(node)
    return nodes if len(nodes) <= 8 else [node for node in nodes if node not in shapes] or nodes


def _catalogue(canvas: Canvas, diff: Diff, kinds: dict[ir.Node, str], top: float) -> tuple[float, float, str]:
    """Each kind of change once, with its count. Those that touch the most nodes come first."""
    alike: dict[Any, list[Change]] = {}
    for change in diff.changes:
        alike.setdefault(
            tuple(tuple(sorted(n.op_type for n in side)) for side in (change.before, change.after)), []
        ).append(change)
    groups = sorted(alike.values(), key=lambda group: -len(group) * len(group[0].before + group[0].after))
    rows = [
        [
            lay_out(side, kinds, _ends(side, MAX_BOXES_IN_A_KIND), ports=False, across=True)
            for side in map(_main_nodes, (first.before, first.after))
        ]
        for first, *_ in groups[:MAX_KINDS]
    ]
    left_width, right_width = (max(80, *(row[side].width for row in rows)) for side in (0, 1))
    middle = _MARGIN + left_width + 40
    canvas.label(middle - 40, top + 12, "before", "end", font_weight="bold")
    canvas.label(middle + 40, top + 12, "after", font_weight="bold")
    top += 28
    for (before, after), group in zip(rows, groups, strict=False):
        height = max(before.height, after.height, 22)
        before.draw(canvas, middle - 40 - before.width, top + (height - before.height) / 2)
        after.draw(canvas, middle + 40, top + (height - after.height) / 2)
        canvas.label(middle, top + height / 2, f"× {len(group):,}", "middle", font_weight="bold")
        hidden = len(group[0].before) - len(_main_nodes(group[0].before))
        same_operators = [node.op_type for node in group[0].before] == [node.op_type for node in group[0].after]
        if hidden or same_operators:
            note = f"and {hidden} nodes that work out shapes" if hidden else "with new constants"
            left = middle - 40 if hidden else middle + 40
            canvas.label(left, top + height + 9, note, "end" if hidden else "start", GREY, font_size=10)
            top += 14
        top += height + 16
        canvas.add("line", x1=_MARGIN, x2="98%", y1=top - 8, y2=top - 8, stroke=FAINT)
    rest = groups[MAX_KINDS:]
    also = f", and {sum(map(len, rest)):,} smaller changes" if rest else ""
    canvas.label(_MARGIN, top + 6, f"Not drawn: {diff.unchanged:,} unchanged nodes{also}", fill=GREY)
    listed = [[len(g), *(" ".join(n.op_type for n in side) for side in (g[0].before, g[0].after))] for g in rest[:200]]
    table = f"<details><summary>Smaller changes</summary>{html_table(['count', 'before', 'after'], listed)}</details>"
    return middle + 40 + right_width + _MARGIN, top + 22, table if rest else ""


def explore_rewrites(source: Any, target: str = "onnxruntime") -> Explorer:
    """Switch families of rules on and off, and step through the rewrites. Step 0 shows them all at once."""
    original = OnnxFile.of(source)

    @functools.lru_cache(8)
    def run(settings: Settings) -> OptimizationResult:
        return OptimizationResult(original, settings)

    def draw(step: int, target: str, **switches: bool) -> Picture:
        settings = Settings(frozenset(family for family, on in switches.items() if on), target)
        result = run(settings)
        stepper.max = len(result.rewrites)
        step = min(step, stepper.max)
        before = run(replace(settings, max_rewrites=max(step - 1, 0)))
        after = run(replace(settings, max_rewrites=step)) if step else result
        picture = draw_diff(Diff(before.ir_model, after.ir_model))
        overview = f"All {stepper.max} steps" if stepper.max > 1 else "One step" if stepper.max else "No rule applies"
        caption = f"Step {step} of {stepper.max}, {result.rewrites[step - 1]!r}" if step else overview
        left = "".join(f"<br>{escaped(entry)}" for entry in dict.fromkeys(map(repr, result.declined)) if not step)
        note = f'<div {LITERAL} style="line-height:1.5"><b>Declined</b>{left}</div>' if left else ""
        return replace(picture, text=f"{caption}. {picture.text}", html=picture.html + note, title=caption)

    stepper = slider("step", 0, 0, 1)
    switches = {
        family: widgets.Checkbox(True, description=family, indent=False, layout={"width": "auto"})
        for family in FAMILIES
    }
    return Explorer(draw, **switches, target=buttons("target", TARGETS, target), step=stepper)
