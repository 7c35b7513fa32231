"""The search tree."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.beam.results import COLUMNS, Beams, Trace
from workbench.views.canvas import Canvas, text_width
from workbench.views.explorer import Explorer, scale, slider, text_box
from workbench.views.picture import BLUE, GREEN, GREY, INK, ORANGE, Picture, html_table, tint, visible

WIDTH = 940  # a longer search continues in another band below
MAX_ROWS, MAX_STEPS, MAX_PRUNED = 24, 128, 2
_ROW, _GAP, _FONT = 19, 22, 10.5
_STYLES: dict[str, dict[str, Any]] = {
    "best path": {"fill": tint(ORANGE, 0.45), "stroke": ORANGE, "rx": 3},
    "kept": {"fill": tint(BLUE, 0.15), "stroke": tint(BLUE, 0.6), "rx": 3},
    "died out": {"fill": "#F4F4F4", "stroke": "#C4C4C4", "rx": 3},
    "pruned": {"fill": "white", "stroke": "#BBBBBB", "stroke_dasharray": "2 2", "rx": 3},
    "finished": {"fill": tint(GREEN, 0.25), "stroke": GREEN, "stroke_width": 1.8, "rx": 8},
}
# Byte-level tokenizers, such as GPT-2's, write each unprintable byte as a letter from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def _spelled(tokens: dict[int, str]) -> dict[int, str]:
    """As a reader would write them. A token that is only part of a character shows its bytes."""
    letters = set("".join(tokens.values()))
    if letters & set("ĠĊ") and letters <= _BYTES.keys():
        tokens = {
            key: bytes(map(_BYTES.__getitem__, token)).decode(errors="backslashreplace").replace(" ", "␣")
            for key, token in tokens.items()
        }
        return {key: visible(token.replace("\n", "↵"), 13) for key, token in tokens.items()}
    return {key: visible(token.replace("▁", "␣"), 13) for key, token in tokens.items()}


def _columns(trace: Trace, last: int) -> list[list[int]]:
    """Each step's nodes, less all but the nearest misses, with children in the order of their parents."""
    by_step: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(trace.nodes):
        by_step[node.step].append(index)
    columns, row_of = [], {-1: 0}
    for step in range(1, last + 1):
        drawable = [index for index in by_step[step] if trace.nodes[index].parent in row_of]
        pruned = [index for index in drawable if trace.nodes[index].status == "pruned"]
        chosen = [index for index in drawable if index not in pruned[MAX_PRUNED:]][:MAX_ROWS]
        columns.append(sorted(chosen, key=lambda index: row_of[trace.nodes[index].parent]))
        row_of |= {index: row for row, index in enumerate(columns[-1])}
    return columns


def draw_tree(search: Beams | Trace, step: int | None = None) -> Picture:
    """The candidates up to `step`. Small searches also show each path's probability."""
    trace = search.trace if isinstance(search, Beams) else search
    nodes, last = trace.nodes, min(trace.steps, MAX_STEPS, trace.steps if step is None else step)
    columns = _columns(trace, last)
    leader = max(columns[-1], key=lambda index: nodes[index].total, default=-1) if columns else -1
    leader = trace.results[0] if last == trace.steps and trace.results else leader
    best = set(trace.lineage(leader))
    survivors = [index for index, node in enumerate(nodes) if node.status != "pruned" and node.step == last]
    lasting = {ancestor for index in survivors + trace.results for ancestor in trace.lineage(index)}

    names = _spelled(trace.tokens)

    def chance(index: int) -> str:
        return f"{math.exp(min(nodes[index].total, 99)):.2g}" if trace.steps <= 6 else ""

    def kind_of(index: int) -> str:
        if nodes[index].status in ("pruned", "finished"):
            return nodes[index].status
        return "best path" if index in best else "kept" if index in lasting else "died out"

    canvas, height = Canvas(), _ROW * max(map(len, columns), default=1) + 30
    x, top, right = 30.0, 34.0, 0.0
    places = {-1: (14.0, top + 16 + _ROW / 2)}
    canvas.add("circle", cx=12, cy=places[-1][1], r=4, fill=INK)
    canvas.label(4, top + 6, "step", fill=GREY, font_size=10)
    for number, column in enumerate(columns, 1):
        labels = (f"{names[nodes[index].token]}   {chance(index)}".rstrip() for index in column)
        width = max((text_width(label, _FONT) for label in labels), default=0) + 10
        if x + width > WIDTH:
            x, top = 30.0, top + height
            places = {index: (8.0, y + height) for index, (_, y) in places.items()}
        canvas.label(x + width / 2, top + 6, number, "middle", GREY, font_size=10)
        # The lines that matter most are drawn last, on top.
        for row, index in sorted(enumerate(column), key=lambda entry: (entry[1] in best, entry[1] in lasting)):
            node, y = nodes[index], top + 16 + (row + 0.5) * _ROW
            start, start_y = places[node.parent]
            colour, weight = (ORANGE, 2.4) if index in best else (BLUE, 1.2) if index in lasting else ("#C4C4C4", 0.9)
            curve = f"M{start:.0f},{start_y:.0f} C{x - 8:.0f},{start_y:.0f} {start + 8:.0f},{y:.0f} {x:.0f},{y:.0f}"
            canvas.add("path", d=curve, fill="none", stroke=colour, stroke_width=weight)
            kind = kind_of(index)
            canvas.box(x, y - 8, width, 16, **_STYLES[kind])
            canvas.label(x + 5, y, names[node.token], fill=GREY if kind == "pruned" else INK, font_size=_FONT)
            if chance(index):
                canvas.label(x + width - 5, y, chance(index), "end", "#555555", font_size=_FONT, font_style="italic")
            places[index] = x + width, y
        x += width + _GAP
        right = max(right, x)
    for position, (kind, style) in enumerate(_STYLES.items()):
        canvas.box(10 + 100 * position, 8, 22, 13, **style)
        canvas.label(38 + 100 * position, 15, kind, fill=GREY, font_size=11)
    return Picture(f"Search tree, to step {last} of {trace.steps}", canvas.svg(max(right, 500), top + height))


def explore_beams(
    model: Any, prompt: str = "", beam_size: int = 3, max_new_tokens: int = 10, **options: Any
) -> Explorer:
    """`model` is a SequenceGenerator, or a step function for wb.beam_search. `options` go to every search."""
    from workbench.beam.api import beam_search

    run: Callable[..., Beams] = getattr(model, "generate", None) or (lambda _, **given: beam_search(model, **given))
    penalty = options.pop("length_penalty", 1.0)

    @functools.lru_cache(32)
    def search(prompt: str, beam_size: int, length_penalty: float) -> Beams:
        return run(prompt, beam_size=beam_size, length_penalty=length_penalty, max_new_tokens=max_new_tokens, **options)

    def draw(beam_size: int, length_penalty: float, step: int, prompt: str = "") -> Picture:
        beams = search(prompt, beam_size, length_penalty)
        picture = draw_tree(beams, step)
        text = f"Beam of {beam_size}; best: {beams[0].text!r}" if beams else repr(beams)
        return replace(picture, text=text, html=html_table(COLUMNS, beams.rows()[:4]))

    return Explorer(
        draw,
        **({"prompt": text_box("prompt", prompt)} if hasattr(model, "generate") else {}),
        beam_size=slider("beam size", beam_size, 1, max(16, beam_size)),
        length_penalty=scale("length penalty", sorted({0.0, 0.5, 1.0, 1.5, 2.0, penalty}), penalty),
        step=slider("step", max_new_tokens, 1, max_new_tokens),
    )
