"""Spreading independent jobs over threads, for work that releases the GIL."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")


def for_each(work: Callable[[Job], None], jobs: Iterable[Job], threads: int) -> None:
    """Call `work` on every job, the calling thread helping. An error or an interrupt stops all threads first."""
    pending, lock, stopped = iter(jobs), threading.Lock(), False

    def drain() -> None:
        nonlocal stopped
        try:
            while not stopped:
                with lock:
                    job = next(pending, None)
                if job is None:
                    return
                work(job)
        finally:
            stopped = True

    if threads <= 1:
        return drain()
    with ThreadPoolExecutor(threads - 1) as pool:  # leaving it waits for the jobs that have begun
        try:
            helpers = [pool.submit(drain) for _ in range(threads - 1)]
            drain()
            for helper in helpers:
                helper.result()
        finally:
            stopped = True
