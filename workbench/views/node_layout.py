"""Laying out part of a graph. Graphviz only places the boxes: no user's text goes through it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import pygraphviz

from workbench.optimizer.nodes import constant_tensor, operands
from workbench.views.canvas import Canvas, text_width
from workbench.views.picture import BLUE, GREEN, GREY, INK, RED, tint, visible

# Each kind differs in outline as well as in colour.
STYLES: dict[str, dict[str, Any]] = {
    "same": {"fill": "#F4F4F4", "stroke": "#AAAAAA", "rx": 4},
    "removed": {"fill": tint(RED, 0.22), "stroke": RED, "stroke_dasharray": "5 3", "stroke_width": 1.6, "rx": 4},
    "fused": {"fill": tint(BLUE, 0.22), "stroke": BLUE, "stroke_width": 1.8, "rx": 4},
    "added": {"fill": tint(GREEN, 0.25), "stroke": GREEN, "stroke_width": 2.6, "rx": 0},
    "folded": {"fill": "white", "stroke": "#AAAAAA", "stroke_dasharray": "2 3", "rx": 4},
    "port": {"fill": "white", "stroke": GREY, "rx": 11},
}


class Box(NamedTuple):
    key: Any
    kind: str
    title: str
    detail: str = ""

    @property
    def size(self) -> tuple[float, float]:
        width = max(text_width(self.title, 12), text_width(self.detail, 9.5)) + 14
        return max(width, 34), 32 if self.detail else 22


@dataclass
class Layout:
    boxes: list[tuple[Box, float, float]]
    curves: list[list[complex]]
    width: float
    height: float

    def draw(self, canvas: Canvas, left: float, top: float) -> None:
        for curve in self.curves:
            tip, *points = (point + complex(left, top) for point in curve)
            path = [f"{point.real:.1f},{point.imag:.1f}" for point in points]
            canvas.add("path", d=f"M{path[0]} C{' '.join(path[1:])}", fill="none", stroke=GREY)
            side = (tip - points[-1]) * 0.45j
            corners = " ".join(f"{p.real:.1f},{p.imag:.1f}" for p in (tip, points[-1] + side, points[-1] - side))
            canvas.add("polygon", points=corners, fill=GREY)
        for box, x, y in self.boxes:
            (width, height), x, y = box.size, x + left, y + top
            canvas.box(x - width / 2, y - height / 2, width, height, **STYLES[box.kind])
            canvas.label(x, y - 6 * bool(box.detail), box.title, "middle", GREY if box.kind == "folded" else INK)
            if box.detail:
                canvas.label(x, y + 8, box.detail, "middle", "#555555", font_size=9.5)


def _node_box(node: ir.Node, kind: str) -> Box:
    """Constants are hidden. The largest weight's shape is the one trace of them."""
    weights = [tensor for tensor in map(constant_tensor, node.inputs) if tensor is not None and len(tensor.shape) > 1]
    largest = max(weights, key=lambda tensor: tensor.size, default=None)
    title = " + ".join(filter(None, (node.op_type, node.attributes.get_string("activation"))))
    return Box(node, kind, visible(title, 32), "×".join(map(str, largest.shape)) if largest else "")


def _folded_box(nodes: Sequence[ir.Node], kinds: Mapping[ir.Node, str]) -> Box:
    common = [visible(op, 14) for op, _ in Counter(node.op_type for node in nodes).most_common(4)]
    adjective = "unchanged" if kinds and not any(node in kinds for node in nodes) else "more"
    return Box(
        nodes[0], "folded", f"{len(nodes):,} {adjective} nodes", ", ".join(common[:3]) + ", …" * (len(common) > 3)
    )


def lay_out(
    nodes: Sequence[ir.Node],
    kinds: Mapping[ir.Node, str],
    shown: Collection[ir.Node],
    ports: bool,
    across: bool = False,
) -> Layout:
    """Each stretch of three or more nodes that are not in `shown` folds into one box."""
    box_of: dict[ir.Node, Box] = {}
    stretch: list[ir.Node] = []
    for node in [*nodes, None]:
        if node is not None and node not in shown:
            stretch.append(node)
            continue
        if len(stretch) >= 3:
            box_of |= dict.fromkeys(stretch, _folded_box(stretch, kinds))
            stretch = []
        box_of |= {each: _node_box(each, kinds.get(each, "same")) for each in [*stretch, node] if each is not None}
        stretch = []
    edges: dict[tuple[Box, Box], None] = {}
    for node, box in box_of.items():
        for value in operands(node):
            if (producer := value.producer()) in box_of and box_of[producer] != box:
                edges[box_of[producer], box] = None
            elif ports and value.is_graph_input() and not value.is_initializer():
                edges[Box(value, "port", visible(value.name, 24)), box] = None
        for value in node.outputs if ports else ():
            if value.is_graph_output():
                edges[box, Box(value, "port", visible(value.name, 24))] = None
    return _placed(list(dict.fromkeys([*box_of.values(), *(box for edge in edges for box in edge)])), edges, across)


def _placed(boxes: list[Box], edges: Collection[tuple[Box, Box]], across: bool) -> Layout:
    if not boxes:
        return Layout([], [], 0, 0)
    graph = pygraphviz.AGraph(directed=True, rankdir="LR" if across else "TB", ranksep=0.19, nodesep=0.12)
    graph.node_attr.update(label="", shape="box", fixedsize=True)  # with no text, no fonts are loaded
    number = {box: index for index, box in enumerate(boxes)}
    for box, index in number.items():
        graph.add_node(index, width=box.size[0] / 72, height=box.size[1] / 72)
    graph.add_edges_from([(number[start], number[end]) for start, end in edges], arrowsize=0.55)
    graph.layout(prog="dot")
    width, height = map(float, graph.graph_attr["bb"].split(",")[2:])

    def point(text: str) -> complex:
        x, y = map(float, text.removeprefix("e,").split(","))
        return complex(x, height - y)

    centres = [point(graph.get_node(index).attr["pos"]) for index in number.values()]
    curves = [list(map(point, edge.attr["pos"].replace("\\\n", "").split())) for edge in graph.edges()]
    return Layout(
        [(box, centre.real, centre.imag) for box, centre in zip(boxes, centres, strict=True)], curves, width, height
    )
