"""Training skip-gram on a counted corpus: stretches of it go to threads, which share the weights without locks."""

from dataclasses import dataclass

import numpy as np

from workbench.nce import skipgram_kernel as kernel
from workbench.nce.corpus import LINE_END, Corpus
from workbench.nce.intrinsics import LANES
from workbench.nce.loss import OBJECTIVES
from workbench.nce.samplers import AliasSampler
from workbench.runtime.progress import Progress
from workbench.runtime.threads import for_each

STRETCH = 100_000  # words in one job
MARGIN = 1_000  # words on either side that a job reads as context, so that no line is cut
NOISE_POWER, FINAL_RATE_SHARE = 0.75, 0.004
MAX_WEIGHTS = 2**31


@dataclass(frozen=True)
class Settings:
    dimension: int
    window: int
    num_negatives: int
    min_count: int
    epochs: int
    objective: str
    learning_rate: float
    subsample: float
    threads: int


def train(corpus: Corpus, settings: Settings, random: np.random.Generator) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The words by falling count, their vectors, and the mean loss of a pair in each stretch."""
    numbers = _vocabulary(corpus, settings)
    counts = corpus.counts[numbers]
    shares, sampler = counts / counts.sum(), AliasSampler(counts**NOISE_POWER)
    word_of, keep = np.full(len(corpus.counts), kernel.RARE, np.int32), np.zeros(len(corpus.counts), np.int64)
    ratio = settings.subsample / shares if settings.subsample else 1.0
    word_of[numbers], keep[numbers] = np.arange(len(numbers)), np.minimum(np.sqrt(ratio) + ratio, 1) * 2.0**32
    word_of[LINE_END], keep[LINE_END] = kernel.BREAK, 2**32
    noise = np.stack([sampler.alias, np.minimum(sampler.keep * 2**32, 2**32 - 1)], axis=1).astype(np.uint32)
    offsets = np.zeros((len(numbers), 2), np.float32)
    if settings.objective != "negative_sampling":  # a bias of log(frequency) starts the model normalized
        offsets[:] = np.log([shares, settings.num_negatives * sampler.probability(np.arange(len(numbers)))]).T
    vectors, targets = (_aligned(len(numbers), -(-settings.dimension // LANES) * LANES) for _ in range(2))
    vectors[:, : settings.dimension] = (
        random.random((len(numbers), settings.dimension), np.float32) * 2 - 1
    ) / settings.dimension

    stretch = min(STRETCH, max(2_000, corpus.length // 20))
    starts = range(0, corpus.length, stretch)
    totals, seed = np.zeros((settings.epochs * len(starts), 2)), int(random.integers(2**63))

    def run(job: int) -> None:
        epoch, start = job // len(starts), starts[job % len(starts)]
        edges = [max(0, start - MARGIN), start, *(min(corpus.length, start + stretch + more) for more in (0, MARGIN))]
        *states, state = np.random.SeedSequence([seed, job]).generate_state(4, np.uint64)
        parts = [
            kernel.subsample(corpus.read(a, b), word_of, keep, s)
            for a, b, s in zip(edges, edges[1:], states, strict=False)
        ]
        done = [(epoch + edge / corpus.length) / settings.epochs for edge in edges[1:3]]
        rates = [settings.learning_rate * (1 - share * (1 - FINAL_RATE_SHARE)) for share in done]
        if len(parts[1]):
            given = (settings.window, settings.num_negatives, OBJECTIVES.index(settings.objective), *rates)
            words, first = np.concatenate(parts), len(parts[0])
            totals[job] = kernel.train(
                words, first, first + len(parts[1]), vectors, targets, noise, offsets, given, state
            )
        progress.advance(edges[2] - start)

    with Progress("words", settings.epochs * corpus.length) as progress:
        for_each(run, range(len(totals)), min(settings.threads, len(starts)))
    losses, pairs = totals[totals[:, 1] > 0].T
    if not len(pairs):
        raise ValueError(
            "Nothing was trained: no sentence keeps two words once the rare ones are dropped and the frequent ones "
            "thinned. For so small a corpus, pass min_count=1 and subsample=0."
        )
    if not np.isfinite(vectors).all():
        raise FloatingPointError("Training diverged. Lower learning_rate.")
    return corpus.words(numbers.tolist()), vectors[:, : settings.dimension].copy(), losses / pairs


def _vocabulary(corpus: Corpus, settings: Settings) -> np.ndarray:
    numbers = np.flatnonzero(corpus.counts >= settings.min_count)
    if not corpus.counts.any():
        raise ValueError("The corpus is empty: it has no words. A generator that was used before has none left.")
    if not len(numbers):
        raise ValueError(
            f"The vocabulary is empty: no word occurs min_count={settings.min_count} times, and the most frequent "
            f"only {corpus.counts.max()}. Lower min_count, or add text."
        )
    if len(numbers) * max(settings.dimension, LANES) > MAX_WEIGHTS:
        raise ValueError(f"{len(numbers):,} words × dimension is over the limit of {MAX_WEIGHTS:,}. Raise min_count.")
    return numbers[np.argsort(-corpus.counts[numbers], kind="stable")]


def _aligned(rows: int, width: int) -> np.ndarray:
    """Zeros whose rows start on cache lines."""
    memory = np.zeros(rows * width + 16, np.float32)
    skip = -memory.ctypes.data % 64 // 4
    return memory[skip : skip + rows * width].reshape(rows, width)
