"""Array work on a step's scores."""

import numpy as np


class NotFinite(Exception):
    """The model's scores hold NaN or +inf."""


def check_finite(values: np.ndarray) -> None:
    if not values.max() < np.inf:
        raise NotFinite


def best_in_rows(values: np.ndarray, count: int, offsets: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of the largest entries above −inf, in no order. Of equal ones the earlier is taken.

    `count` of them in every row, or with `offsets`, which are added to the rows, `count` of them in all.
    It checks that all are finite or −inf.
    """
    # The count-th largest maximum of some parts is a floor for the count-th largest entry, and few parts reach it.
    (rows, width), maxima = values.shape, _part_maxima(values, max(256, 4 * count))
    check_finite(maxima)
    if offsets is None:
        floors = np.partition(maxima, -count)[:, -count] if maxima.shape[1] > count else np.full(rows, -np.inf)
    else:
        totals = (maxima + offsets[:, None]).ravel()
        floor = np.partition(totals, -count)[-count] if totals.size > count else -np.inf
        floors = floor - offsets - 1e-6 * (1 + abs(floor) + np.abs(offsets))  # slack for rounding
    floors = np.maximum(floors, np.finfo(values.dtype).min).astype(values.dtype)
    row, column = np.nonzero(maxima >= floors[:, None])
    if maxima is not values:
        members = column[:, None] + np.arange(0, width, maxima.shape[1])
        passed = (members < width) & (values[row[:, None], members % width] >= floors[row, None])
        row, column = np.divmod(np.sort((row[:, None] * width + members)[passed]), width)
    if offsets is not None:
        order = np.argsort(-(values[row, column] + offsets[row]), kind="stable")[:count]
    else:
        order = np.lexsort((-values[row, column], row))
        order = order[np.arange(len(order)) - np.searchsorted(row, row) < count]
    return row[order], column[order]


def _part_maxima(values: np.ndarray, parts: int) -> np.ndarray:
    """Part i of a row is every `parts`-th entry from i on. It is the one pass over all the values."""
    rows, width = values.shape
    if width <= 16 * parts:
        return values
    rest = width % parts
    maxima = values[:, : width - rest].reshape(rows, -1, parts).max(axis=1)
    np.maximum(maxima[:, :rest], values[:, width - rest :], out=maxima[:, :rest])
    return maxima


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """A row in which every token is impossible stays so."""
    logits = logits.astype(np.result_type(logits, np.float32), copy=False)
    with np.errstate(invalid="ignore"):  # NaN and +inf are the search's to report
        shifted = logits - np.maximum(logits.max(axis=1, keepdims=True), np.finfo(logits.dtype).min)
        shifted -= np.log(np.maximum(np.exp(shifted).sum(axis=1, keepdims=True), 1))
    return shifted
