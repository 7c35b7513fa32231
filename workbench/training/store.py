"""Parameters, gradients and moments in flat buffers that stay on the device."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from workbench.models.builder import PORTABLE_OPSET, Builder, new_model
from workbench.models.onnx_writer import load_session
from workbench.runtime.options import Runtime
from workbench.runtime.session import Buffer, View
from workbench.runtime.threads import for_each
from workbench.training.optimizers import Optimizer

_ALIGNMENT = 16  # CUDA kernels load several numbers at a time, and fault on an address between such groups
_PER_THREAD = 1 << 20  # below this many numbers, starting a thread costs more than it saves


class Flat:
    """Named arrays, end to end."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype, runtime: Runtime) -> None:
        self.shapes, self.dtype, self.runtime = dict(shapes), dtype, runtime
        self.spans, self.size = {}, 0
        for name, shape in shapes.items():
            self.spans[name] = slice(self.size, self.size + math.prod(shape))
            self.size += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self.buffer = Buffer(np.zeros(max(self.size, 1), dtype), runtime)

    def like(self) -> "Flat":
        return Flat(self.shapes, self.dtype, self.runtime)

    def views(self) -> dict[str, View]:
        return {name: View(self.buffer, span.start, self.shapes[name]) for name, span in self.spans.items()}

    def read(self) -> dict[str, np.ndarray]:
        """Not copies: they may change with the next step."""
        host = self.buffer.read()
        return {name: host[span].reshape(self.shapes[name]) for name, span in self.spans.items()}

    def write(self, arrays: Mapping[str, Any]) -> None:
        """Those of `arrays` that belong here."""
        if names := [name for name in arrays if name in self.spans]:
            host = self.buffer.read()
            for name in names:
                host[self.spans[name]] = np.asarray(arrays[name]).ravel()
            self.buffer.flush()


class Store:
    """The weights that train. The update is an ONNX graph, which on the CPU gives way to a faster compiled loop."""

    def __init__(self, weights: Flat, optimizer: Optimizer | None, use_graphs: bool = False) -> None:
        self.weights, self.gradients, self.optimizer = weights, weights.like(), optimizer
        self.moments = [weights.like() for _ in range(optimizer.moments if optimizer else 0)]
        self._use_graphs = use_graphs or weights.runtime.on_cuda
        self._programs: dict[str, Any] = {}

    @cached_property
    def incoming(self) -> Flat:
        """Where a batch's gradients land when there already are some."""
        return self.weights.like()

    def add_incoming(self) -> None:
        flats = [self.gradients, self.incoming]
        if self._use_graphs:
            self._run("add", lambda g, numbers, total, more: [g.Add(total, more)], flats, [self.gradients])
        else:
            self._in_parts(lambda total, more: np.add(total, more, out=total), flats)

    def squared_norm(self) -> float:
        if self._use_graphs:
            return float(
                self._run("norm", lambda g, numbers, x: [g.ReduceSumSquare(x, keepdims=0)], [self.gradients], [])
            )
        return sum(self._in_parts(self._kernels.squared_norm, [self.gradients]))

    def update(self, numbers: list[float]) -> None:
        assert self.optimizer is not None
        flats = [self.weights, self.gradients, *self.moments]
        if self._use_graphs:
            self._run("update", self.optimizer.update, flats, [self.weights, *self.moments], numbers)
        else:
            self._in_parts(getattr(self._kernels, self.optimizer.kernel), flats, np.array(numbers, self.weights.dtype))

    @cached_property
    def _kernels(self) -> Any:
        from workbench.training import kernels

        return kernels

    def _in_parts(self, kernel: Callable[..., Any], flats: Sequence[Flat], *more: Any) -> list[Any]:
        arrays = [flat.buffer.read() for flat in flats]
        count = min(self.weights.runtime.threads, self.weights.size // _PER_THREAD)
        if count < 2:
            return [kernel(*arrays, *more)]
        parts, results = list(zip(*(np.array_split(array, count) for array in arrays), strict=True)), [None] * count
        for_each(lambda index: results.__setitem__(index, kernel(*parts[index], *more)), range(count), count)
        return results

    def _run(
        self,
        name: str,
        formula: Callable[..., list[Any]],
        reads: list[Flat],
        writes: list[Flat],
        numbers: Sequence[float] = (),
    ) -> Any:
        """Each result overwrites its place in `writes`. With none, the one result is returned."""
        dtype = self.weights.dtype
        if name not in self._programs:
            g = Builder(new_model(name, PORTABLE_OPSET))
            settings = g.input("numbers", dtype, [None])
            inputs = [g.input(f"read_{index}", dtype, [None]) for index in range(len(reads))]
            for index, result in enumerate(formula(g, [g.Gather(settings, i) for i in range(len(numbers))], *inputs)):
                g.output(result, f"result_{index}", dtype, None)
            binding = self._programs[name] = load_session(g.model, self.weights.runtime).binding()
            binding.feed({f"read_{index}": flat.buffer for index, flat in enumerate(reads)})
            binding.write_to({f"result_{index}": flat.buffer for index, flat in enumerate(writes)})
        self._programs[name].feed({"numbers": np.array([*numbers, 0], dtype)})
        return next(iter(self._programs[name].run([] if writes else ["result_0"])), None)


class RowStore(Store):
    """Weights with one row for each class. Only the rows that have a gradient change, moments included."""

    def __init__(self, weights: Flat, optimizer: Optimizer | None) -> None:
        super().__init__(weights, optimizer)
        self._touched = np.zeros(0, np.int64)

    def add(self, rows: np.ndarray, gradients: Mapping[str, np.ndarray]) -> None:
        """`rows` are distinct."""
        for name, total in self.gradients.read().items():
            total[rows] += gradients[name]
        self._touched = np.union1d(self._touched, rows) if self._touched.size else rows

    def reset(self) -> None:
        if self._touched.size:
            for total in self.gradients.read().values():
                total[self._touched] = 0
            self._touched = self._touched[:0]

    def find_touched(self) -> None:
        for total in self.gradients.read().values():
            self._touched = np.union1d(self._touched, np.flatnonzero(total.reshape(len(total), -1).any(axis=1)))

    def squared_norm(self) -> float:
        return sum(self._kernels.squared_norm(total[self._touched].ravel()) for total in self.gradients.read().values())

    def update(self, numbers: list[float]) -> None:
        assert self.optimizer is not None
        kernel = getattr(self._kernels, self.optimizer.kernel)
        for arrays in zip(
            *(flat.read().values() for flat in (self.weights, self.gradients, *self.moments)), strict=True
        ):
            parts = [array.take(self._touched, axis=0) for array in arrays]
            kernel(*(part.reshape(-1) for part in parts), np.array(numbers, self.weights.dtype))
            for array, part in zip(arrays, parts, strict=True):
                if array is not arrays[1]:
                    array[self._touched] = part
