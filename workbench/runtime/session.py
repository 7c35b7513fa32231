"""The one place that talks to ONNX Runtime."""

import contextlib
import ctypes
import functools
import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from workbench.runtime.options import Runtime

RUNTIME_VERSION: str = ort.__version__
_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_WARNINGS, _FATAL_ONLY = 2, 4  # errors reach the caller as exceptions; the log would repeat them as a raw dump
# On the CPU these fused kernels are slower than the operators that they replace, SkipLayerNormalization 8 times.
_SLOW_CPU_FUSIONS = ["SkipLayerNormFusion", "EmbedLayerNormFusion", "BiasGeluFusion"]
# This one waits for the device three times, and hides the shapes that the later fusions need.
_SLOW_CUDA_FUSIONS = ["GatherToSliceFusion"]
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
# Two one-node models, serialized, since a cached model loads without the slow import of onnx.
_INTEGER_PRODUCT = bytes.fromhex(  # y = MatMulInteger(uint8 a, int8 b)
    "08083a3e0a180a01610a0162120179220d4d61744d756c496e74656765721201675a090a016112040a020802"
    "5a090a016212040a02080362090a017912040a02080642040a001011"
)
_IDENTITY = bytes.fromhex(  # y = Identity(float[1] x)
    "08083a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a001011"
)
_INSTALL_CUDA = (
    "It needs an NVIDIA GPU with its driver, and the CUDA and cuDNN libraries: run `pip install '.[cuda]'` in the "
    "checkout. If `pip list` shows both onnxruntime and onnxruntime-gpu, uninstall both and install onnxruntime-gpu."
)


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. `dtype` is None where it is not a tensor that NumPy can hold."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...]


class Session:
    """A graph loaded on one device. `run` may be called from several threads."""

    def __init__(self, model: Path | bytes, runtime: Runtime, rests: bool = False) -> None:
        self.runtime = runtime
        options = ort.SessionOptions()
        options.graph_optimization_level = _LEVELS[runtime.optimization]
        options.intra_op_num_threads = runtime.threads
        options.log_severity_level = _FATAL_ONLY
        options.enable_mem_pattern = False  # it keeps a plan and a block for every input shape that it meets
        if rests:  # its threads stop spinning after each run, and leave the cores to other work
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if runtime.precision == "int8" and _int8_saturates():  # the exact kernels take twice as long
            options.add_session_config_entry("session.x64quantprecision", "1")
        with _clear_errors("load the model"), _quiet() if runtime.on_cuda else contextlib.nullcontext():
            self._session = ort.InferenceSession(
                model,
                options,
                providers=_providers(runtime),
                disabled_optimizers=_SLOW_CUDA_FUSIONS if runtime.on_cuda else _SLOW_CPU_FUSIONS,
                enable_fallback=False,
            )
        if runtime.on_cuda and "CUDAExecutionProvider" not in self._session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start on {runtime.device}. {_INSTALL_CUDA}")
        self.inputs = {port.name: _port(port) for port in self._session.get_inputs()}
        self.outputs = {port.name: _port(port) for port in self._session.get_outputs()}

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        try:
            return self._session.run(outputs, feeds)
        except Exception as error:
            raise _explained("run the model", error) from None

    def binding(self) -> "Binding":
        return Binding(self)


class Buffer:
    """A tensor that stays on the device between runs. On the CPU it is the given array's own memory."""

    def __init__(self, array: np.ndarray, runtime: Runtime) -> None:
        self._host, self.dtype, self.on_cuda = None if runtime.on_cuda else array, array.dtype, runtime.on_cuda
        self.value = ort.OrtValue.ortvalue_from_numpy(array, *_placement(runtime))

    def read(self) -> np.ndarray:
        """On CUDA a copy, which is kept until a run writes to the tensor."""
        if self._host is None:
            self._host = self.value.numpy()
        return self._host

    def flush(self) -> None:
        """After changing what `read` gave."""
        if self.on_cuda:
            self.value.update_inplace(self.read())


class View(NamedTuple):
    """A tensor within a flat buffer."""

    buffer: Buffer
    start: int
    shape: tuple[int, ...]


class Binding:
    """Inputs and outputs tied to a session across runs (I/O binding). For one thread at a time."""

    def __init__(self, session: Session) -> None:
        self._owner = session
        self._io = session._session.io_binding()
        self._inputs: dict[str, Any] = {}  # kept alive: the runtime holds bare pointers
        self._outputs: dict[str, Any] = {}  # in the order in which the runtime lists them
        self._places: dict[str, int] = {}
        self._written: set[Buffer] = set()  # on CUDA

    def feed(self, feeds: Mapping[str, np.ndarray | Buffer | View]) -> None:
        self._inputs.update(feeds)
        for name, tensor in feeds.items():
            if isinstance(tensor, np.ndarray):
                self._io.bind_cpu_input(name, tensor)
            else:
                self._io.bind_input(name, *self._located(tensor))

    def write_to(self, targets: Mapping[str, Buffer | View]) -> None:
        """From now on, these outputs go straight into these tensors."""
        self._outputs.update(targets)
        for name, tensor in targets.items():
            self._io.bind_output(name, *self._located(tensor))
            if self._owner.runtime.on_cuda:
                self._written.add(tensor.buffer if isinstance(tensor, View) else tensor)

    def _located(self, tensor: Buffer | View) -> tuple[Any, ...]:
        buffer, start, shape = tensor if isinstance(tensor, View) else (tensor, 0, tensor.value.shape())
        address = buffer.value.data_ptr() + start * buffer.dtype.itemsize
        return *_placement(self._owner.runtime), buffer.dtype.type, list(shape), address

    def run(self, fetch: Sequence[str]) -> list[np.ndarray]:
        """The outputs in `fetch`, on the host."""
        for name in fetch:
            self._io.bind_output(name, "cpu")  # afresh, since its shape may have changed
            if name not in self._outputs:
                self._places[name], self._outputs[name] = len(self._outputs), None
        for buffer in self._written:
            buffer._host = None
        try:
            self._owner._session.run_with_iobinding(self._io)
        except Exception as error:
            raise _explained("run the model", error) from None
        results = self._io.get_outputs_as_ortvaluevector()
        return [results[self._places[name]].numpy() for name in fetch]


def choose_device(device: str) -> str:
    """The device that a session really gets. The runtime lists CUDA as available even where it cannot start."""
    if device == "cpu":
        return device
    wanted = "cuda" if device == "auto" else device
    problem = _cuda_problem(wanted)
    if problem is None:
        return wanted
    if device == "auto":
        return "cpu"
    raise RuntimeError(f"device={device!r} is not usable: {problem}. {_INSTALL_CUDA}")


@functools.cache
def _cuda_problem(device: str) -> str | None:
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return "this build of ONNX Runtime has no CUDA support"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver was found"
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each library that it misses
            ort.preload_dlls()
            Session(_IDENTITY, Runtime(device)).run({"x": np.zeros(1, np.float32)})
    except (RuntimeError, ValueError, MemoryError):
        return "ONNX Runtime could not start a session on it"
    return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """CUDA's kernels warn through the process's logger, not the session's: ScatterND once for every node."""
    ort.set_default_logger_severity(_FATAL_ONLY)
    try:
        yield
    finally:
        ort.set_default_logger_severity(_WARNINGS)


@functools.cache
def _int8_saturates() -> bool:
    """x86 processors without VNNI add pairs of uint8 × int8 products in 16 bits."""
    feeds = {"a": np.full((16, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    return bool((Session(_INTEGER_PRODUCT, Runtime()).run(feeds)[0] != 64 * 255 * 127).any())


def _placement(runtime: Runtime) -> tuple[str, int]:
    kind, _, index = runtime.device.partition(":")
    return kind, int(index or 0)


def _providers(runtime: Runtime) -> list[Any]:
    if not runtime.on_cuda:
        return ["CPUExecutionProvider"]
    cuda = {
        "device_id": _placement(runtime)[1],
        "use_tf32": 0,  # TF32 keeps 10 bits of a product's factors, and float32 is promised to be exact
        "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm for each new shape
    }
    return [("CUDAExecutionProvider", cuda), "CPUExecutionProvider"]


def _port(port: Any) -> Port:
    element = re.fullmatch(r"tensor\((float|double|float16|bool|string|u?int(?:8|16|32|64))\)", port.type)
    dtype = np.dtype(_NUMPY_NAMES.get(element[1], element[1])) if element else None
    return Port(port.name, dtype, tuple(port.shape or ()))


@contextlib.contextmanager
def _clear_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's exception classes share no other base
        raise _explained(action, error) from None


def _explained(action: str, error: Exception) -> Exception:
    """The runtime's complaint without its status codes, C++ source paths and signatures."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", str(error))
    message = re.sub(r"\S+\.(?:cc|h|cu|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=[\w(!*])", "", message)
    message = re.sub(r"Non-zero status code returned while running |Status Message: |Name:'' ", "", message)
    message = " ".join(message.split())[:600]
    kind = MemoryError if re.search("Failed to allocate|bad_alloc", message) else ValueError
    return kind(f"ONNX Runtime could not {action}: {message}")
