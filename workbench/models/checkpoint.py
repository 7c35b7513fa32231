"""The tensors of a hub checkpoint, read on demand as float32."""

from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
import onnx_ir as ir
from safetensors import SafetensorError, safe_open

from workbench.models.safetensors_files import no_weights, weight_files
from workbench.models.source import Folder
from workbench.runtime.checks import near_matches

_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}


class Weights:
    """Names are those of the bare model: a task head's `prefix`, such as "bert.", is optional in the file."""

    def __init__(self, folder: Folder, subfolder: str = "", prefix: str = "") -> None:
        self.label = folder.label
        self._places: dict[str, tuple[Any, str]] = {}
        names = weight_files(folder, subfolder)
        if not names:
            raise no_weights(folder, subfolder)
        for name in names:
            try:
                file = safe_open(folder.fetch(name), framework="np")
            except SafetensorError as error:
                raise ValueError(f"{name} of {self.label} is damaged ({error}). Download or save it again.") from None
            for key in file.keys():  # noqa: SIM118
                stem, dot, last = key.removeprefix(prefix).rpartition(".")
                self._places[stem + _OLD_NAMES.get(dot + last, dot + last)] = file, key

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def first(self, *layers: str) -> str:
        """Tied matrices are stored under only one of their layers' names."""
        return next((layer for layer in layers if f"{layer}.weight" in self), layers[0])

    def shape(self, name: str) -> list[int]:
        if name not in self._places:
            raise ValueError(
                f"{self.label} lacks the weight {name!r}, so it does not match its config.json."
                + near_matches(name, self._places)
            )
        file, key = self._places[name]
        stored = file.get_slice(key)
        if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(
                f"{name} of {self.label} is stored as {stored.get_dtype()}. Use an unquantized checkpoint."
            )
        return stored.get_shape()

    def array(self, name: str) -> np.ndarray:
        self.shape(name)
        file, key = self._places[name]
        return file.get_tensor(key).astype(np.float32, copy=False)

    def tensor(self, name: str, view: Callable[[np.ndarray], np.ndarray] = np.asarray) -> ir.LazyTensor:
        """The weight, or a `view` of it such as its transpose, to be read when it is needed."""
        shape = view(np.broadcast_to(np.float32(0), self.shape(name))).shape
        return ir.LazyTensor(
            lambda: ir.Tensor(np.ascontiguousarray(view(self.array(name)))), ir.DataType.FLOAT, ir.Shape(shape)
        )
