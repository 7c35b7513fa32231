"""Checkpoints: parameters, properties and the optimizer's state, with or without a session."""

import io
import os
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError

from workbench.runtime import checks
from workbench.runtime.files import PathLike, atomic_write
from workbench.training import native_format, runtime_format
from workbench.training.contents import Contents, Stored

_SIGNS_OF_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, SafetensorError)


class Parameters(Mapping[str, np.ndarray]):
    """Reading gives a copy. Assign to change one."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint

    def _find(self, name: str) -> np.ndarray:
        arrays = self._checkpoint.contents.read()
        if name not in arrays:
            raise KeyError(f"There is no parameter {name!r}.{checks.near_matches(name, arrays)}")
        return arrays[name]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._find(name).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        old = self._find(name)
        self._checkpoint.contents.write({name: checked_numbers(f"parameter {name!r}", value, old.dtype, old.shape)})

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint.contents.read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.contents.read())

    def __len__(self) -> int:
        return len(self._checkpoint.contents.read())

    def __repr__(self) -> str:
        return f"Parameters({checks.listing(self)})"


def checked_numbers(what: str, value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{what} must hold numbers, not {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{what} must have the shape {list(shape)}, not {list(array.shape)}.")
    with np.errstate(over="ignore"):
        array = array.astype(dtype, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"{what} holds NaN or infinity.")
    return array


class Properties(MutableMapping[str, int | float | str]):
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values: dict[str, int | float | str] = {}
        self.update(given)

    def __setitem__(self, name: str, value: Any) -> None:
        checks.text("A property's name", name)
        if isinstance(value, bool) or not isinstance(value, str | Real):
            raise TypeError(f"Property {name!r} must be an int, a float or a str, not {type(value).__name__}.")
        if isinstance(value, Integral):
            self._values[name] = checks.whole_number(f"Property {name!r}", value, -(2**63), 2**63 - 1)
        else:
            self._values[name] = (
                str(checks.text(f"Property {name!r}", value)) if isinstance(value, str) else float(value)
            )

    def __getitem__(self, name: str) -> int | float | str:
        return self._values[name]

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class Checkpoint:
    def __init__(self, contents: Contents, properties: Mapping[str, Any] | None = None) -> None:
        self.contents, self.properties = contents, Properties(properties or {})

    @property
    def parameters(self) -> Parameters:
        return Parameters(self)

    @classmethod
    def load(cls, source: PathLike | bytes) -> Self:
        """From a file or its bytes, in the native format or in ONNX Runtime's."""
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"A checkpoint is a path, bytes or a wb.Checkpoint, not {type(source).__name__}.")
        given = Path(source).expanduser() if isinstance(source, str | os.PathLike) else bytes(source)
        try:
            with open(given, "rb") if isinstance(given, Path) else io.BytesIO(given) as file:
                opening = file.read(8)
                if opening[4:] == runtime_format.IDENTIFIER:
                    stored, properties = runtime_format.read(opening + file.read())
                else:
                    stored, properties = native_format.read(given, file)
            _check_consistent(stored)
            return cls(stored, properties)
        except _SIGNS_OF_DAMAGE as error:
            label = given if isinstance(given, Path) else "The data"
            raise ValueError(
                f"{label!s} is not a usable checkpoint: it is cut short, damaged or of another kind ({error})."
            ) from None

    def save(self, path: PathLike, include_optimizer_state: bool = True, format: str = "safetensors") -> None:
        """`format="onnxruntime"` writes what ONNX Runtime's training package reads."""
        checks.one_of("format", format, ("safetensors", "onnxruntime"))
        stored, properties = self._snapshot(include_optimizer_state), dict(self.properties)
        with atomic_write(path) as file:
            if format == "onnxruntime":
                file.write(runtime_format.to_bytes(stored, properties))
            else:
                native_format.write(stored, properties, file)

    def _snapshot(self, with_progress: bool) -> Stored:
        contents = self.contents
        return Stored(contents.read(), contents.trainable, contents.progress() if with_progress else None)

    def copy(self) -> Self:
        """As it is now, apart from any session."""
        return self.load(self.__reduce__()[1][0])

    def __reduce__(self) -> tuple[Any, ...]:
        native_format.write(self._snapshot(True), dict(self.properties), buffer := io.BytesIO())
        return type(self).load, (buffer.getvalue(),)

    def __repr__(self) -> str:
        arrays, progress = self.contents.read(), self.contents.progress()
        state = "no optimizer state" if progress is None else f"at step {progress.settings['step']:,}"
        return (
            f"Checkpoint({sum(array.size for array in arrays.values()):,} numbers in {len(arrays)} parameters, {state})"
        )


def _check_consistent(stored: Stored) -> None:
    progress = stored.saved_progress
    if not stored.arrays.keys() >= set(stored.trainable):
        raise ValueError("it lists a parameter that it lacks")
    if progress is not None:
        checks.whole_number("its step", progress.settings["step"], 0)
        checks.real_number("its learning rate", progress.settings["learning_rate"], 0)
        progress.optimizer()
        progress.schedule()
        progress.restore_random(np.random.default_rng())
        for arrays in (*progress.moments, progress.gradients):
            if any(array.shape != stored.arrays[name].shape for name, array in arrays.items()):
                raise ValueError("its optimizer state does not fit its parameters")
