"""Driving a model that is a function from tokens and a state to log-probabilities and the next state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.beam.search import Path

Step = Callable[[np.ndarray, Any], tuple[Any, Any]]


class StepDecoder:
    """For one prompt. `first()` gives the first log-probabilities and state, each with one row."""

    def __init__(self, step: Step, first: Callable[[], tuple[Any, Any]]) -> None:
        self._step, self._first = step, first
        self._width: int | None = None

    def start(self) -> list[np.ndarray]:
        return self._accept(self._first(), 1)

    def advance(self, paths: Sequence[Sequence[Path]]) -> list[np.ndarray]:
        state = rows_of(self._state, np.array([path.row for path in paths[0]]), self._paths)
        return self._accept(self._step(np.array([path.ids[-1] for path in paths[0]]), state), len(paths[0]))

    def _accept(self, answer: Any, paths: int) -> list[np.ndarray]:
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError("step must return a pair: (log_probs, state). The state may be None.")
        log_probs, self._state, self._paths = np.asarray(answer[0]), answer[1], paths
        if (
            log_probs.ndim != 2
            or len(log_probs) != paths
            or self._width not in (None, log_probs.shape[1])
            or not log_probs.size
        ):
            raise ValueError(
                f"step must give log_probs of shape [{paths}, {self._width or 'vocabulary'}], a row for each of the "
                f"tokens that it got, but gave {list(log_probs.shape)}."
            )
        self._width = log_probs.shape[1]
        return [log_probs.astype(np.result_type(log_probs, np.float32))]  # a copy, since the search writes to it


def rows_of(state: Any, rows: np.ndarray, paths: int) -> Any:
    """Each path's own copy of its parent's state."""
    if state is None:
        return None
    if isinstance(state, dict):
        return {name: rows_of(part, rows, paths) for name, part in state.items()}
    if isinstance(state, tuple | list):
        parts = [rows_of(part, rows, paths) for part in state]
        return state._make(parts) if hasattr(state, "_make") else type(state)(parts)
    if not getattr(state, "shape", ()) or state.shape[0] != paths:
        raise ValueError(
            f"Each array of the state needs a row for each live path, here {paths}, but one has the shape "
            f"{list(np.shape(state))}. A search starts with one path."
        )
    return state[rows]
