"""From a plain graph and the runtime options to tuned sessions, by way of the cache."""

import functools
import hashlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.runtime.cache import cached_folder
from workbench.runtime.files import read_json, write_json
from workbench.runtime.options import Runtime
from workbench.runtime.session import RUNTIME_VERSION, Session

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass
class Plain:
    """A graph in standard operators, what its user needs to know about it, and typical feeds for int8."""

    model: "ir.Model"
    notes: dict[str, Any] = field(default_factory=dict)
    calibration: Callable[[], Sequence[dict[str, Any]]] = list


class Tuned:
    """The optimized form of `build()`. With a `key` it is cached, and `build` runs only on a miss.

    A graph that came from memory has no key, and leaves nothing on disk.
    """

    def __init__(self, key: Any, build: Callable[[], Plain], runtime: Runtime) -> None:
        self.runtime = runtime
        self._sessions: dict[int, Session] = {}
        self._lock = threading.Lock()
        if key is None:
            self._folder = Path(tempfile.mkdtemp(prefix="workbench-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            _tune(build(), runtime, self._folder)
        else:
            options = [runtime.on_cuda, runtime.precision, runtime.optimization, RUNTIME_VERSION, _code_version()]
            self._folder = cached_folder([key, options], lambda folder: _tune(build(), runtime, folder))
        self.notes: dict[str, Any] = read_json(self._folder / "notes.json")
        self._version = self._current_version()

    def _current_version(self) -> int | None:
        try:
            return (self._folder / "model.onnx").stat().st_mtime_ns
        except OSError:
            return None

    def session(self, threads: int | None = None) -> Session:
        threads = threads or self.runtime.threads
        with self._lock:
            if threads not in self._sessions:
                if self._sessions and self._current_version() != self._version:  # the cache has moved on
                    return next(iter(self._sessions.values()))
                self._sessions[threads] = Session(self._folder / "model.onnx", replace(self.runtime, threads=threads))
            return self._sessions[threads]


def _tune(plain: Plain, runtime: Runtime, folder: Path) -> list[Path]:
    from workbench.models.onnx_writer import write_onnx
    from workbench.optimizer.editor import Settings
    from workbench.optimizer.loop import rewrite
    from workbench.optimizer.rules import CLEANUP, FAMILIES

    families = frozenset({"none": (), "basic": CLEANUP}.get(runtime.optimization, FAMILIES))
    calibration = plain.calibration() if runtime.precision == "int8" else ()
    rewrite(plain.model, Settings(families, "onnxruntime", runtime.device, runtime.precision, calibration=calibration))
    write_onnx(plain.model, folder / "model.onnx", external=True)
    write_json(folder / "notes.json", plain.notes)
    return plain.model.meta.get("data_files", [])


@functools.cache
def _code_version() -> str:
    """Changes with any edit to the library, so that a graph is never older than the code that reads it."""
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.glob("*/**/*.py") if path.parent.name != "views")
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
