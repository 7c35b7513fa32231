"""wb.nce_loss: telling each row's true classes from k noise classes, in place of a softmax over all."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.nce import kernels
from workbench.nce.samplers import check_sampler, class_ids
from workbench.runtime import checks
from workbench.runtime.options import available_cores
from workbench.runtime.threads import for_each

OBJECTIVES = ("nce", "paddle", "negative_sampling")
MAX_SCORES = 1 << 28  # rows × (true + k)
_PER_THREAD = 1 << 23  # multiply-adds; on less, a second thread measured slower


def log_noise(objective: str, sampler: Any, ids: np.ndarray, true: int, dtype: Any) -> np.ndarray:
    """log b = log(k · q) for each class in `ids`, whose first `true` columns are the labels."""
    if objective == "negative_sampling":
        return np.zeros(ids.shape, dtype)
    q = np.asarray(sampler.probability(ids))
    if q.shape != ids.shape or (q.size and not 0 <= q.min() <= q.max() <= 1):
        raise ValueError("The sampler's probability must give a number from 0 to 1 for each class id.")
    if not q[:, true:].all():
        raise ValueError(f"The negative {ids[:, true:][q[:, true:] == 0][0]} has probability 0 under the sampler.")
    with np.errstate(divide="ignore"):  # a true class that is never noise costs nothing
        return np.log((q * (ids.shape[1] - true)).astype(dtype))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _in_parts(work: Any, count: int, multiply_adds: int) -> None:
    threads = max(1, min(available_cores(), multiply_adds // _PER_THREAD)) if multiply_adds > _PER_THREAD else 1
    edges = [count * part // threads for part in range(threads + 1)]
    for_each(lambda ends: work(*ends), pairwise(edges), threads)


def _summed_rows(
    factors: np.ndarray, table: np.ndarray, ids: np.ndarray, starts: np.ndarray, places: np.ndarray, out: np.ndarray
) -> np.ndarray:
    def work(first: int, last: int) -> None:
        kernels.weighted_rows(factors, table, ids, starts[first : last + 1], places[first:last], out)

    _in_parts(work, len(places), len(ids) * table.shape[1])
    return out


def class_gradients(
    d_logits: np.ndarray, ids: np.ndarray, inputs: np.ndarray, classes: int | None = None
) -> tuple[Any, Any, Any]:
    """The distinct classes, and the gradients of their weights and biases; with `classes`, of all of them."""
    ordered, places = np.divmod(np.sort(ids.ravel() * MAX_SCORES + np.arange(ids.size)), MAX_SCORES)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1, append=-1))
    rows, factors = ordered[starts[:-1]], d_logits.ravel()[places]
    targets = np.arange(len(rows)) if classes is None else rows
    weight = (np.empty if classes is None else np.zeros)(
        (len(rows) if classes is None else classes, inputs.shape[1]), inputs.dtype
    )
    bias = np.zeros(len(weight), inputs.dtype)
    bias[targets] = np.add.reduceat(factors, starts[:-1]) if len(rows) else 0
    return rows, _summed_rows(factors, inputs, places // ids.shape[1], starts, targets, weight), bias


@dataclass(frozen=True, repr=False)
class Gradients:
    """`rows` is the classes that have a gradient. If sparse, `weight` and `bias` hold only those."""

    inputs: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    rows: np.ndarray

    def __repr__(self) -> str:
        return f"Gradients(inputs {list(self.inputs.shape)}, weight {list(self.weight.shape)})"


class Loss:
    """`cost` is [n]. `logits` and `labels` are [n, true + k]: raw scores and class ids, the true classes first."""

    def __init__(
        self,
        inputs: Any,
        weight: Any,
        bias: Any,
        labels: np.ndarray,
        true: int,
        noise: np.ndarray,
        row_weights: Any,
        objective: str,
    ) -> None:
        self._inputs, self._weight, self._has_bias = inputs, weight, bias is not None
        self.labels, self._true, self._row_weights, self._objective = labels, true, row_weights, objective
        self.logits = z = np.empty(labels.shape, weight.dtype)
        _in_parts(
            lambda a, b: kernels.sampled_products(inputs[a:b], weight, labels[a:b], z[a:b]),
            len(z),
            z.size * weight.shape[1],
        )
        if bias is not None:
            z += bias[labels]
        # With s = log o − log b, a true class costs softplus(−s) and a negative softplus(s).
        self._signed = (-softplus(-z) if objective == "paddle" else z) - noise
        self._signed[:, :true] *= -1
        self._costs = softplus(self._signed)
        self.cost = self._costs.sum(axis=1) * row_weights

    def gradients(self, sparse: bool = False) -> Gradients:
        """Of cost.sum(). It reads the inputs and weights again, so call it before changing them."""
        slopes = -np.expm1(-self._costs) * np.reshape(self._row_weights, (-1, 1))  # sigmoid(x) = 1 − exp(−softplus(x))
        slopes[:, : self._true] *= -1
        if self._objective == "paddle":
            slopes *= np.exp(-softplus(self.logits))
        count, width = self.labels.shape
        starts = np.arange(count + 1) * width
        inputs = _summed_rows(
            slopes.ravel(), self._weight, self.labels.ravel(), starts, np.arange(count), np.empty_like(self._inputs)
        )
        rows, weight, bias = class_gradients(slopes, self.labels, self._inputs, None if sparse else len(self._weight))
        return Gradients(inputs, weight, bias if self._has_bias else None, rows)

    def to_frame(self) -> Any:
        """A line for each scored class. Its cost is before the row's weight."""
        import pandas as pd

        row, slot = np.indices(self.labels.shape).reshape(2, -1)
        columns = {"class": self.labels.ravel(), "is_true": slot < self._true, "logit": self.logits.ravel()}
        return pd.DataFrame({"row": row, **columns, "cost": self._costs.ravel()})

    def __repr__(self) -> str:
        mean = self.cost.mean() if self.cost.size else 0.0
        k = self.labels.shape[1] - self._true
        return f"Loss({self._objective!r}, {len(self.cost):,} rows, {k=}, mean cost {mean:z.3f})"


def nce_loss(
    inputs: Any,
    labels: Any,
    weight: Any,
    bias: Any = None,
    sampler: Any = None,
    num_negatives: int = 10,
    negatives: Any = None,
    sample_weight: Any = None,
    objective: str = "nce",
    seed: Any = None,
) -> Loss:
    """inputs [n, dim]; labels [n] or [n, true]; weight [classes, dim]; bias [classes]; sample_weight [n].

    Each row draws its negatives from `sampler`, by default uniformly. `negatives`, [k] or [n, k], replaces the draw.
    """
    checks.one_of("objective", objective, OBJECTIVES)
    inputs, weight = np.asarray(inputs), np.asarray(weight)
    if inputs.ndim != 2 or weight.ndim != 2 or inputs.shape[1] != weight.shape[1] or not len(weight):
        raise ValueError(
            f"inputs must be [n, dim] and weight [classes, dim], not {list(inputs.shape)} and {list(weight.shape)}."
        )
    (count, _), classes = inputs.shape, len(weight)
    dtype = np.float32 if np.result_type(inputs, weight, np.float32) == np.float32 else np.float64
    inputs, weight = _floats("inputs", inputs, inputs.shape, dtype), _floats("weight", weight, weight.shape, dtype)
    bias = None if bias is None else _floats("bias", bias, (classes,), dtype)
    row_weights = dtype(1) if sample_weight is None else _floats("sample_weight", sample_weight, (count,), dtype)
    labels, sampler = class_ids("labels", labels, classes), check_sampler(sampler, classes)
    if labels.ndim not in (1, 2) or len(labels) != count or 0 in labels.shape[1:]:
        raise ValueError(f"labels must have the shape [{count}] or [{count}, true], not {list(labels.shape)}.")
    labels = labels[:, None] if labels.ndim == 1 else labels
    ids = with_negatives(labels, negatives, sampler, num_negatives, classes, seed)
    noise = log_noise(objective, sampler, ids, labels.shape[1], dtype)
    return Loss(inputs, weight, bias, ids, labels.shape[1], noise, row_weights, objective)


def with_negatives(labels: np.ndarray, negatives: Any, sampler: Any, k: int, classes: int, seed: Any) -> np.ndarray:
    """[n, true + k] class ids."""
    count, name = len(labels), "negatives" if negatives is not None else "The sampler's draw"
    k = checks.whole_number("num_negatives", k) if negatives is None else (np.shape(negatives) or (0,))[-1]
    if count * (labels.shape[1] + k) > MAX_SCORES:
        raise ValueError(f"{count:,} rows with {k:,} negatives each are over the limit of {MAX_SCORES:,} scores.")
    negatives = class_ids(
        name, sampler.sample((count, k), checks.seed(seed)) if negatives is None else negatives, classes
    )
    if k == 0 or negatives.shape not in ((k,), (count, k)):
        raise ValueError(f"{name} must have the shape [k] or [{count}, k], with k ≥ 1, not {list(negatives.shape)}.")
    return np.ascontiguousarray(np.hstack([labels, np.broadcast_to(negatives, (count, k))]))


def _floats(argument: str, given: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{argument} must hold real numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{argument} must have the shape {list(shape)}, not {list(array.shape)}.")
    return np.ascontiguousarray(array, dtype)
