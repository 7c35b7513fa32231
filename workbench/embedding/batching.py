"""Deciding which texts run together, and laying them out as a graph's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Rows:
    """Token ids with no padding after them. `masks` and `types` are ones and zeros where not given."""

    ids: Sequence[Any]
    masks: Sequence[Any] | None = None
    types: Sequence[Any] | None = None
    pad_id: int = 0
    unpooled: int = 0  # this many tokens at the start, a prompt, stay out of pooling


@dataclass
class Layout:
    """The inputs that a graph declares: role -> (name, type), and its batch and length where they are fixed."""

    inputs: dict[str, list[str]]
    batch: int | None = None
    tokens: int | None = None
    one_by_one: bool = False

    def feeds(self, rows: Rows, chosen: Sequence[int]) -> dict[str, np.ndarray]:
        chosen = [*chosen, *[chosen[0]] * ((self.batch or 0) - len(chosen))]
        lengths = [len(rows.ids[index]) for index in chosen]
        shape = (len(chosen), self.tokens or max(lengths))

        def padded(source: Sequence[Any] | None, default: int, fill: int) -> np.ndarray:
            array = np.full(shape, fill, np.int64)
            for row, (index, length) in enumerate(zip(chosen, lengths, strict=True)):
                array[row, :length] = default if source is None else source[index]
            return array

        arrays = {"input_ids": padded(rows.ids, 0, rows.pad_id), "attention_mask": padded(rows.masks, 1, 0)}
        arrays["token_type_ids"] = np.zeros(shape, np.int64) if rows.types is None else padded(rows.types, 0, 0)
        arrays["pooling_mask"] = arrays["attention_mask"].astype(np.float32)
        arrays["pooling_mask"][:, : rows.unpooled] = 0
        if "position_ids" in self.inputs:
            arrays["position_ids"] = np.tile(np.arange(shape[1]), (shape[0], 1))
        return {name: arrays[role].astype(dtype, copy=False) for role, (name, dtype) in self.inputs.items()}


def plan_batches(lengths: Sequence[int], most_tokens: int, most_padding: int, most_rows: int | None) -> list[list[int]]:
    """Indices of the rows that are not empty, longest first, in runs of nearly equal length."""
    batches: list[list[int]] = []
    longest = padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if length == 0:
            break
        padding += longest - length
        rows = len(batches[-1]) + 1 if batches else 0
        if rows and padding <= most_padding and (rows <= most_rows if most_rows else rows * longest <= most_tokens):
            batches[-1].append(index)
        else:
            batches.append([index])
            longest, padding = length, 0
    return batches
