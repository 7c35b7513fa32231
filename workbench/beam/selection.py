"""Array work on a step's scores."""

import numpy as np


def best_in_rows(values: np.ndarray, count: int, offsets: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of the largest entries above −inf, in no order. Of equal ones the earlier is taken.

    `count` of them in every row, or with `offsets`, which are added to the rows, `count` of them in all.
    """
    rows, width = values.shape
    columns = max(256, 4 * count)
    # The count-th largest maximum of some parts is a floor for the count-th largest entry, and few entries pass it.
    maxima = (
        values[:, : width - width % columns].reshape(rows, -1, columns).max(axis=1) if width > 4 * columns else values
    )
    if offsets is None:
        floors = np.partition(maxima, -count)[:, -count] if maxima.shape[1] > count else np.full(rows, -np.inf)
    else:
        totals = (maxima + offsets[:, None]).ravel()
        floor = np.partition(totals, -count)[-count] if totals.size > count else -np.inf
        floors = floor - offsets - 1e-6 * (1 + abs(floor) + np.abs(offsets))  # slack for rounding
    floors = np.maximum(floors, np.finfo(values.dtype).min).astype(values.dtype)
    row, column = np.divmod(np.flatnonzero(values >= floors[:, None]), width)
    if offsets is not None:
        order = np.argsort(-(values[row, column] + offsets[row]), kind="stable")[:count]
    else:
        order = np.lexsort((-values[row, column], row))
        order = order[np.arange(len(order)) - np.searchsorted(row, row) < count]
    return row[order], column[order]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """A row in which every token is impossible stays so."""
    logits = logits.astype(np.result_type(logits, np.float32), copy=False)
    with np.errstate(invalid="ignore"):  # NaN and +inf are the search's to report
        shifted = logits - np.maximum(logits.max(axis=1, keepdims=True), np.finfo(logits.dtype).min)
        shifted -= np.log(np.maximum(np.exp(shifted).sum(axis=1, keepdims=True), 1))
    return shifted
