"""NCE's loss curves, and maps of word vectors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.course.nce_toy import SAMPLERS, Toy
from workbench.nce.loss import OBJECTIVES
from workbench.views.canvas import Canvas, text_width
from workbench.views.charts import chart, label_axes
from workbench.views.explorer import Explorer, buttons, scale
from workbench.views.picture import BLUE, FAINT, INK, ORANGE, PALETTE, Picture, shade, visible


def explore_nce(toy: Toy | None = None) -> Explorer:
    """Trains on a known distribution, so the true loss has a known floor. Each curve is drawn over the last one."""
    toy = toy or Toy()
    train = functools.lru_cache(64)(toy.train)
    earlier: list[tuple[str, list[float]]] = []

    def draw(k: int, sampler: str, objective: str) -> Picture:
        run = train(k, sampler, objective)
        with chart(2, width=8.4, height=3.1) as drawing:
            own, true = drawing.panels
            own.plot(run.steps, run.sampled_loss, color=BLUE)
            label_axes(own, "The loss that training sees", "step", "sampled loss")
            for name, curve in earlier[-1:]:
                true.plot(run.steps, curve, color="#BBBBBB", label=f"before: {name}")
            true.plot(run.steps, run.softmax_loss, color=ORANGE, label="now")
            true.axhline(toy.entropy, color=INK, linestyle=":", label="the optimum")
            label_axes(
                true,
                f"The true loss: {run.softmax_loss[-1] - toy.entropy:.2f} above its optimum",
                "step",
                "softmax loss",
            )
            true.legend(fontsize=8)
            earlier[:] = [(f"k={k}, {sampler}, {objective}", run.softmax_loss)]
            return drawing.picture(f"{objective} with k = {k} and {sampler} noise")

    return Explorer(
        draw,
        k=scale("negatives k", [1, 2, 5, 10, 25, 50], 1),
        sampler=buttons("sampler", SAMPLERS, "uniform"),
        objective=buttons("objective", OBJECTIVES, "nce"),
    )


def _free_place(x: float, y: float, width: float, taken: np.ndarray) -> tuple[float, float]:
    """The left end of a label, as near its point as it can be. Rows of `taken` are (left, right, middle height)."""
    for shift in sorted(range(-130, 131, 2), key=abs):
        for left in (x + 7, x - 7 - width):
            overlaps = (taken[:, 0] < left + width) & (left < taken[:, 1]) & (abs(taken[:, 2] - y - shift) < 12)
            if not overlaps.any() and 38 < left < 750 - width and 38 < y + shift < 398:
                return left, y + shift
    return x + 7, y


def draw_word_map(vectors: Any, words: Sequence[str], neighbours: int = 5) -> Picture:
    """Each word with its neighbours, on the two axes along which they vary most."""
    group = {word: index for index, word in enumerate(words)}
    for index, word in enumerate(words):
        for other, _ in vectors.most_similar(word, neighbours):
            group.setdefault(other, index)
    rows = np.array([vectors[word] for word in group])
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    directions, strengths, _ = np.linalg.svd(np.pad(rows - rows.mean(axis=0), (0, 1)), full_matrices=False)
    flat = directions[: len(rows), :2] * strengths[:2]
    places = (flat - flat.min(axis=0)) / np.maximum(np.ptp(flat, axis=0), 1e-9) * (560, 300) + (110, 65)
    canvas, taken = Canvas(), places[:, [0, 0, 1]] + (-4, 4, 0)  # labels keep off the points too
    canvas.label(32, 16, "Words and their nearest neighbours", font_size=13)
    canvas.box(32, 30, 720, 376, "none", stroke=FAINT)
    for (word, index), (x, y) in zip(group.items(), places.tolist(), strict=True):
        name, colour = visible(word, 18), PALETTE[index % len(PALETTE)]
        width = text_width(name, 13 if word in words else 11.5)
        left, level = _free_place(x, y, width, taken)
        taken = np.vstack([taken, (left - 2, left + width + 2, level)])
        near, anchor = (left, "start") if left > x else (left + width, "end")
        canvas.add("line", x1=x, y1=y, x2=near, y2=level, stroke=colour, stroke_width=0.5)
        canvas.add("circle", cx=x, cy=y, r=3, fill=colour)
        weight = "bold" if word in words else "normal"
        canvas.label(near, level, name, anchor, shade(colour), font_size=11.5, font_weight=weight)
    canvas.label(392, 420, "direction of the most spread", "middle")
    canvas.label(0, 0, "direction of the second most", "middle", transform="translate(16 218) rotate(-90)")
    return Picture(f"Map of {', '.join(words)} and their neighbours", canvas.svg(760, 434))
