"""Weights that stay in their file until something reads them."""

import io
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

_COPY_BYTES = 1 << 20


class Store:
    """A file held open, so that it may be moved or deleted, or else bytes in memory."""

    def __init__(self, origin: Path | bytes) -> None:
        self.path = origin if isinstance(origin, Path) else None
        self.content = None if isinstance(origin, Path) else origin
        self._lock = threading.Lock()
        if isinstance(origin, Path):
            self.file = open(origin, "rb")  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            self._stamp = self._current_stamp()
        self.size = self._stamp[0] if self.content is None else len(self.content)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, length: int) -> Any:
        if self.content is not None:
            return memoryview(self.content)[offset : offset + length]
        with self._lock:
            self.file.seek(offset)
            data = self.file.read(length)
        self._check_unchanged()
        return data

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise RuntimeError(f"{self.path} was overwritten while its weights were in use. Load it again.")

    def copy(self, offset: int, length: int, file: IO[bytes]) -> None:
        end = offset + length
        if sys.platform == "linux" and self.content is None and isinstance(file, io.BufferedWriter):
            file.flush()
            after = file.tell() + length
            while offset < end and (sent := os.sendfile(file.fileno(), self.file.fileno(), offset, end - offset)):
                offset += sent
            file.seek(after)
            self._check_unchanged()
        for start in range(offset, end, _COPY_BYTES):
            file.write(self.read(start, min(_COPY_BYTES, end - start)))

    def is_at(self, path: Path) -> bool:
        return self.content is None and path.exists() and os.path.samestat(path.stat(), os.fstat(self.file.fileno()))

    def release(self) -> None:
        """Windows cannot replace a file that is open, so there it moves to memory first."""
        if os.name == "nt":
            self.content = self.read(0, self.size)
            self.file.close()


class StoredTensor(ir.LazyTensor):
    def __init__(
        self, store: Store, offset: int, length: int | None, dtype: ir.DataType, shape: Any, name: Any
    ) -> None:
        super().__init__(self._load, dtype=dtype, shape=ir.Shape(shape), name=name)
        self.store, self._offset = store, offset
        if (
            min(shape, default=0) < 0
            or length not in (None, self.nbytes)
            or not 0 <= offset <= store.size - self.nbytes
        ):
            raise ValueError(f"weight {name!r} claims {self.nbytes:,} bytes, which is not what its file holds")

    def _load(self) -> ir.TensorProtocol:
        if self.dtype.bitwidth < 8:
            proto = onnx.TensorProto(data_type=self.dtype.value, dims=self.shape.numpy(), raw_data=self.tobytes())
            return ir.serde.deserialize_tensor(proto)
        data = np.frombuffer(self.store.read(self._offset, self.nbytes), self.dtype.numpy())
        return ir.Tensor(data.reshape(self.shape.numpy()), self.dtype)

    def first_bytes(self, count: int) -> bytes:
        return bytes(self.store.read(self._offset, min(count, self.nbytes)))

    def tobytes(self) -> bytes:
        return self.first_bytes(self.nbytes)

    def tofile(self, file: IO[bytes]) -> None:
        self.store.copy(self._offset, self.nbytes, file)
