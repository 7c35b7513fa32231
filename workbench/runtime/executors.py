"""Running a model's work on a concurrent.futures.Executor or a Dask client.

A job first goes out with only the model's name. A worker that lacks the model says so, and gets the job again with the
model's recipe, and once more with its files if it cannot see them. Nothing rests on any one worker staying alive.
"""

import threading
import warnings
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import accumulate
from typing import Any, Protocol

from workbench.runtime.options import available_cores

MODELS_PER_WORKER, JOBS_PER_WORKER = 4, 2
NAME_ONLY, RECIPE, RECIPE_AND_FILES = range(3)

_models: OrderedDict[str, Any] = OrderedDict()
_loading = threading.Lock()


class Parcel(Protocol):
    def open(self) -> Any:
        """The model, or None if files that it needs are neither here nor in the parcel."""


class Workers:
    def __init__(self, executor: Any) -> None:
        if hasattr(executor, "get_executor"):
            self.count, self._executor = max(1, sum(executor.nthreads().values())), executor.get_executor(pure=False)
        elif hasattr(executor, "submit"):
            self.count, self._executor = getattr(executor, "_max_workers", available_cores()), executor
        else:
            raise TypeError(f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r:.60}.")

    def shares(self, costs: Sequence[int], most: int) -> Iterator[slice]:
        """Runs of items, one for each job. They shrink toward the end, so that the workers finish together."""
        totals, start = [0, *accumulate(costs)], 0
        while start < len(costs):
            size = min(most, max(most // 32, (totals[-1] - totals[start]) // (2 * self.count)))
            end = bisect_left(totals, totals[start] + size, start + 1, len(costs))
            yield slice(start, end)
            start = end

    def run(
        self, name: str, pack: Callable[[bool], Parcel], work: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Each job's index and `work(model, *job)`, as they finish. `pack(with_files)` makes the model's parcel."""
        parcels: dict[int, Parcel | None] = {NAME_ONLY: None}
        running: dict[Future[Any], tuple[int, int]] = {}

        def submit(index: int, level: int) -> None:
            if level not in parcels:
                parcels[level] = pack(level == RECIPE_AND_FILES)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                running[self._executor.submit(_on_worker, name, parcels[level], work, jobs[index])] = index, level

        submitted = 0
        try:
            while running or submitted < len(jobs):
                while submitted < len(jobs) and len(running) < JOBS_PER_WORKER * self.count:
                    submit(submitted, NAME_ONLY)
                    submitted += 1
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index, level = running.pop(future)
                    had_model, result = future.result()
                    if had_model:
                        yield index, result
                    else:
                        submit(index, level + 1)
        finally:
            for future in running:
                future.cancel()


def _on_worker(name: str, parcel: Parcel | None, work: Callable[..., Any], job: tuple[Any, ...]) -> tuple[bool, Any]:
    with _loading:
        model = _models.pop(name, None) or (parcel and parcel.open())
        if model is None:
            return False, None
        _models[name] = model
        if len(_models) > MODELS_PER_WORKER:
            _models.popitem(last=False)
    return True, work(model, *job)
