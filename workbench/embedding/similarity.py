"""Comparing vectors, and finding the nearest among many."""

from typing import Any, NamedTuple

import numpy as np

from workbench.runtime import checks

METRICS = ("cosine", "dot")
_QUERY_BLOCK, _BLOCK_SCORES = 1024, 1 << 22  # at most 16 MB of scores at a time


class Neighbours(NamedTuple):
    scores: np.ndarray
    rows: np.ndarray


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1. A zero row stays zero."""
    return vectors / _lengths(vectors)[..., None]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """1 for a zero row. Rows whose squares leave the type's range are measured the slow way."""
    lengths = np.atleast_1d(np.sqrt(np.einsum("...i,...i->...", vectors, vectors)))
    extreme = (lengths < 1e-15) | np.isinf(lengths)
    if extreme.any():
        lengths[extreme] = np.hypot.reduce(np.atleast_2d(vectors)[extreme], axis=-1, initial=0)
        lengths[lengths == 0] = 1
    return lengths.reshape(vectors.shape[:-1])


def _vectors(first: tuple[str, Any], second: tuple[str, Any]) -> list[np.ndarray]:
    arrays = []
    for name, given in (first, second):
        array = np.asarray(given)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold numbers, not {array.dtype}. Texts go through model.encode first.")
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must be a vector or a matrix of row vectors, not of shape {list(array.shape)}.")
        arrays.append(array)
    if arrays[0].shape[-1] != arrays[1].shape[-1]:
        raise ValueError(f"{first[0]} has {arrays[0].shape[-1]} dimensions, but {second[0]} has {arrays[1].shape[-1]}.")
    return arrays


def similarity(a: Any, b: Any, metric: str = "cosine") -> Any:
    """A float for two vectors, [n] for a vector and a matrix, [n, m] for two matrices. A zero vector gives 0."""
    checks.one_of("metric", metric, METRICS)
    a, b = _vectors(("a", a), ("b", b))
    a, b = (array.astype(np.result_type(a, b, np.float32), copy=False) for array in (a, b))
    scores = np.clip(unit_rows(a) @ unit_rows(b).T, -1, 1) if metric == "cosine" else a @ b.T
    return float(scores) if scores.ndim == 0 else scores


def nearest(queries: Any, corpus: Any, k: int = 10, metric: str = "cosine") -> Neighbours:
    """The scores and numbers of each query's k best corpus rows, best first. In a tie the earlier row wins."""
    checks.one_of("metric", metric, METRICS)
    queries, corpus = _vectors(("queries", queries), ("corpus", corpus))
    if corpus.ndim != 2:
        raise ValueError("corpus must be a matrix with one vector in each row.")
    k = min(checks.whole_number("k", k), len(corpus))
    dtype = np.result_type(corpus, np.float32)
    matrix = np.atleast_2d(queries).astype(dtype, copy=False)
    if not np.isfinite(matrix).all():
        raise ValueError(f"queries has NaN or infinity in row {np.argwhere(~np.isfinite(matrix))[0, 0]}.")
    scores, rows = np.empty((len(matrix), k), dtype), np.empty((len(matrix), k), np.int64)
    for start in range(0, len(matrix) if k else 0, _QUERY_BLOCK):
        block = slice(start, start + _QUERY_BLOCK)
        scores[block], rows[block] = _search(matrix[block], corpus, k, metric == "cosine")
    if metric == "cosine":
        np.clip(scores, -1, 1, out=scores)
    return Neighbours(scores[0], rows[0]) if queries.ndim == 1 else Neighbours(scores, rows)


def _search(queries: np.ndarray, corpus: np.ndarray, k: int, cosine: bool) -> tuple[np.ndarray, np.ndarray]:
    """Only scores above a query's k-th best so far are looked at, and after the first block these are few."""
    queries = unit_rows(queries) if cosine else queries
    count = len(queries)
    step = max(k, min(_BLOCK_SCORES // count, 4096))
    best, best_rows = np.empty((count, 0), queries.dtype), np.empty((count, 0), np.int64)
    for start in range(0, len(corpus), step):
        part = corpus[start : start + step].astype(queries.dtype, copy=False)
        with np.errstate(invalid="ignore", over="ignore"):
            scores = queries @ part.T
            if cosine:
                scores /= _lengths(part)
        if not np.isfinite(scores[0]).all():
            raise ValueError(f"corpus has NaN or infinity in row {start + np.flatnonzero(~np.isfinite(scores[0]))[0]}.")
        contenders = scores > best[:, -1:] if start else scores >= np.partition(scores, -k)[:, -k, None]
        found = np.flatnonzero(contenders)
        if found.size == 0:
            continue
        owners = np.concatenate([np.repeat(np.arange(count), best.shape[1]), found // len(part)])
        values = np.concatenate([best.ravel(), scores.ravel()[found]])
        rows = np.concatenate([best_rows.ravel(), start + found % len(part)])
        order = np.lexsort((-values, owners))  # stable, so earlier rows stay first
        kept = order[np.searchsorted(owners[order], np.arange(count))[:, None] + np.arange(k)]
        best, best_rows = values[kept], rows[kept]
    return best, best_rows
