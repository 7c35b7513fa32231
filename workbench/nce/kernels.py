"""The loops of the loss: each reads scattered rows of the weights, and asks for the next ones ahead of time."""

from typing import Any

import numpy as np

from workbench.nce.intrinsics import prefetch
from workbench.runtime.compiled import compiled, inlined

_AHEAD = 6  # rows


@inlined
def _fetch_ahead(weight: Any, ids: Any, place: int) -> None:
    start = ids[min(place + _AHEAD, len(ids) - 1)] * weight.shape[1]
    for line in range((weight.shape[1] * weight.itemsize >> 6) + 1):
        prefetch(weight, start + line * (16 if weight.itemsize == 4 else 8))


@compiled
def sampled_products(inputs: Any, weight: Any, ids: Any, out: Any) -> None:
    """out[i, j] = inputs[i] · weight[ids[i, j]]"""
    flat, (rows, count) = ids.ravel(), ids.shape
    for row in range(rows):
        for slot in range(count):
            _fetch_ahead(weight, flat, row * count + slot)
            chosen, total = ids[row, slot], out.dtype.type(0)
            for column in range(weight.shape[1]):
                total += inputs[row, column] * weight[chosen, column]
            out[row, slot] = total


@compiled
def weighted_rows(factors: Any, table: Any, ids: Any, starts: Any, places: Any, out: Any) -> None:
    """out[places[i]] = the sum of factors[j] · table[ids[j]], for j from starts[i] up to starts[i + 1] > starts[i]."""
    for group in range(len(places)):
        target, first = places[group], starts[group]
        factor, source = factors[first], ids[first]
        for column in range(table.shape[1]):
            out[target, column] = factor * table[source, column]
        for entry in range(first + 1, starts[group + 1]):
            _fetch_ahead(table, ids, entry)
            factor, source = factors[entry], ids[entry]
            for column in range(table.shape[1]):
                out[target, column] += factor * table[source, column]


@compiled
def alias_table(probabilities: Any) -> tuple[Any, Any]:
    """Each column's chance to be kept, and the class that it otherwise stands for (Vose's construction)."""
    count = len(probabilities)
    keep, alias = probabilities * count, np.full(count, np.argmax(probabilities))
    stacks = np.empty(count, np.int64)  # the columns that are short from the front, the others from the back
    short, tall = 0, count
    for column in range(count):
        if keep[column] < 1:
            stacks[short], short = column, short + 1
        else:
            stacks[tall - 1], tall = column, tall - 1
    while short and tall < count:
        filled, donor = stacks[short - 1], stacks[tall]
        alias[filled] = donor
        keep[donor] -= 1 - keep[filled]
        if keep[donor] < 1:
            stacks[short - 1], tall = donor, tall + 1
        else:
            short -= 1
    return np.maximum(keep, 0), alias  # what rounding leaves over goes to the likeliest class, never to a zero
