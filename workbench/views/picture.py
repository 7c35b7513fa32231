"""What every view gives: a drawing or table, and a text form that carries its stable facts."""

import base64
import html
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.runtime.files import PathLike, atomic_write

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, FAINT = "#222222", "#767676", "#DDDDDD"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY)
LITERAL = 'class="tex2jax_ignore mathjax_ignore"'  # or Jupyter typesets whatever lies between two $ signs


def visible(text: object, most: int | None = None) -> str:
    """`text` on one line, with control characters spelled out, cut to `most` characters."""
    raw = str(text)[: most and most + 1]
    shown = "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Cn", "Zl", "Zp") else c for c in raw)
    return shown[: most - 1] + "…" if most and len(shown) > most else shown


def escaped(text: object, most: int | None = None) -> str:
    return html.escape(visible(text, most))


def _heading(text: str) -> str:
    return f"<div {LITERAL}><b>{escaped(text)}</b></div>"


def channels(colour: str) -> list[int]:
    """Red, green and blue of "#rrggbb"."""
    return list(bytes.fromhex(colour[1:]))


def tint(colour: str, strength: float) -> str:
    """From white at 0 to the colour itself at 1."""
    share = min(1.0, max(0.0, strength))
    return "#" + "".join(f"{round(255 + (value - 255) * share):02x}" for value in channels(colour))


def shade(colour: str) -> str:
    """Dark enough for small text on white."""
    return "#" + "".join(f"{round(value * 0.68):02x}" for value in channels(colour))


@dataclass(frozen=True, repr=False)
class Picture:
    """Drawings have a white ground of their own, so they read the same in the light and the dark theme."""

    text: str
    svg: str = ""
    html: str = ""  # goes below the drawing
    title: str = ""  # goes above it
    scrolls: bool = False  # keeps its size in a narrow window

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        if not self.svg:
            return self.html
        # As an image, because JupyterLab shows no inline SVG in a notebook that has not been run yet.
        source = "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()
        style = f"max-width:{'none' if self.scrolls else '100%'};height:auto"
        image = f'<img alt="{escaped(self.text, 200)}" style="{style}" src="{source}">'
        title = _heading(self.title) if self.title else ""
        return f'{title}<div style="overflow-x:auto">{image}</div>{self.html}'

    def save(self, path: PathLike) -> None:
        """As .svg, the drawing alone, or as one .html file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".html", ".htm") or (suffix == ".svg" and not self.svg):
            raise ValueError(f"Cannot save {path}: use the ending {'.svg or ' if self.svg else ''}.html.")
        page = (
            f'<!doctype html><meta charset="utf-8"><title>{escaped(self.text, 80)}</title>'
            f'<body style="font-family:sans-serif">{self.svg}{self.html}</body>'
        )
        with atomic_write(path) as file:
            file.write((self.svg if suffix == ".svg" else page).encode())


def preformatted(text: str) -> str:
    return '<pre style="white-space:pre-wrap">' + "\n".join(map(escaped, text.split("\n"))) + "</pre>"


def html_table(header: list[str], rows: list[list[Any]]) -> str:
    """Text to the left and numbers to the right, in the theme's own colours."""

    def cell(tag: str, content: Any, column: int) -> str:
        is_number = all(isinstance(row[column], int | float) for row in rows)
        shown = (
            f"{content:z,.3f}" if isinstance(content, float) else f"{content:,}" if type(content) is int else content
        )
        style = f"padding:2px 10px;line-height:1.5;text-align:{'right' if is_number else 'left'}"
        return f'<{tag} style="{style}">{escaped(shown, 400)}</{tag}>'

    lines = [
        [cell(tag, content, i) for i, content in enumerate(row)]
        for tag, part in (("th", [header]), ("td", rows))
        for row in part
    ]
    body = "".join(f"<tr>{''.join(line)}</tr>" for line in lines)
    style = "border-collapse:collapse;margin:6px 0;font-size:13px;table-layout:auto"
    return f'<table {LITERAL} style="{style}">{body}</table>'


def show_table(frame: Any, title: str) -> Picture:
    """A table of figures that differ between machines, such as timings. Its text form is the title alone."""
    rows = [[getattr(item, "item", lambda item=item: item)() for item in row] for row in frame.itertuples(index=False)]
    return Picture(title, html=_heading(title) + html_table(list(map(str, frame.columns)), rows))
