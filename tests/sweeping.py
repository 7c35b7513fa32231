"""Moving every control of a widget."""

import xml.etree.ElementTree as ElementTree

HOSTILE = '<s> <script>alert(1)</script> <|endoftext|> $x^$ \\n \x00 \x1b & "quoted"'


def settings_of(control):
    if hasattr(control, "options"):
        return [option[1] if isinstance(option, tuple) else option for option in control.options]
    if hasattr(control, "min"):
        return [control.min, control.max]
    return [False, True] if isinstance(control.value, bool) else [HOSTILE]


def drawn_text(picture):
    """Of the drawing, or else of the table."""
    return " ".join(ElementTree.fromstring(picture.svg or f"<div>{picture.html}</div>").itertext())


def sweep(explorer):
    """Each control changes the pane, and every drawing is well-formed."""
    for name, control in explorer.controls.items():
        start, panes = control.value, {explorer.pane.value}
        for value in settings_of(control):
            control.value = value
            assert drawn_text(explorer.picture), (name, value, explorer.picture)
            assert 'role="alert"' not in explorer.pane.value, (name, value, explorer.picture)
            assert "<script" not in explorer.pane.value
            panes.add(explorer.pane.value)
        assert len(panes) > 1, f"{name} changes nothing"
        control.value = start
