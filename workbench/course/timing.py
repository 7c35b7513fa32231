"""Measuring time in the notebooks."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def milliseconds(work: Callable[[], Any], budget: float = 0.3) -> float:
    """The median time of `work`, after one call to warm up, over at least three calls and about `budget` seconds."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def race(works: Mapping[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """The milliseconds that each takes. They take turns, so that a busy moment does not decide which is faster."""
    turns = [{name: milliseconds(work, budget=0.05) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in works}


def latencies(source: Any, feed: dict[str, Any]) -> dict[str, float]:
    """A model's time on one core: as it is, under the runtime's own optimizer, and after wb.optimize too."""
    from workbench.models.onnx_writer import load_session
    from workbench.optimizer.api import optimize
    from workbench.runtime.options import Runtime

    result = optimize(source, "onnxruntime")
    original = result.original.load()
    sessions = {
        "as written": load_session(original, Runtime(optimization="none")),
        "runtime's optimizer": load_session(original, Runtime()),
        "wb.optimize too": load_session(result.ir_model, Runtime()),
    }
    return race({name: functools.partial(session.run, feed) for name, session in sessions.items()})
