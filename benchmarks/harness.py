"""Runs contenders side by side: each in a process of its own, in turns, in its own environment."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

PEERS = os.environ.get("PEERS_PYTHON", str(Path(__file__).parents[1] / ".venv-peers" / "bin" / "python"))
WORK = Path(os.environ.get("BENCHMARK_FOLDER", Path(tempfile.gettempdir()) / "workbench-benchmarks"))
ROUNDS = int(os.environ.get("ROUNDS", 3))
DEVICE = os.environ.get("DEVICE", "cpu")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")} | {
    "TQDM_DISABLE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONWARNINGS": "ignore",
}


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss starts from the parent's peak
        return next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def timed(work: Callable[[], Any], repeats: int = 1) -> float:
    """The median, in seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def call(job: Callable[..., dict], contender: str, *arguments: Any) -> dict:
    """Run `job(contender, *arguments)` in a new process. Adds its peak memory and whole running time."""
    python = sys.executable if contender.startswith("workbench") else PEERS
    command = [python, sys.argv[0], "--job", json.dumps([job.__name__, contender, *arguments])]
    started = time.perf_counter()
    done = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contender} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"process": time.perf_counter() - started}


def compare(job: Callable[..., dict], contenders: Iterable[str], *arguments: Any) -> dict[str, dict]:
    """Each contender's median of every number over the rounds, and its last value of anything else."""
    runs: dict[str, list[dict]] = {contender: [] for contender in contenders}
    for _ in range(ROUNDS):
        for contender, results in runs.items():
            results.append(call(job, contender, *arguments))
    return {
        contender: {
            key: statistics.median(run[key] for run in results) if isinstance(value, int | float) else value
            for key, value in results[-1].items()
        }
        for contender, results in runs.items()
    }


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """Processes that are started meanwhile may use one core only, and size their thread pools by that."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run(jobs: dict[str, Any], cpu: Sequence[Callable[[], None]], cuda: Sequence[Callable[[], None]] = ()) -> None:
    """A script's entry point: the sections named on the command line or all for DEVICE, or one job for `call`."""
    sections = {section.__name__: section for section in (cpu if DEVICE == "cpu" else cuda)}
    WORK.mkdir(parents=True, exist_ok=True)
    if sys.argv[1:2] == ["--job"]:
        name, *arguments = json.loads(sys.argv[2])
        print("\n" + json.dumps(jobs[name](*arguments) | {"megabytes": peak_megabytes()}))
        return
    for name in sys.argv[1:] or sections:
        sections[name]()
