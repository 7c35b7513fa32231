"""Pictures and widgets. Each `explore_*` gives an ipywidgets box, and each `draw_*` a Picture."""

from importlib import import_module
from typing import Any

from workbench.runtime import INSTALL_LAB

_MODULES = {
    **dict.fromkeys(("explore_pooling", "explore_search", "draw_similarity", "draw_padding"), "embeddings"),
    **dict.fromkeys(("explore_beams", "draw_tree"), "beams"),
    **dict.fromkeys(("explore_rewrites", "draw_diff", "draw_graph"), "graphs"),
    **dict.fromkeys(("explore_nce", "draw_word_map"), "nce"),
    **dict.fromkeys(("explore_training", "draw_history", "LiveCurve"), "training"),
    **dict.fromkeys(("draw_images", "draw_lines", "draw_bars"), "charts"),
    **dict.fromkeys(("Picture", "show_table"), "picture"),
}
_FROM_THE_LAB_EXTRA = ("cycler", "ipywidgets", "matplotlib", "pygraphviz")
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'workbench.views' has no attribute {name!r}")
    try:
        return getattr(import_module(f"workbench.views.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _FROM_THE_LAB_EXTRA:
            raise
        raise ModuleNotFoundError(
            f"{name} needs {error.name}, from the lab extra. {INSTALL_LAB}",
            name=error.name,
        ) from None


def __dir__() -> list[str]:
    return sorted(_MODULES)
