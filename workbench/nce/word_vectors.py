"""wb.WordVectors."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from workbench.nce import word2vec_format
from workbench.runtime import checks
from workbench.runtime.files import PathLike
from workbench.runtime.options import thread_count

MAX_DIMENSION, MAX_WINDOW, MAX_NEGATIVES, MAX_EPOCHS = 10_000, 1_000, 1_000, 100_000


class WordVectors:
    """`vectors` has a row for each of `words`. `history` is the mean loss of a pair, stretch by stretch of training."""

    def __init__(self, words: Sequence[str], vectors: Any, history: Any = ()) -> None:
        self.words, self.vectors, self.history = list(words), np.asarray(vectors, np.float32), list(map(float, history))
        if self.vectors.ndim != 2 or len(self.vectors) != len(self.words):
            raise ValueError(f"vectors must have a row for each of the {len(self.words):,} words.")
        self._rows = {word: row for row, word in reversed(list(enumerate(self.words)))}

    @classmethod
    def train(
        cls,
        corpus: Any,
        dimension: int = 100,
        window: int = 5,
        num_negatives: int = 5,
        min_count: int = 5,
        epochs: int = 5,
        objective: str = "negative_sampling",
        seed: Any = None,
        threads: int | None = None,
        *,
        learning_rate: float = 0.025,
        subsample: float = 1e-3,
        encoding: str = "utf-8-sig",
    ) -> Self:
        """Skip-gram on a text file, with a sentence on each line, or on an iterable of token lists.

        Words more frequent than `subsample` are thinned. With `threads=1`, a seed repeats exactly.
        """
        from workbench.nce import skipgram
        from workbench.nce.corpus import Corpus
        from workbench.nce.loss import OBJECTIVES

        settings = skipgram.Settings(
            checks.whole_number("dimension", dimension, most=MAX_DIMENSION),
            checks.whole_number("window", window, most=MAX_WINDOW),
            checks.whole_number("num_negatives", num_negatives, most=MAX_NEGATIVES),
            checks.whole_number("min_count", min_count),
            checks.whole_number("epochs", epochs, most=MAX_EPOCHS),
            checks.one_of("objective", objective, OBJECTIVES),
            checks.real_number("learning_rate", learning_rate, 0),
            checks.real_number("subsample", subsample, 0, 1),
            thread_count(threads),
        )
        random = checks.seed(seed)
        with contextlib.closing(Corpus(corpus, encoding)) as counted:
            return cls(*skipgram.train(counted, settings, random))

    @classmethod
    def load(cls, path: PathLike, binary: bool = False, encoding: str = "utf-8-sig") -> Self:
        return cls(*word2vec_format.read(path, binary, encoding))

    def save(self, path: PathLike, binary: bool = False) -> None:
        word2vec_format.write(path, self.words, self.vectors, binary)

    def _row(self, word: str) -> int:
        if word not in self._rows:
            raise KeyError(
                f"{word!r} is not among the {len(self.words):,} words.{checks.near_matches(word, self.words[:100_000])}"
            )
        return self._rows[word]

    def __getitem__(self, word: str) -> np.ndarray:
        return self.vectors[self._row(word)].copy()

    def __contains__(self, word: object) -> bool:
        return word in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.maximum(np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)), 1e-30)

    def most_similar(self, word: str, k: int = 10) -> list[tuple[str, float]]:
        """The k other words with the highest cosine, each with it."""
        return self._nearest([(word, 1)], k)

    def analogy(self, a: str, b: str, c: str, k: int = 10) -> list[tuple[str, float]]:
        """a is to b as c is to what? The words nearest to b − a + c, other than these three."""
        return self._nearest([(a, -1), (b, 1), (c, 1)], k)

    def _nearest(self, terms: list[tuple[str, int]], k: int) -> list[tuple[str, float]]:
        rows = [self._row(word) for word, _ in terms]
        target = (np.array([sign for _, sign in terms], np.float32) / self._lengths[rows]) @ self.vectors[rows]
        cosines = self.vectors @ target / (self._lengths * max(float(np.linalg.norm(target)), 1e-30))
        cosines[rows] = -np.inf
        k = min(checks.whole_number("k", k), len(self) - len(set(rows)))
        best = np.argpartition(-cosines, k)[:k]
        return [(self.words[row], float(cosines[row])) for row in best[np.argsort(-cosines[best], kind="stable")]]

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.vectors, pd.Index(self.words, name="word"))

    def __repr__(self) -> str:
        return f"WordVectors({len(self):,} words, dimension {self.vectors.shape[1]})"
