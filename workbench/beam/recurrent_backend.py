"""Recurrent ONNX models: one token and a state in, scores and the next state out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.beam.backend import Backend
from workbench.beam.options import Options
from workbench.beam.selection import log_softmax
from workbench.beam.step_decoder import StepDecoder
from workbench.runtime import checks
from workbench.runtime.session import Port, Session


class RecurrentBackend(Backend):
    """States are kept with the paths on axis 0, and moved to the axis that the model wants them on."""

    def __init__(self, session: Session, states: Mapping[str, str], scores: str | None) -> None:
        self._session, self._states = session, dict(states)
        self._kind = checks.one_of("scores", scores, (None, "logits", "probabilities"))
        for side, names, ports in (
            ("input", states.keys(), session.inputs),
            ("output", states.values(), session.outputs),
        ):
            for name in (name for name in names if name not in ports):
                raise ValueError(f"states names {name!r}, but the model's {side}s are {checks.listing(ports)}.")
        others = [port for name, port in session.outputs.items() if name not in states.values()]
        floats = [port for port in others if port.dtype is not None and port.dtype.kind == "f"]
        if not floats:
            raise ValueError("The model has no float output besides its states, so it scores no tokens.")
        self._scores = next((port for port in floats if "logit" in port.name or "prob" in port.name), floats[0])
        last = self._scores.shape[-1] if self._scores.shape else None
        self.width = last if isinstance(last, int) else None

    def decoder(self, prompts: Sequence[list[int]], start: list[int], options: Options, **given: Any) -> StepDecoder:
        inputs = self._session.inputs
        for name in (name for name in given.get("inputs") or {} if name not in inputs):
            raise ValueError(f"inputs names {name!r}, but the model takes {checks.listing(inputs)}.")
        fixed = {name: np.asarray(array, inputs[name].dtype) for name, array in (given.get("inputs") or {}).items()}
        free = [port for name, port in inputs.items() if name not in self._states and name not in fixed]
        if len(free) != 1 or free[0].dtype is None or free[0].dtype.kind not in "iu":
            raise ValueError(
                f"Besides its states the model should take one integer input, the token, but it takes "
                f"{checks.listing(port.name for port in free) or 'none'}. Name states in states=, and pass any "
                "other input as generate(inputs={name: array})."
            )
        stepper = _Stepper(self, free[0], fixed)

        def first() -> tuple[Any, Any]:
            answer: tuple[Any, Any] = None, stepper.starting_state(given.get("state"))
            for token in prompts[0]:
                answer = stepper(np.array([token]), answer[1])
            return answer

        return StepDecoder(stepper, first)


class _Stepper:
    def __init__(self, backend: RecurrentBackend, token: Port, fixed: dict[str, np.ndarray]) -> None:
        self.session, self.states, self.kind = backend._session, backend._states, backend._kind
        self.token, self.fixed, self.scores = token, fixed, backend._scores.name
        ports = [self.session.inputs[name] for name in self.states]
        symbols: list[Any] = [size for size in token.shape if not isinstance(size, int)]
        shared = [size for size in symbols if any(size in port.shape for port in ports)]
        self.batch = (shared or symbols or [1])[0]  # the name of the size that counts paths
        self.axes = {port.name: self._batch_axis(port) for port in (token, *ports)}
        self.one_at_a_time = any(
            port.shape and isinstance(port.shape[self.axes[port.name]], int) for port in (token, *ports)
        )

    def _batch_axis(self, port: Port) -> int:
        dynamic = [axis for axis, size in enumerate(port.shape) if not isinstance(size, int)]
        named = [axis for axis in dynamic if port.shape[axis] == self.batch]
        return (named or dynamic or [0])[0]

    def starting_state(self, given: Any) -> dict[str, np.ndarray]:
        if given is not None and not isinstance(given, Mapping):
            arrays = given if isinstance(given, tuple) else (given,)
            if len(arrays) != len(self.states):
                raise ValueError(f"state must be a dict with arrays for {checks.listing(self.states)}.")
            given = dict(zip(self.states, arrays, strict=True))
        for name in (name for name in given or {} if name not in self.states):
            raise ValueError(f"state names {name!r}, but the model's states are {checks.listing(self.states)}.")
        state = {}
        for name in self.states:
            port = self.session.inputs[name]
            shape = [size if isinstance(size, int) else 1 for size in port.shape]
            array = np.asarray((given or {}).get(name, np.zeros(shape)), port.dtype)
            if array.size == np.prod(shape):
                array = array.reshape(shape)
            elif shape and all(
                isinstance(size, int) for axis, size in enumerate(port.shape) if axis != self.axes[name]
            ):
                raise ValueError(f"state {name!r} must have the shape {shape}, for one path, not {list(array.shape)}.")
            state[name] = array[None] if self.one_at_a_time else np.moveaxis(array, self.axes[name], 0)
        return state

    def __call__(self, tokens: np.ndarray, state: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self.one_at_a_time:
            runs = [
                self._run(tokens[i : i + 1], {name: rows[i] for name, rows in state.items()})
                for i in range(len(tokens))
            ]
            scores, *after = (np.stack(parts) for parts in zip(*runs, strict=True))
        else:
            scores, *after = self._run(
                tokens, {name: np.moveaxis(rows, 0, self.axes[name]) for name, rows in state.items()}
            )
            after = [np.moveaxis(array, self.axes[name], 0) for name, array in zip(state, after, strict=True)]
        return self._log_probs(scores.reshape(len(tokens), -1)), dict(zip(state, after, strict=True))

    def _run(self, tokens: np.ndarray, state: dict[str, np.ndarray]) -> list[np.ndarray]:
        shape = [-1 if axis == self.axes[self.token.name] else 1 for axis in range(len(self.token.shape))]
        feeds = {self.token.name: tokens.astype(self.token.dtype).reshape(shape or -1), **state}
        for name, array in self.fixed.items():
            declared = self.session.inputs[name].shape
            axis = declared.index(self.batch) if self.batch != 1 and self.batch in declared else None
            is_one_row = axis is not None and array.ndim == len(declared) and array.shape[axis] == 1
            feeds[name] = np.repeat(array, len(tokens), axis) if is_one_row else array
        feeds = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        return self.session.run(feeds, [self.scores, *self.states.values()])

    def _log_probs(self, scores: np.ndarray) -> np.ndarray:
        """The first step settles which of the two the model gives."""
        sums = scores.sum(axis=1, dtype=np.float64)
        is_distribution = bool(
            (scores >= 0).all() and np.allclose(sums, 1, atol=2e-3 if scores.itemsize == 2 else 1e-4)
        )
        self.kind = self.kind or ("probabilities" if is_distribution else "logits")
        if self.kind == "logits":
            return log_softmax(scores)
        if (scores < 0).any():
            raise ValueError(
                "The model's first output looked like probabilities, but this one does not. Pass scores='logits'."
            )
        with np.errstate(divide="ignore"):
            return np.log(scores, dtype=np.result_type(scores, np.float32))
