"""Checking what users pass to `encode` and `forward`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.embedding.batching import Rows
from workbench.runtime import checks

# Texts are read in windows of this size: large enough to find texts of equal length, small enough to bound memory.
WINDOW_TEXTS, WINDOW_CHARACTERS = 16_384, 2_000_000


def as_texts(texts: Any, argument: str = "texts") -> Iterator[str]:
    """Each text in order, checked as it comes."""
    if isinstance(texts, str):
        texts = [texts]
    is_table = getattr(texts, "ndim", 1) != 1
    if is_table or isinstance(texts, bytes | bytearray | Mapping | set | frozenset) or not isinstance(texts, Iterable):
        advice = " Pass one column of it." if is_table and texts.ndim > 1 else ""
        raise TypeError(f"{argument} must be a string or a sequence of strings, not {type(texts).__name__}.{advice}")
    for position, text in enumerate(texts):
        yield text if type(text) is str and text.isascii() else str(checks.text(f"{argument}[{position}]", text))


def windows(texts: Iterator[str], most_texts: int = WINDOW_TEXTS) -> Iterator[list[str]]:
    window, characters = [], 0
    for text in texts:
        window.append(text)
        characters += len(text)
        if len(window) == most_texts or characters > WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window


def as_rows(input_ids: Any, attention_mask: Any, token_type_ids: Any, limits: Mapping[str, int], pad_id: int) -> Rows:
    """Padding on the right is cut off. Any on the left stays, masked, because it shifts the positions."""
    ids = _integers("input_ids", input_ids, None, limits.get("input_ids"))
    mask = np.ones_like(ids) if attention_mask is None else _integers("attention_mask", attention_mask, ids.shape, 2)
    lengths = (mask * np.arange(1, ids.shape[1] + 1)).max(axis=1, initial=0)

    def trimmed(array: np.ndarray) -> list[np.ndarray]:
        return [row[:length] for row, length in zip(array, lengths, strict=True)]

    rows = Rows(trimmed(ids), trimmed(mask), pad_id=pad_id)
    if token_type_ids is not None:
        rows.types = trimmed(_integers("token_type_ids", token_type_ids, ids.shape, limits.get("token_type_ids")))
    return rows


def _integers(argument: str, given: Any, shape: tuple[int, ...] | None, below: int | None) -> np.ndarray:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"The rows of {argument} differ in length. Pad them, and pass an attention_mask.") from None
    if array.ndim != 2:
        raise ValueError(f"{argument} must have the shape [texts, tokens], not {list(array.shape)}.")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{argument} has the shape {list(array.shape)}, but input_ids has {list(shape)}.")
    is_mask = argument == "attention_mask"
    if array.size and array.dtype.kind not in ("biuf" if is_mask else "iu"):
        raise TypeError(f"{argument} must hold integers, not {array.dtype}.")
    wrong = (array != 0) & (array != 1) if is_mask else (array < 0) | (array >= (below or 2**31))
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        allowed = "0 or 1" if is_mask else f"in the model's vocabulary of 0 to {(below or 2**31) - 1:,}"
        raise ValueError(f"{argument}[{row}, {column}] is {array[row, column]}, which is not {allowed}.")
    return array.astype(np.int64, copy=False)
