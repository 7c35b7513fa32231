"""NCE's loss curves, and maps of word vectors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.course.nce_toy import SAMPLERS, Toy
from workbench.nce.loss import OBJECTIVES
from workbench.views.canvas import CHARACTER, Canvas
from workbench.views.charts import chart, label_axes
from workbench.views.explorer import Explorer, buttons, scale
from workbench.views.picture import BLUE, FAINT, GREY, INK, ORANGE, PALETTE, Picture, visible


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
            return drawing.picture(f"{objective} with {k} negatives from {sampler} noise")

    return Explorer(
        draw,
        k=scale("negatives k", [1, 2, 5, 10, 25, 50], 5),
        sampler=buttons("sampler", SAMPLERS, "uniform"),
        objective=buttons("objective", OBJECTIVES, "nce"),
    )


def draw_word_map(vectors: Any, words: Sequence[str], neighbours: int = 5) -> Picture:
    """Each word with its neighbours, on the two axes along which they vary most."""
    group = {word: index for index, word in enumerate(words)}
    for index, word in enumerate(words):
        for other, _ in vectors.most_similar(word, neighbours):
            group.setdefault(other, index)
    rows = np.array([vectors[word] for word in group])
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    left, strengths, _ = np.linalg.svd(np.pad(rows - rows.mean(axis=0), (0, 1)), full_matrices=False)
    flat = left[: len(rows), :2] * strengths[:2]
    places = (flat - flat.min(axis=0)) / np.maximum(np.ptp(flat, axis=0), 1e-9) * (560, 290) + (60, 50)
    canvas, taken = Canvas(), np.zeros((0, 3))
    for (word, index), (x, y) in zip(group.items(), places.tolist(), strict=True):
        name, colour = visible(word, 18), PALETTE[index % len(PALETTE)]
        width = len(name) * 11 * CHARACTER + 10
        beside = taken[(taken[:, 0] < x + width) & (x < taken[:, 1]), 2]
        free = next(
            (
                y + shift
                for shift in sorted(range(-130, 131, 2), key=abs)
                if (abs(beside - y - shift) >= 12).all() and 10 < y + shift < 385
            ),
            y,
        )
        taken = np.vstack([taken, (x, x + width, free)])
        canvas.add("line", x1=x, y1=y, x2=x + 6, y2=free, stroke=FAINT)
        canvas.add("circle", cx=x, cy=y, r=3, fill=colour)
        canvas.label(x + 7, free, name, fill=colour, font_size=11, font_weight="bold" if word in words else "normal")
    canvas.label(370, 402, "first principal direction", "middle", GREY, font_size=11)
    canvas.label(
        0, 0, "second principal direction", "middle", GREY, font_size=11, transform="translate(16 200) rotate(-90)"
    )
    return Picture(f"Map of {', '.join(words)} and their neighbours", canvas.svg(760, 416))
