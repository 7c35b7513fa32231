"""The frame of every widget: controls above a pane that redraws when one of them changes."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.views.picture import RED, Picture, escaped

_ROW = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "2px 18px"}
LABELLED: dict[str, Any] = {"style": {"description_width": "initial"}}  # a description is never cut off


class Explorer(widgets.VBox):
    """Calls `draw` with each control's value by name. A mistake in the input shows in the pane."""

    def __init__(self, draw: Callable[..., Picture], **controls: Any) -> None:
        self.controls, self._draw = controls, draw
        self.pane, self._status = widgets.HTML(), widgets.HTML(layout={"width": "6em"})
        self._drawing = False
        super().__init__([widgets.HBox([*controls.values(), self._status], layout=_ROW), self.pane])
        self.picture = self._drawn()
        self.pane.value = self.picture._repr_html_()
        for control in controls.values():
            control.observe(self._redraw, "value")

    def _drawn(self) -> Picture:
        self._drawing = True  # `draw` may move a control, such as a slider whose range depends on the result
        try:
            return self._draw(**{name: control.value for name, control in self.controls.items()})
        finally:
            self._drawing = False

    def _redraw(self, change: Any) -> None:
        if self._drawing:
            return
        self._status.value = "<i>working…</i>"
        try:
            self.picture = self._drawn()
        except (ValueError, TypeError, KeyError, FloatingPointError) as error:
            note = f'<div role="alert" style="border-left:4px solid {RED};padding:6px 10px">{escaped(error)}</div>'
            self.picture = Picture(f"Error: {error}", html=note)
        finally:
            self._status.value = ""
        self.pane.value = self.picture._repr_html_()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        still = {"text/plain": self.picture.text, "text/html": self.picture._repr_html_()}  # for readers with no kernel
        return super()._repr_mimebundle_(**options) | still


def slider(description: str, value: int, least: int, most: int) -> Any:
    return widgets.IntSlider(value, least, most, description=description, continuous_update=False, **LABELLED)


def scale(description: str, options: Any, value: Any) -> Any:
    return widgets.SelectionSlider(
        options=options, value=value, description=description, continuous_update=False, **LABELLED
    )


def text_box(description: str, value: str) -> Any:
    """Answers on Enter."""
    return widgets.Text(value, description=description, continuous_update=False, layout={"width": "96%"}, **LABELLED)


def buttons(description: str, options: Any, value: Any) -> Any:
    style = {"description_width": "initial", "button_width": "auto"}
    return widgets.ToggleButtons(
        options=options,
        value=value,
        description=description,
        style=style,
        layout={"display": "flex", "flex_flow": "row", "align_items": "center", "grid_gap": "6px"},
    )
