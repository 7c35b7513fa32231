"""Loss curves and decision boundaries."""

import time
from typing import Any

import numpy as np

from workbench.training.fitting import History
from workbench.views.charts import chart, label_axes
from workbench.views.explorer import Explorer, buttons, scale, slider
from workbench.views.picture import BLUE, ORANGE, PALETTE, Picture, channels, tint

_MOST_POINTS = 400


def _plot_loss(panel: Any, history: History) -> None:
    groups = np.array_split(np.arange(len(history.loss)), max(1, min(len(history.loss), _MOST_POINTS)))
    losses = np.array(history.loss)
    panel.plot(
        [g.mean() + 1 for g in groups if len(g)],
        [losses[g].mean() for g in groups if len(g)],
        color=BLUE,
        linewidth=1,
        label="training",
    )
    if history.validation_loss:
        ends = history.epoch_ends[: len(history.validation_loss)]
        panel.plot(ends, history.validation_loss, "o-", color=ORANGE, markersize=3, label="validation")
        panel.legend()
    label_axes(panel, "Loss", "step", "loss")
    panel.locator_params(axis="x", integer=True)


def draw_history(history: History) -> Picture:
    with chart() as drawing:
        _plot_loss(drawing.panels[0], history)
        return drawing.picture(repr(history))


class LiveCurve:
    """Shows `fit`'s loss from its first second on, and goes when it ends."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1
        self._handle: Any = None

    def update(self, history: History) -> None:
        if time.monotonic() > self._due:
            self._show(draw_history(history)._repr_html_())
            self._due = time.monotonic() + 1

    def close(self) -> None:
        if self._handle is not None:
            self._show("")

    def _show(self, html: str) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display({"text/html": html}, raw=True, display_id=True)
        else:
            self._handle.update({"text/html": html}, raw=True)


def explore_training(source: Any = None, data: Any = None, steps: int = 300) -> Explorer:
    """A classifier of points in the plane; by default a small one, on three spirals. `data` is (points, labels)."""
    from workbench.course import datasets, networks
    from workbench.models.onnx_reader import OnnxFile
    from workbench.training.optimizers import SGD, AdamW
    from workbench.training.session import TrainingSession

    source = networks.dense_stack([2, 32, 32, 3], "Tanh") if source is None else source
    points, labels = map(np.asarray, datasets.spirals() if data is None else data)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"The points must be [n, 2] to be drawn, not {list(points.shape)}.")
    scores = [str(OnnxFile.of(source).load().graph.outputs[0].name)]
    optimizers: dict[str, Any] = {"AdamW": AdamW(), "SGD": SGD(), "SGD with momentum": SGD(momentum=0.9)}
    sessions = {
        name: TrainingSession(source, optimizer=each, outputs=scores, seed=0, threads=1, device="cpu")
        for name, each in optimizers.items()
    }
    fresh = {name: session.checkpoint.copy() for name, session in sessions.items()}
    xs, ys = np.linspace(
        points.min(0) - 0.1 * np.ptp(points, axis=0), points.max(0) + 0.1 * np.ptp(points, axis=0), 90
    ).T
    grid = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    colours = np.array([channels(tint(colour, 0.25)) for colour in PALETTE], np.uint8)

    def draw(optimizer: str, learning_rate: float, warmup: int) -> Picture:
        session = sessions[optimizer]
        session.restore(fresh[optimizer])
        session.register_linear_schedule(warmup, steps, learning_rate)
        batches = np.random.default_rng(0).integers(len(points), size=(steps, 64))
        history = session.fit([(points[rows], labels[rows]) for rows in batches])
        right = (session.eval_step(points, labels)[1].argmax(1) == labels).mean()
        regions = session.eval_step(grid, np.zeros(len(grid), int))[1].argmax(1).reshape(len(ys), len(xs))
        with chart(2, width=8.4, height=3.3) as drawing:
            curve, plane = drawing.panels
            _plot_loss(curve, history)
            extent = (xs[0], xs[-1], ys[0], ys[-1])
            plane.imshow(
                colours[regions % len(colours)], extent=extent, origin="lower", aspect="auto", interpolation="none"
            )
            for label in np.unique(labels):
                plane.plot(*points[labels == label][:300].T, ".", markersize=3, color=PALETTE[label % len(PALETTE)])
            label_axes(plane, f"Decision boundary: {right:.0%} right", "first input", "second input")
            plane.grid(False)
            return drawing.picture(f"{optimizer} for {steps} steps, peak learning rate {learning_rate:g}")

    return Explorer(
        draw,
        optimizer=buttons("optimizer", list(optimizers), "AdamW"),
        learning_rate=scale("learning rate", [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0], 0.03),
        warmup=slider("warm-up steps", 0, 0, steps // 2),
    )
