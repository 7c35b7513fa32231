"""Folds that are exact in real numbers, but not in the graph's floats."""

import ml_dtypes
import numpy as np

from workbench.optimizer.affine import Affine, Incompatible, Linear, Scale, per_channel

# By the type's size in bytes: how much larger than the signal a shift may be before its rounding shows.
_HEADROOM = {2: 16.0, 4: 256.0, 8: 2.0**24}
_LOSES_DIGITS = "a shift far larger than its scale would be rounded before it cancels, which loses digits"


def check_cancellation(first: Affine, second: Affine, merged: Affine, dtype: np.dtype) -> None:
    """(x − 100,000) · W is exact near x = 100,000. x · W − 100,000 · W is not."""
    room = _HEADROOM[dtype.itemsize]
    if isinstance(second, Linear):
        squares, ones = np.square(second.weight), np.ones(second.inputs)
        if isinstance(first, Scale):
            gain, shift = (per_channel(p, second.inputs, len(second.window.kernel)) for p in (first.scale, first.shift))
        else:
            gain, shift = ones, first.bias
        shifted, plain, scaled = (second.of_constant(np.square(p), squares) for p in (shift, ones, gain))
        harmful = shifted > room**2 * np.minimum(plain, scaled)
    elif isinstance(first, Linear):
        assert isinstance(merged, Linear)
        moved = np.abs(first.bias * per_channel(second.scale, first.outputs, len(first.window.kernel)))
        harmful = (moved > room) & (moved > room * np.abs(merged.bias))
    else:
        assert isinstance(merged, Scale)
        exact_sum = (np.abs(second.scale) == 1) & (merged.shift.astype(dtype) == merged.shift)
        exact_sum &= np.abs(merged.shift) * room > np.abs(first.shift)  # (x + 1e8) − 1e8 rounds x on purpose
        harmful = (np.abs(first.shift) > room * np.minimum(1, np.abs(first.scale))) & (first.scale != 0) & ~exact_sum
    if harmful.any():
        raise Incompatible(_LOSES_DIGITS)


def check_range(merged: Affine, dtype: np.dtype) -> None:
    """The new weights neither overflow nor sink to where the type has few digits left."""
    info = ml_dtypes.finfo(dtype)
    if isinstance(merged, Scale):
        peaks, shift = np.abs(merged.scale), merged.shift
    else:
        rows = merged.weight.reshape(merged.outputs, -1)
        peaks, shift = np.maximum(rows.max(axis=1), -rows.min(axis=1)), merged.bias
    if not ((peaks <= float(info.max)).all() and (np.abs(shift) <= float(info.max)).all()):
        raise Incompatible(f"the merged weights would overflow {dtype.name}")
    # A channel that is dead beside the others may sink.
    if ((peaks > peaks.max() * float(info.eps)) & (peaks < float(info.tiny))).any():
        raise Incompatible(f"the merged weights would be too small for {dtype.name}")
