"""Where negatives come from. A sampler is any object with `sample(shape, rng)` and `probability(class_ids)`."""

import math
from typing import Any

import numpy as np

from workbench.nce.kernels import alias_table
from workbench.runtime import checks

MAX_CLASSES = 2**31 - 1


def class_ids(argument: str, given: Any, classes: int) -> np.ndarray:
    ids = np.asarray(given)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{argument} must hold integers, not {ids.dtype}.")
    if ids.size and (ids.min() < 0 or ids.max() >= classes):
        wrong = ids[(ids < 0) | (ids >= classes)][0]
        raise ValueError(f"{argument} holds {wrong}, which is out of range: the classes are 0 to {classes - 1:,}.")
    return ids.astype(np.int64, copy=False)


def check_sampler(sampler: Any, classes: int) -> Any:
    if sampler is None:
        return UniformSampler(classes)
    if not (hasattr(sampler, "sample") and hasattr(sampler, "probability")):
        raise TypeError(f"sampler must have sample(shape, rng) and probability(class_ids), and {sampler!r} has not.")
    if getattr(sampler, "classes", classes) != classes:
        raise ValueError(f"The sampler draws from {sampler.classes:,} classes, but there are {classes:,}.")
    return sampler


class _Sampler:
    def __init__(self, classes: int) -> None:
        self.classes = checks.whole_number("classes", classes, most=MAX_CLASSES)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.classes:,} classes)"


class UniformSampler(_Sampler):
    def sample(self, shape: Any, rng: Any = None) -> np.ndarray:
        return checks.seed(rng).integers(self.classes, size=shape)

    def probability(self, ids: Any) -> np.ndarray:
        return np.full(class_ids("class_ids", ids, self.classes).shape, 1 / self.classes)


class LogUniformSampler(_Sampler):
    """q(c) = ln((c + 2) / (c + 1)) / ln(classes + 1): close to Zipf's law, for classes sorted by frequency."""

    def sample(self, shape: Any, rng: Any = None) -> np.ndarray:
        drawn = np.expm1(checks.seed(rng).random(shape) * math.log1p(self.classes))
        return np.minimum(np.asarray(drawn, np.int64), self.classes - 1)

    def probability(self, ids: Any) -> np.ndarray:
        return np.log1p(1 / (class_ids("class_ids", ids, self.classes) + 1.0)) / math.log1p(self.classes)


class AliasSampler(_Sampler):
    """In proportion to any weights. A draw picks a column, then either it or its alias (Walker's method)."""

    def __init__(self, weights: Any) -> None:
        given = np.asarray(weights, np.float64)
        if given.ndim != 1 or given.size == 0:
            raise ValueError(f"weights must be one number for each class, not of shape {list(given.shape)}.")
        if (wrong := np.flatnonzero(~np.isfinite(given) | (given < 0))).size:
            raise ValueError(f"weights[{wrong[0]}] is {given[wrong[0]]}, but weights must be finite and not negative.")
        if not given.any():
            raise ValueError("weights are all zero, so nothing can be drawn.")
        super().__init__(len(given))
        scaled = given / given.max()
        self._probabilities = scaled / scaled.sum()
        self.keep, self.alias = alias_table(self._probabilities)

    def sample(self, shape: Any, rng: Any = None) -> np.ndarray:
        random = checks.seed(rng)
        columns = random.integers(self.classes, size=shape)
        return np.where(random.random(shape) < self.keep[columns], columns, self.alias[columns])

    def probability(self, ids: Any) -> np.ndarray:
        return self._probabilities[class_ids("class_ids", ids, self.classes)]
