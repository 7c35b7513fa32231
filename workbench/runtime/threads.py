"""Spreading independent jobs over threads, for work that releases the GIL."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Job = TypeVar("Job")


def for_each(work: Callable[[Job], None], jobs: Iterable[Job], threads: int) -> None:
    """Call `work` on every job, the calling thread helping. An error or an interrupt stops all threads."""
    pending, lock = iter(jobs), threading.Lock()
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors:
                with lock:
                    job = next(pending, None)
                if job is None:
                    return
                work(job)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=drain, daemon=True) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
