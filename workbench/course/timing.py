"""Measuring time in the notebooks."""

import statistics
import time
from collections.abc import Callable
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


def latencies(source: Any, feed: dict[str, Any]) -> dict[str, float]:
    """A model's time on one core: as it is, under the runtime's own optimizer, and after wb.optimize too."""
    from workbench.models.onnx_writer import load_session
    from workbench.optimizer.api import optimize
    from workbench.runtime.options import Runtime

    def timed(model: Any, level: str) -> float:
        session = load_session(model, Runtime(optimization=level))
        return milliseconds(lambda: session.run(feed))

    result = optimize(source, "onnxruntime")
    original = result.original.load()
    return {
        "as written": timed(original, "none"),
        "runtime's optimizer": timed(original, "all"),
        "wb.optimize too": timed(result.ir_model, "all"),
    }
