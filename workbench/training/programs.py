"""A graph with a loss, bound to a state's buffers and ready to run."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.onnx_writer import load_session
from workbench.runtime import checks
from workbench.runtime.options import Runtime
from workbench.runtime.session import Binding, Session
from workbench.training.autodiff import differentiate, tidy
from workbench.training.feeds import Signature
from workbench.training.modes import switch_to_inference, switch_to_training
from workbench.training.state import State
from workbench.training.store import Flat

_TINY = 10_000  # with fewer weights, waking a second thread takes longer than a layer
_SHARES_THE_CORES = 1 << 21  # with this many weights, the update runs on threads of its own


def _bound(session: Session, state: State) -> Binding:
    binding, views = session.binding(), state.frozen.views() | state.statistics.views() | state.dense.weights.views()
    binding.feed({name: view for name, view in views.items() if name in session.inputs})
    return binding


class Evaluation:
    def __init__(self, model: ir.Model, state: State, runtime: Runtime) -> None:
        switch_to_inference(model)
        self.outputs = [str(value.name) for value in model.graph.outputs]
        self.signature, self._state = Signature(model, state.shapes), state
        tidy(model, "kernels")
        self._binding = _bound(load_session(model, runtime), state)

    def run(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        self._binding.feed(feeds | self._state.rows.weights.read())
        return self._binding.run(self.outputs)


class Step:
    """`drawn` names inputs that a sampled loss feeds. The gradients by those in `wanted` come after the outputs."""

    def __init__(
        self,
        model: ir.Model,
        state: State,
        runtime: Runtime,
        drawn: Collection[str] = (),
        wanted: Collection[str] = (),
    ) -> None:
        self.model, self._state = model, state
        self.outputs = [str(value.name) for value in model.graph.outputs]
        self.signature = Signature(model, {*state.shapes, *drawn})
        self._mode = switch_to_training(model, state.statistics.shapes)
        names = list(state.dense.weights.shapes)
        gradients = differentiate(model, [*names, *wanted])
        self._gradients = dict(zip(names, gradients, strict=False))
        self._fetched = [*self.outputs, *gradients[len(names) :]]
        if state.dense.weights.size < _TINY and not any("Conv" in node.op_type for node in model.graph):
            runtime = replace(runtime, threads=1)
        if runtime.optimization == "all":  # its blocked layout needs constant weights, so here it only adds reordering
            runtime = replace(runtime, optimization="extended")
        self._session = load_session(model, runtime, rests=state.dense.weights.size >= _SHARES_THE_CORES)
        self._bindings: dict[bool, Binding] = {}

    def _binding(self, adds: bool) -> Binding:
        """The first batch after a reset overwrites the gradients, which saves clearing them."""
        if adds not in self._bindings:
            target: Flat = self._state.dense.incoming if adds else self._state.dense.gradients
            self._bindings[adds] = _bound(self._session, self._state)
            self._bindings[adds].write_to({self._gradients[name]: view for name, view in target.views().items()})
        return self._bindings[adds]

    def run(self, feeds: dict[str, Any]) -> list[np.ndarray]:
        state, mode = self._state, self._mode
        binding = self._binding(state.has_gradients)
        if mode.seed_input is not None:
            feeds[mode.seed_input] = state.random.integers(2**32, size=1, dtype=np.uint32)
        binding.feed(feeds)
        results = binding.run([*self._fetched, *mode.statistics.values()])
        statistics = results[len(self._fetched) :]
        if not math.isfinite(results[0]) or not all(np.isfinite(array).all() for array in statistics):
            bad = [name for name, array in feeds.items() if array.dtype.kind == "f" and not np.isfinite(array).all()]
            cause = (
                f"{checks.listing(bad)} holds NaN or infinity" if bad else "lower the learning rate, or scale the data"
            )
            raise FloatingPointError(f"The loss is not finite ({results[0]}), so this batch was left out: {cause}.")
        if state.has_gradients:
            state.dense.add_incoming()
        state.has_gradients = state.gradients_are_new = True
        if statistics:
            state.statistics.write(dict(zip(mode.statistics, statistics, strict=True)))
        return results[: len(self._fetched)]
