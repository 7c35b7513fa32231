"""Everything that changes as a model trains. It is what a session's checkpoint reads and writes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.runtime import checks
from workbench.runtime.options import Runtime
from workbench.training.contents import Arrays, Contents, Progress
from workbench.training.network import common_type
from workbench.training.optimizers import LinearSchedule, Optimizer
from workbench.training.store import Flat, RowStore, Store


class State:
    """`by_rows` names weights of which a step touches only some rows. They stay on the host."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        trainable: list[str],
        statistics: Collection[str],
        by_rows: list[str],
        optimizer: Optimizer | None,
        runtime: Runtime,
        seed: Any,
    ) -> None:
        self.trainable, self.optimizer, self.dtype = trainable, optimizer, common_type(weights)
        self.shapes = {name: tuple(map(int, weight.shape)) for name, weight in weights.items()}

        def flat(names: Any, place: Runtime = runtime) -> Flat:
            return Flat({name: shape for name, shape in self.shapes.items() if name in names}, self.dtype, place)

        self.dense = Store(flat(set(trainable) - set(by_rows)), optimizer)
        self.rows = RowStore(flat(set(trainable) & set(by_rows), replace(runtime, device="cpu")), optimizer)
        self.statistics = flat(statistics)  # apart from the frozen weights, since each step sends them to the device
        self.frozen = flat(weights.keys() - trainable - set(statistics))
        self._flats = [self.frozen, self.statistics, self.dense.weights, self.rows.weights]
        self._stores = [self.dense, self.rows] if self.rows.weights.size else [self.dense]
        self.write(
            {
                name: _Loaded(weight) if isinstance(weight.dtype, ir.DataType) else weight
                for name, weight in weights.items()
            }
        )
        self.step, self.learning_rate = 0, optimizer.learning_rate if optimizer else 0.0
        self.schedule: LinearSchedule | None = None
        self.random = np.random.default_rng(checks.seed(seed).integers(2**63, size=4))
        self.has_gradients = self.gradients_are_new = False

    def read(self) -> Arrays:
        found = {name: array for flat in self._flats for name, array in flat.read().items()}
        return {name: found[name] for name in self.shapes}

    def write(self, arrays: Mapping[str, Any]) -> None:
        for flat in self._flats:
            flat.write(arrays)

    def gradients(self, names: list[str] | None = None) -> Arrays:
        if not self.has_gradients:
            return {name: np.zeros(self.shapes[name], self.dtype) for name in names or self.trainable}
        found = self.dense.gradients.read() | self.rows.gradients.read()
        return {name: found[name] for name in names or self.trainable}

    def reset_gradients(self) -> None:
        self.has_gradients = self.gradients_are_new = False
        self.rows.reset()

    def apply_gradients(self, max_norm: float | None) -> None:
        assert self.optimizer is not None
        norm = math.sqrt(sum([store.squared_norm() for store in self._stores]))
        clip = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        if not norm * clip < 1e19:  # past this, a square overflows
            names = [name for name, gradient in self.gradients().items() if not (np.abs(gradient) < 1e15).all()]
            raise FloatingPointError(
                f"The gradient of {checks.listing(names)} is not finite, or is about to overflow, so the weights were "
                "left as they are. Call lazy_reset_grad, and lower the learning rate or check the data."
            )
        numbers = self.optimizer.numbers(self.learning_rate, self.step + 1, clip)
        self.step, self.gradients_are_new = self.step + 1, False
        for store in self._stores:
            store.update(numbers)

    def progress(self) -> Progress | None:
        if self.optimizer is None:
            return None
        settings: dict[str, Any] = {"step": self.step, "learning_rate": self.learning_rate, "schedule": self.schedule}
        settings |= {
            "optimizer": [type(self.optimizer).__name__, asdict(self.optimizer)],
            "random": self.random.bit_generator.state,
        }
        moments = [
            dense.read() | rows.read() for dense, rows in zip(self.dense.moments, self.rows.moments, strict=True)
        ]
        return Progress(settings, moments, self.gradients() if self.gradients_are_new else {})

    def restore(self, contents: Contents) -> None:
        """Contents that do not fit change nothing."""
        arrays, progress = contents.read(), contents.progress() if self.optimizer else None
        check_fits(arrays, self.shapes)
        if progress is not None and progress.settings["step"]:
            self._check_moments(progress.moments)
        self.write(arrays)
        self.reset_gradients()
        if progress is None:
            return
        for store in self._stores:
            if progress.gradients:
                store.gradients.write(dict.fromkeys(self.trainable, 0) | progress.gradients)
            for flat, saved in zip(store.moments, [*progress.moments, {}, {}], strict=False):
                flat.write(dict.fromkeys(flat.shapes if self.step else (), 0) | saved)
        self.has_gradients = self.gradients_are_new = bool(progress.gradients)
        self.rows.find_touched()
        self.step, self.learning_rate = progress.settings["step"], progress.settings["learning_rate"]
        self.schedule = progress.schedule()
        progress.restore_random(self.random)

    def _check_moments(self, moments: list[Arrays]) -> None:
        assert self.optimizer is not None
        if len(moments) != self.optimizer.moments:
            raise ValueError(
                f"The checkpoint holds the state of another optimizer than {self.optimizer}. Leave optimizer= out, or "
                "save it with include_optimizer_state=False."
            )
        if missing := [name for name in self.trainable if moments and name not in moments[0]]:
            raise ValueError(
                f"{checks.listing(missing)} did not train when the checkpoint was saved, so it has no optimizer state "
                "for them. Freeze them here too, or save it with include_optimizer_state=False."
            )


class _Loaded:
    """Reads a stored weight only as it is copied, so that one at a time is in memory twice."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._tensor.numpy()


def check_fits(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    faults = [f"it lacks {name!r}" for name in shapes if name not in arrays]
    faults += [f"the model has no {name!r}" for name in arrays if name not in shapes]
    faults += [
        f"its {name!r} is {list(array.shape)}, not {list(shapes[name])}"
        for name, array in arrays.items()
        if array.shape != shapes.get(name, array.shape)
    ]
    if faults:
        raise ValueError(f"The checkpoint is of another model: {'; '.join(faults[:4])}.")
