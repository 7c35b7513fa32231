"""Drawing boxes, lines and labels straight to SVG, which is quick enough for a widget with thousands of them."""

import unicodedata
from typing import Any

from workbench.views.picture import INK, escaped


def text_width(text: str, size: float) -> float:
    """An estimate, since the reader's browser picks the font."""

    def share(character: str) -> float:
        if character in "mwMW@%…" or unicodedata.east_asian_width(character) in "WF":
            return 1.0
        return 0.4 if character in "fijlrtI .,:;'!|" else 0.64 if character.islower() or character.isdigit() else 0.76

    return size * sum(map(share, text))


class Canvas:
    def __init__(self) -> None:
        self._parts: list[str] = []

    def add(self, tag: str, content: str = "", **attributes: Any) -> None:
        listed = " ".join(
            f'{name.replace("_", "-")}="{format(value, ".5g") if isinstance(value, float) else value}"'
            for name, value in attributes.items()
        )
        self._parts.append(f"<{tag} {listed}>{content}</{tag}>" if content else f"<{tag} {listed}/>")

    def box(self, x: float, y: float, width: float, height: float, fill: str, **style: Any) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, fill=fill, **style)

    def label(self, x: float, y: float, text: object, anchor: str = "start", fill: str = INK, **style: Any) -> None:
        """Centred on `y`."""
        self.add("text", escaped(text), x=x, y=y, dy="0.35em", text_anchor=anchor, fill=fill, **style)

    def svg(self, width: float, height: float) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="DejaVu Sans, Verdana, sans-serif" font-size="12">'
            f'<rect width="100%" height="100%" fill="white"/>{"".join(self._parts)}</svg>'
        )
