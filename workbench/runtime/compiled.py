"""How hot loops are compiled. They check no indices, so their callers do."""

import contextlib
from typing import Any

import numba


def compiled(function: Any) -> Any:
    """Sums may be reordered, but NaN and infinity keep their meaning."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
    with contextlib.suppress(RuntimeError):  # no folder can be written to, so each process compiles it
        dispatcher.enable_caching()
    return dispatcher


# For a helper of a hot loop. A real call would count references to its arrays, which threads then fight over.
inlined: Any = numba.njit(inline="always", error_model="numpy")
