"""Checking an optimized model against its original, and finding the step that broke it."""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from workbench.models.onnx_reader import all_graphs
from workbench.models.onnx_writer import load_session
from workbench.optimizer.nodes import RANDOM, operand, scalar
from workbench.optimizer.records import Rewrite
from workbench.runtime.checks import listing
from workbench.runtime.options import Runtime, available_cores
from workbench.runtime.session import Session

if TYPE_CHECKING:
    from workbench.optimizer.result import OptimizationResult

TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-6}  # rtol and atol, by the size in bytes of an output's floats
MAX_GENERATED_ELEMENTS = 1 << 26
# To try until two run: the batch, the other dynamic sizes (None: all different), and the bound on integers.
_GUESSES = [(2, None, 100), (3, 64, 2), (2, None, 2), (2, 2, 2), (1, 1, 1), (1, 224, 1)]

Feed = dict[str, Any]


@dataclass(frozen=True)
class Verification:
    """`status` is "verified", "mismatch", "lossy" or "unverified". True if it is "verified" or "lossy"."""

    status: str
    message: str
    max_error: float | None = None
    step: int | None = None  # of a mismatch, counted from 1
    rewrite: Rewrite | None = None

    def __bool__(self) -> bool:
        return self.status in ("verified", "lossy")

    def __repr__(self) -> str:
        return f"{self.status}: {self.message}"


def verify(result: "OptimizationResult", inputs: Any, rtol: float | None, atol: float | None) -> Verification:
    original = result.original.load()
    if random := sorted({node.op_type for graph in all_graphs(original) for node in graph if _is_random(node)}):
        return Verification("unverified", f"the model is random ({', '.join(random)}), so two runs differ anyway.")
    try:
        session = _session(original)
    except (ValueError, MemoryError) as cause:
        return Verification("unverified", f"the original cannot run here. {cause}")
    try:
        cases = _on_generated(session) if inputs is None else _on_given(session, inputs)
    except _NoInputs as cause:
        return Verification("unverified", f"no generated input runs on the original; pass inputs. {cause}")
    del session

    def compare(
        candidate: "OptimizationResult", tolerances: tuple[Any, Any] = (rtol, atol)
    ) -> tuple[float, str | None]:
        return _compare(candidate.ir_model, cases, *tolerances)

    exact_steps = next((i for i, step in enumerate(result.rewrites) if step.family == "precision"), None)
    error, problem = compare(result if exact_steps is None else result.after(exact_steps))
    if problem is not None:
        steps = range(len(result.rewrites) if exact_steps is None else exact_steps)
        step = bisect.bisect_left(steps, True, key=lambda count: compare(result.after(count))[1] is not None)
        guilty = result.rewrites[step - 1] if step else None
        blame = (
            f"step {step}, {guilty!r}, at {listing(n.name for n in guilty.before)}" if guilty else "loading the model"
        )
        return Verification("mismatch", f"{problem}. The cause is {blame}.", error, step, guilty)
    if exact_steps is None:
        return Verification("verified", f"all outputs agree on {len(cases)} feed{'s' * (len(cases) > 1)}.", error)
    error, problem = compare(result, (0, math.inf))
    if problem is not None:
        return Verification("mismatch", f"in {result.settings.precision}, {problem}.", error)
    return Verification("lossy", f"{result.settings.precision} changes the outputs by up to {error:.3g}.", error)


class _NoInputs(Exception):
    pass


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        return operand(node, 2) is not None and scalar(node.inputs[2]) is not False and scalar(node.inputs[1]) != 0
    return node.op_type in RANDOM


def _session(model: ir.Model) -> Session:
    return load_session(model, Runtime(optimization="none", threads=available_cores()))


def _on_given(session: Session, inputs: Any) -> list[tuple[Feed, list[Any]]]:
    feeds = [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(feeds, list | tuple) or not feeds or not all(isinstance(feed, Mapping) for feed in feeds):
        raise TypeError(f"inputs must be a dict with arrays for {listing(session.inputs)}, or a list of such dicts.")
    return [(dict(feed), session.run(dict(feed))) for feed in feeds]


def _on_generated(session: Session) -> list[tuple[Feed, list[Any]]]:
    cases, failure = [], "Its inputs are too large, or are not tensors of numbers."
    for feed in generated_feeds(session):
        try:
            cases.append((feed, session.run(feed)))
        except (ValueError, MemoryError) as error:
            failure = str(error)
        if len(cases) == 2:
            break
    if not cases:
        raise _NoInputs(failure)
    return cases


def generated_feeds(session: Session) -> Iterator[Feed]:
    """Guesses at what a model takes. Some may not run."""
    random = np.random.default_rng(0)
    for attempt, (batch, length, bound) in enumerate(_GUESSES):
        named: dict[Any, int] = {}
        feed = {}
        for name, port in session.inputs.items():
            shape = [
                size
                if isinstance(size, int)
                else named.setdefault(size or axis, length or 3 + len(named))
                if axis
                else named.setdefault(size or 0, batch)
                for axis, size in enumerate(port.shape)
            ]
            if port.dtype is None or port.dtype.kind == "O" or math.prod(shape) > MAX_GENERATED_ELEMENTS:
                break
            if "mask" in name.lower():
                array: Any = np.ones(shape)
                array[(slice(1, None), slice(2, None))[: len(shape)]] = len(shape) != 2  # later rows are padded
            elif port.dtype.kind == "f":
                array = random.random(shape) if attempt % 2 else random.standard_normal(shape)
            else:
                array = random.integers(0, 2 if "type" in name or port.dtype.kind == "b" else bound, shape)
            feed[name] = np.asarray(array, port.dtype)
        else:
            yield feed


def _compare(model: ir.Model, cases: list[tuple[Feed, list[Any]]], rtol: Any, atol: Any) -> tuple[float, str | None]:
    """The largest difference, and what is wrong if anything is."""
    largest, problem = 0.0, None
    try:
        session = _session(model)
        for feed, expected in cases:
            for name, got, wanted in zip(session.outputs, session.run(feed), expected, strict=True):
                error, fault = _difference(got, wanted, rtol, atol)
                largest, problem = max(largest, error), problem or (fault and f"output {name!r} {fault}")
    except ValueError as error:
        return math.inf, str(error).rstrip(".")
    return largest, problem


def _difference(got: Any, wanted: Any, rtol: Any, atol: Any) -> tuple[float, str | None]:
    if isinstance(wanted, dict) and isinstance(got, dict) and got.keys() == wanted.keys():
        got, wanted = (np.array([side[key] for key in wanted], np.float32) for side in (got, wanted))
    if isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        parts = [_difference(*pair, rtol, atol) for pair in zip(got, wanted, strict=True)]
        return max((error for error, _ in parts), default=0.0), next((fault for _, fault in parts if fault), None)
    if not (isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray)):
        return (0.0, None) if got is None and wanted is None else (math.inf, "has another structure")
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf, f"is {got.dtype}{list(got.shape)} in place of {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind != "f":
        wrong = np.count_nonzero(got != wanted)
        return float(wrong > 0), f"differs in {wrong:,} places" if wrong and atol != math.inf else None
    default = TOLERANCES[wanted.itemsize]
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf, "has NaN or infinity in other places"
    reference = wanted[finite].astype(np.float64)
    errors = np.abs(got[finite] - reference)
    allowed = (default if atol is None else atol) + (default if rtol is None else rtol) * np.abs(reference)
    error = float(errors.max(initial=0))
    return error, f"differs by up to {error:.3g}" if (errors > allowed).any() else None
