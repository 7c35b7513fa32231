"""Spreading independent jobs over threads, for work that releases the GIL."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")


def for_each(
    work: Callable[[Job], None], jobs: Iterable[Job], threads: int, failed: threading.Event | None = None
) -> None:
    """Call `work` on every job, the calling thread helping. An error or an interrupt stops all threads first.

    It also sets `failed`, which a long job can watch.
    """
    if threads <= 1:
        for job in jobs:
            work(job)
        return
    pending, lock, stop = iter(jobs), threading.Lock(), failed or threading.Event()

    def drain() -> None:
        try:
            while not stop.is_set():
                with lock:
                    job = next(pending, None)
                if job is None:
                    return
                work(job)
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(threads - 1) as pool:  # leaving it waits for the jobs that have begun
        try:
            helpers = [pool.submit(drain) for _ in range(threads - 1)]
            drain()
            for helper in helpers:
                helper.result()
        except BaseException:
            stop.set()
            raise
