"""The `**runtime` options that every model takes."""

import os
import re
from dataclasses import dataclass, fields
from typing import Any, Self

from workbench.runtime import checks

PRECISIONS = ("float32", "int8", "float16")
OPTIMIZATIONS = ("none", "basic", "extended", "all")
MAX_THREADS = 1024


def available_cores() -> int:
    """The cores that this process may use: its affinity mask, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores
    return max(1, min(cores, round(quota / period)))


def thread_count(threads: int | None) -> int:
    return available_cores() if threads is None else checks.whole_number("threads", threads, most=MAX_THREADS)


def named_device(device: Any, precision: str) -> str:
    """`device`, once it is known to go with `precision`. "auto" becomes what this machine has."""
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1', not {device!r}.")
    checks.one_of("precision", precision, PRECISIONS)
    if device == "auto":
        from workbench.runtime.session import choose_device

        device = "cpu" if precision == "int8" else choose_device(device)
    if precision == "float16" and device == "cpu":
        raise ValueError("precision='float16' needs a CUDA device. On the CPU, use 'float32' or 'int8'.")
    if precision == "int8" and device != "cpu":
        raise ValueError("precision='int8' runs on the CPU. On CUDA, use 'float32' or 'float16'.")
    return device


@dataclass(frozen=True)
class Runtime:
    device: str = "cpu"
    precision: str = "float32"
    optimization: str = "all"
    threads: int = 1

    @classmethod
    def choose(cls, **options: Any) -> Self:
        """Check a user's options, and settle "auto" and the number of threads for this machine."""
        from workbench.runtime.session import choose_device

        checks.known_options(options, [field.name for field in fields(cls)])
        precision = options.get("precision", "float32")
        device = choose_device(named_device(options.get("device", "auto"), precision))
        optimization = checks.one_of("optimization", options.get("optimization", "all"), OPTIMIZATIONS)
        return cls(device, precision, optimization, thread_count(options.get("threads")))

    @property
    def on_cuda(self) -> bool:
        return self.device != "cpu"
