"""Skip-gram's inner loop. The words around a centre share one set of negatives, whose rows are read once."""

from typing import Any

import numpy as np

from workbench.nce.intrinsics import LANES, load, multiply_add, prefetch_to_write, splat, store, total_of
from workbench.runtime.compiled import compiled, inlined

RARE, BREAK = -1, -2  # in place of a word: one under min_count, and the end of a sentence
NCE, PADDLE, NEGATIVE_SAMPLING = range(3)  # as in loss.OBJECTIVES
_STEPS, _REACH = np.float32(128), np.float32(15.99)
_GRID = (np.arange(16 * 128) + 0.5) / 128
# For x ≥ 0: sigmoid(−x) and softplus(−x).
TABLE = np.stack([1 / (1 + np.exp(_GRID)), np.log1p(np.exp(-_GRID))], axis=1).astype(np.float32)


@inlined
def _next(state: Any) -> Any:
    """The state after this one. Its high bits are the random ones."""
    return state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)


@inlined
def _below(state: Any, bound: int) -> Any:
    return np.int64((state >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32))


@inlined
def sigmoid_and_softplus(x: Any) -> Any:
    size = abs(x)
    index = np.uint32((size if size < _REACH else _REACH) * _STEPS)  # NaN too lands inside the table
    low = TABLE[index, 0]
    return (np.float32(1) - low if x > 0 else low), max(x, np.float32(0)) + TABLE[index, 1]


@compiled
def subsample(numbers: Any, word_of: Any, keep: Any, state: Any) -> Any:
    """The words that stay, with BREAK between sentences. A word is kept if a random 32-bit number is within `keep`."""
    kept, length = np.empty(len(numbers), np.int32), 0
    for number in numbers:
        state = _next(state)
        kept[length] = word_of[number]
        length += np.int64(state >> np.uint64(32)) < keep[number]
    return kept[:length]


@compiled
def train(
    words: Any,
    first: int,
    last: int,
    vectors: Any,
    targets: Any,
    noise: Any,
    offsets: Any,
    settings: Any,
    state: Any,
) -> Any:
    """Trains on the centres words[first:last]. Returns the summed loss and the number of pairs.

    `noise` has each class's alias and its threshold. `offsets` has its fixed bias and its log(k · q).
    """
    window, k, objective, first_rate, last_rate = settings
    width, scored = vectors.shape[1], k + 1
    context, chosen, upcoming = np.empty(2 * window, np.int64), np.zeros(scored, np.int64), np.zeros(scored, np.int64)
    slopes, before = np.empty(2 * window * scored, np.float32), np.empty(2 * window * LANES, np.float32)
    loss: Any = 0.0
    pairs = 0
    for centre in range(first - 1, last):
        chosen, upcoming = upcoming, chosen
        upcoming[0] = max(words[min(centre + 1, len(words) - 1)], 0)
        for slot in range(1, scored):
            state = _next(state)
            column = _below(state, len(noise))
            state = _next(state)
            upcoming[slot] = column if np.uint32(state >> np.uint64(32)) < noise[column, 1] else noise[column, 0]
        entering = max(words[min(centre + window + 1, len(words) - 1)], 0)
        for lane in range(0, width, 16):
            prefetch_to_write(vectors, entering * width + lane)
        if centre < first or words[centre] == BREAK:
            continue
        state = _next(state)
        reach, count = 1 + _below(state, window), 0
        for direction in (-1, 1):
            for distance in range(1, reach + 1):
                place = centre + direction * distance
                if place < 0 or place >= len(words) or words[place] == BREAK:
                    break
                context[count], count = words[place] * np.int64(width), count + 1
        rate = np.float32(first_rate + (last_rate - first_rate) * (centre - first) / (last - first))

        for row in range(count):
            for slot in range(scored):
                total = splat(np.float32(0))
                for lane in range(0, width, LANES):
                    total = multiply_add(
                        load(vectors, context[row] + lane), load(targets, chosen[slot] * width + lane), total
                    )
                slopes[row * scored + slot] = total_of(total)

        cost = np.float32(0)
        for slot in range(scored):
            bias, log_noise = offsets[chosen[slot], 0], offsets[chosen[slot], 1]
            sign = np.float32(1 if slot else -1)
            counts = np.float32(slot == 0 or objective != NEGATIVE_SAMPLING or chosen[slot] != chosen[0])
            for row in range(count):
                score, factor = slopes[row * scored + slot] + bias, -sign * rate * counts
                if objective == PADDLE:
                    remainder, minus_log = sigmoid_and_softplus(-score)
                    score, factor = -minus_log, factor * remainder
                slope, own_cost = sigmoid_and_softplus(sign * (score - log_noise))
                slopes[row * scored + slot] = factor * slope
                cost += counts * own_cost
        loss, pairs = loss + cost, pairs + count

        for lane in range(0, width, LANES):
            for row in range(count):
                total = load(vectors, context[row] + lane)
                store(before, row * LANES, total)
                for slot in range(scored):
                    total = multiply_add(
                        splat(slopes[row * scored + slot]), load(targets, chosen[slot] * width + lane), total
                    )
                store(vectors, context[row] + lane, total)
            for slot in range(scored):
                for line in range(lane, lane + LANES, 16):  # spread out, as only so many misses can be in flight
                    prefetch_to_write(targets, upcoming[slot] * width + line)
                total = load(targets, chosen[slot] * width + lane)
                for row in range(count):
                    total = multiply_add(splat(slopes[row * scored + slot]), load(before, row * LANES), total)
                store(targets, chosen[slot] * width + lane, total)
    return loss, pairs
