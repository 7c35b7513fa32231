"""Checkpoints as safetensors files. docs/training.md gives the layout."""

import json
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from workbench.runtime.files import reserve
from workbench.training.contents import Arrays, Progress, Stored

FORMAT_KEY, FORMAT_VERSION = "workbench.checkpoint", 1
_TYPE_NAMES = {"float16": "F16", "float32": "F32", "float64": "F64", "int32": "I32", "int64": "I64", "bool": "BOOL"}


def write(stored: Stored, properties: dict[str, Any], file: IO[bytes]) -> None:
    """Straight from the session's buffers. safetensors' own writer copies everything twice."""
    progress, groups = stored.saved_progress, {"parameter": stored.arrays}
    header = {
        "version": FORMAT_VERSION,
        "order": list(stored.arrays),
        "trainable": stored.trainable,
        "properties": properties,
    }
    if progress is not None:
        header |= {"progress": progress.settings, "moments": len(progress.moments)}
        groups |= {f"moment{index}": arrays for index, arrays in enumerate(progress.moments)} | {
            "gradient": progress.gradients
        }
    tensors = {f"{kind}/{name}": array for kind, arrays in groups.items() for name, array in arrays.items()}
    index: dict[str, Any] = {"__metadata__": {FORMAT_KEY: json.dumps(header)}}
    end = 0
    for name, array in tensors.items():
        index[name] = {
            "dtype": _TYPE_NAMES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [end, end := end + array.nbytes],
        }
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    reserve(file, 8 + len(text) + end)
    file.write(len(text).to_bytes(8, "little") + text)
    for array in tensors.values():
        file.write(np.ascontiguousarray(array).data)


def _safetensors(source: Path | bytes, file: IO[bytes]) -> tuple[Arrays, dict[str, str]]:
    """The tensors and the metadata. A file is read in one piece, which is twice as fast as tensor by tensor."""
    tensors = safetensors.numpy.load(source) if isinstance(source, bytes) else {}
    if isinstance(source, Path):
        safetensors.safe_open(source, "numpy")  # checks the header against the file
    file.seek(0)
    index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata = index.pop("__metadata__", None) or {}
    if isinstance(source, Path) and FORMAT_KEY in metadata:
        data, types = np.fromfile(file, np.uint8), {short: name for name, short in _TYPE_NAMES.items()}
        for name, entry in index.items():
            tensors[name] = data[slice(*entry["data_offsets"])].view(types[entry["dtype"]]).reshape(entry["shape"])
    return tensors, metadata


def read(source: Path | bytes, file: IO[bytes]) -> tuple[Stored, dict[str, Any]]:
    tensors, metadata = _safetensors(source, file)
    if FORMAT_KEY not in metadata:
        raise ValueError("it holds tensors, but no training checkpoint")
    header = json.loads(metadata[FORMAT_KEY])
    if header["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {header['version']}, which needs a newer release of Workbench")

    def group(kind: str) -> Arrays:
        return {name: tensors[f"{kind}/{name}"] for name in header["order"] if f"{kind}/{name}" in tensors}

    stored = Stored({name: tensors[f"parameter/{name}"] for name in header["order"]}, list(header["trainable"]))
    if "progress" in header:
        moments = [group(f"moment{index}") for index in range(min(header["moments"], 2))]
        stored.saved_progress = Progress(header["progress"], moments, group("gradient"))
    return stored, header["properties"]
