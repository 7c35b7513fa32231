"""Sampling a graph's activations on typical inputs, and choosing from them how to round to 8 bits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.onnx_writer import load_session
from workbench.runtime.files import read_lines
from workbench.runtime.options import Runtime, available_cores

MAX_ROWS = 1024  # kept of each activation
_BLOCK = 384  # channels whose rounding errors offset each other
SMOOTHING = 0.6  # how much of a channel's range moves into the weights (SmoothQuant's α)


def sample_texts() -> list[str]:
    """Fixed texts of many kinds, written for this purpose. A user's own never decide a model's weights."""
    return read_lines(Path(__file__).with_name("calibration_texts.txt"))


def sample_rows(model: ir.Model, values: Sequence[ir.Value], feeds: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """By value name, [rows, channels] from all the feeds."""
    outputs = model.graph.outputs
    added = [value for value in dict.fromkeys(values) if not value.is_graph_output()]
    outputs.extend(added)
    try:
        session = load_session(model, Runtime(optimization="none", threads=available_cores()))
    finally:
        for _ in added:
            outputs.pop()
    samples: dict[str, list[np.ndarray]] = {str(value.name): [] for value in values}
    share = max(2, MAX_ROWS // len(feeds))
    for feed in feeds:
        for parts, array in zip(samples.values(), session.run(feed, list(samples)), strict=True):
            rows = array.reshape(-1, array.shape[-1])
            parts.append(rows[np.linspace(0, len(rows) - 1, min(share, len(rows))).astype(int)])
    return {name: np.concatenate(parts) for name, parts in samples.items()}


def channel_factors(rows: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    """Factors that shrink the outlier channels, which would otherwise set every row's scale.

    Applying them costs a pass over the data, so they are None unless they clearly help on rows they were not fitted to.
    """
    fitted, held_out = np.array_split(rows, 2)
    if not len(held_out):
        return None
    trial = _smoothing(fitted, weight)
    helps = _rounding_error(held_out * trial, weight / trial[:, None]) < 0.7 * _rounding_error(held_out, weight)
    return _smoothing(rows, weight) if helps else None


def best_zero_point(rows: np.ndarray) -> int:
    """Where 0 goes in 0..255: low for rows that are mostly positive."""
    choices = np.arange(8, 249, 8)
    return int(choices[np.argmin(_squared_steps(rows, choices[:, None]))])


def rounded_weights(weight: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    """`weight`, already scaled to ±127, as int8.

    With sample rows, each input channel's rounding error is offset in the channels that move with it (as in GPTQ).
    """
    if rows is None:
        return np.rint(weight).astype(np.int8)
    integers = np.empty(weight.shape, np.int8)
    for start in range(0, len(weight), _BLOCK):
        block = slice(start, start + _BLOCK)
        moments = (rows[:, block].T @ rows[:, block]).astype(np.float64)
        moments += np.diag(0.1 * np.diag(moments) + 0.1 * np.median(np.diag(moments)) + 1e-20)  # the sample is small
        spread = np.linalg.cholesky(np.linalg.inv(moments)).astype(np.float32)
        spread /= np.diag(spread)
        errors = np.empty(weight[block].shape, np.float32)
        for channel, exact in enumerate(weight[block]):
            wanted = exact - spread[channel, :channel] @ errors[:channel]
            integers[start + channel] = np.rint(wanted).clip(-127, 127)
            errors[channel] = wanted - integers[start + channel]
    return integers


def _smoothing(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    # A channel that calibration hardly excited may be large on other inputs, so none counts as below the median.
    peaks = (np.abs(rows).max(axis=0), np.abs(weight).max(axis=1))
    row_peaks, weight_peaks = (np.maximum(p, max(np.median(p), p.max() * 1e-4, 1e-30)) for p in peaks)
    factors = weight_peaks ** (1 - SMOOTHING) / row_peaks**SMOOTHING
    return (factors / np.median(factors)).astype(np.float32)


def _squared_steps(rows: np.ndarray, zero_point: Any) -> np.ndarray:
    return np.square(np.maximum(rows.max(axis=1) / (255 - zero_point), -rows.min(axis=1) / zero_point)).mean(axis=-1)


def _rounding_error(rows: np.ndarray, weight: np.ndarray) -> float:
    """Proportional to the expected squared error of rows @ weight, from rounding each."""
    of_rows = _squared_steps(rows, best_zero_point(rows)) * np.square(weight).sum()
    return float(of_rows + np.square(np.abs(weight).max(axis=0) / 127).sum() * np.square(rows).sum(axis=1).mean())
