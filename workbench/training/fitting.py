"""The loop of `fit`, and the record that it gives."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.runtime import checks
from workbench.runtime.progress import Progress
from workbench.training.feeds import arranged
from workbench.training.losses import IGNORED_LABEL
from workbench.training.state import State

if TYPE_CHECKING:
    from workbench.training.session import TrainingSession


@dataclass
class History:
    """`loss` and `learning_rate` have an entry for each step. The others have one for each epoch."""

    loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)

    def to_frame(self) -> Any:
        import pandas as pd

        steps = pd.RangeIndex(1, len(self.loss) + 1, name="step")
        frame = pd.DataFrame(
            {
                "epoch": np.searchsorted(self.epoch_ends, steps) + 1,
                "loss": self.loss,
                "learning_rate": self.learning_rate,
            },
            steps,
        )
        if self.validation_loss:
            frame["validation_loss"] = pd.Series(self.validation_loss, self.epoch_ends[: len(self.validation_loss)])
        return frame

    def __repr__(self) -> str:
        return f"History(epochs: {len(self.epoch_ends):,}, steps: {len(self.loss):,})"

    def _repr_html_(self) -> str:
        from workbench import views

        return views.draw_history(self)._repr_html_()


class Batches:
    """A tuple or dict of columns, which is cut into batches, or any other iterable, which gives batches itself."""

    def __init__(self, argument: str, data: Any, names: list[str], size: int) -> None:
        self._argument, self._data, self._names, self._size = argument, data, names, size
        self._columns: dict[str, Any] | None = None
        if isinstance(data, tuple | Mapping):
            given = arranged(names, (data,) if isinstance(data, Mapping) else data, {})
            self._columns = {name: _column(name, column) for name, column in given.items()}
            if len({len(column) for column in self._columns.values()}) > 1:
                lengths = ", ".join(f"{name} has {len(column):,}" for name, column in self._columns.items())
                raise ValueError(f"The arrays of {argument} differ in their number of rows: {lengths}.")
        elif not isinstance(data, Iterable) or isinstance(data, np.ndarray | str):
            raise TypeError(
                f"{argument} must be a tuple or dict of arrays for {checks.listing(names)}, or an iterable of batches."
            )
        self.count = math.ceil(self._rows / size) if self._columns else len(data) if hasattr(data, "__len__") else None

    @property
    def _rows(self) -> int:
        return len(next(iter((self._columns or {}).values())))

    def epoch(self, random: np.random.Generator | None) -> Iterator[dict[str, Any]]:
        batch = None
        if self._columns is None:
            for batch in self._data:
                if not isinstance(batch, tuple | list | Mapping) and len(self._names) > 1:
                    raise TypeError(
                        f"Each batch of {self._argument} must be a tuple or dict. For whole arrays, pass a tuple."
                    )
                yield arranged(self._names, batch if isinstance(batch, tuple | list) else (batch,), {})
        else:
            order = np.arange(self._rows) if random is None else random.permutation(self._rows)
            for start in range(0, len(order), self._size):
                batch = {name: column[order[start : start + self._size]] for name, column in self._columns.items()}
                yield batch
        if batch is None:
            raise ValueError(f"{self._argument} is empty.")


def _column(name: str, given: Any) -> np.ndarray:
    """Strings stay objects: a NumPy string array would make each as long as the longest."""
    is_text = isinstance(given, list | tuple) and any(isinstance(item, str) for item in given[:8])
    column = np.asarray(given, object if is_text else None)
    if column.ndim == 0:
        raise ValueError(f"{name} must have one row for each example.")
    return column


def fit(session: "TrainingSession", state: State, data: Any, epochs: int, batch_size: int, validation: Any) -> History:
    epochs, batch_size = checks.whole_number("epochs", epochs), checks.whole_number("batch_size", batch_size)
    if epochs > 1 and any(isinstance(each, Iterator) for each in (data, validation)):
        raise ValueError("A generator gives its batches only once. For more than one epoch, pass a list.")
    batches = Batches("data", data, session.input_names(), batch_size)
    held_out = None if validation is None else Batches("validation", validation, session.input_names(False), batch_size)
    history, curve = History(), _live_curve()
    try:
        with Progress("steps", batches.count and batches.count * epochs) as progress:
            for _ in range(epochs):
                for batch in batches.epoch(state.random):
                    session.lazy_reset_grad()
                    loss = _first(session.train_step(batch))
                    session.optimizer_step()
                    history.loss.append(loss)
                    history.learning_rate.append(state.learning_rate)
                    if state.schedule is not None:
                        session.scheduler_step()
                    progress.advance(loss=f"{loss:.4g}")
                    if curve is not None:
                        curve.update(history)
                history.epoch_ends.append(len(history.loss))
                if held_out is not None:
                    scored = [(_first(session.eval_step(batch)), _weight(batch)) for batch in held_out.epoch(None)]
                    history.validation_loss.append(
                        sum(loss * n for loss, n in scored) / max(1, sum(n for _, n in scored))
                    )
    finally:
        session.lazy_reset_grad()
        if curve is not None:
            curve.close()
    return history


def _first(results: Any) -> float:
    return float(results[0] if isinstance(results, tuple) else results)


def _weight(batch: dict[str, Any]) -> int:
    """What a batch's mean loss is a mean of."""
    labels = np.asarray(batch.get("labels", ()))
    return int((labels != IGNORED_LABEL).sum()) if labels.dtype.kind in "iu" else len(next(iter(batch.values())))


def _live_curve() -> Any:
    """In a notebook that has the lab extra."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return None
    from workbench import views

    try:
        return views.LiveCurve()
    except ModuleNotFoundError:
        return None
