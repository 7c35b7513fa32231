"""Line and bar charts in the course's one style."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cycler import cycler
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from workbench.views.picture import BLUE, FAINT, PALETTE, Picture, visible

_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "workbench",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "grid.color": FAINT,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.9,  # hides the grid behind its text
}


class Chart:
    """Panels side by side. Margins are fixed, since working them out would double the time to draw."""

    def __init__(self, panels: int, width: float, height: float, left: float, bottom: float) -> None:
        self.figure = Figure(figsize=(width, height))
        margins = {"left": left / width, "right": 1 - 0.2 / width, "bottom": bottom / height, "top": 1 - 0.35 / height}
        self.panels = self.figure.subplots(1, panels, squeeze=False, gridspec_kw=margins | {"wspace": 0.25})[0]

    def picture(self, text: str, html: str = "") -> Picture:
        buffer = io.StringIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return Picture(text, buffer.getvalue()[buffer.getvalue().index("<svg") :], html)


@contextmanager
def chart(
    panels: int = 1, width: float = 6.4, height: float = 3.0, left: float = 0.75, bottom: float = 0.5
) -> Iterator[Chart]:
    """Sizes are in inches. Call `picture` inside the block, where the style holds."""
    with style.context(["default", _STYLE]):
        yield Chart(panels, width, height, left, bottom)


def label_axes(panel: Any, title: str, x_label: str, y_label: str, log: str = "") -> None:
    panel.set(xlabel=visible(x_label), ylabel=visible(y_label))
    panel.set_title(visible(title), y=1.0)
    for name in log:
        panel.set(**{f"{name}scale": "log"})
        axis = getattr(panel, f"{name}axis")
        axis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:.12f}".rstrip("0"))
        )
        axis.set_minor_formatter(NullFormatter())
    panel.grid(axis="y")


def draw_lines(
    x: Sequence[float], series: Mapping[str, Sequence[float]], title: str, x_label: str, y_label: str, log: str = ""
) -> Picture:
    """One line for each entry of `series`. `log` names the logarithmic axes: "x", "y" or "xy"."""
    with chart(left=0.9 if "y" in log else 0.75) as drawing:
        panel = drawing.panels[0]
        lines = [
            panel.plot(x, values, marker="o" if len(x) <= 20 else None, markersize=4)[0] for values in series.values()
        ]
        label_axes(panel, title, x_label, y_label, log)
        if "y" not in log and all(isinstance(value, int) for values in series.values() for value in values):
            panel.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if len(x) <= 8:
            panel.set_xticks(x)
            panel.tick_params(axis="x", which="minor", length=0)
        if len(series) > 1:
            panel.legend(lines, map(visible, series))
        return drawing.picture(f"Chart: {title}")


def draw_bars(values: Mapping[str, float], title: str, unit: str) -> Picture:
    names = [visible(name, 48) for name in values]
    with chart(height=0.9 + 0.32 * len(values), width=7.2, left=0.3 + 0.075 * max(map(len, names))) as drawing:
        panel = drawing.panels[0]
        bars = panel.barh(range(len(names)), list(values.values()), 0.65, color=BLUE, tick_label=names)
        panel.bar_label(
            bars, [f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" for value in values.values()], padding=3
        )
        label_axes(panel, title, unit, "")
        panel.grid(False)
        panel.margins(x=0.12)
        panel.invert_yaxis()
        return drawing.picture(f"Chart: {title}")


def draw_images(images: Sequence[Any], captions: Sequence[str]) -> Picture:
    with chart(len(images), width=0.95 * len(images), height=1.2, left=0.2, bottom=0.1) as drawing:
        for panel, image, caption in zip(drawing.panels, images, captions, strict=True):
            panel.imshow(image, cmap="Greys", interpolation="none")
            panel.set_title(visible(caption, 12), loc="center")
            panel.set_axis_off()
        return drawing.picture(f"{len(images)} pictures")
