"""A model on its way to a worker, which may not share this disk."""

import io
import pickle
import tempfile
from pathlib import Path
from typing import Any

from workbench.models.source import Folder, Source


class ModelParcel:
    """`model` pickles as its recipe. A worker gives it one thread unless its options ask for more."""

    def __init__(self, model: Any, source: Source, with_files: bool) -> None:
        self._kind, state = type(model), model.__getstate__()
        state["_runtime_options"] = {
            **state["_runtime_options"],
            "threads": state["_runtime_options"].get("threads") or 1,
        }
        self._folder = folder = source.folder if type(source.folder) is Folder else None  # a hub's files are anywhere
        self._files: dict[str, bytes] | None = None
        if folder is not None and not folder.is_unchanged():
            raise RuntimeError(f"{source.label} has changed since it was loaded. Load it again.")
        if folder is not None and with_files:
            from workbench.models.onnx_reader import OnnxFile

            for name in [name for name in folder.used if name == source.file or name.endswith(".onnx")]:
                OnnxFile(source, name).load()  # finds its external data
            self._files = {name: folder.fetch(name).read_bytes() for name in folder.used}
        recipe = io.BytesIO()
        pickler = pickle.Pickler(recipe)
        pickler.persistent_id = lambda item: "folder" if folder and item is folder else None  # type: ignore[method-assign, assignment]
        pickler.dump(state)
        self._recipe = recipe.getvalue()

    def open(self) -> Any:
        folder, scratch = self._folder, None
        if self._files is not None:
            scratch = tempfile.TemporaryDirectory(prefix="workbench-", ignore_cleanup_errors=True)
            folder = Folder(Path(scratch.name))
            for name, content in self._files.items():
                (folder.root / name).parent.mkdir(parents=True, exist_ok=True)
                (folder.root / name).write_bytes(content)
        elif folder is not None and not folder.is_unchanged():
            return None
        unpickler = pickle.Unpickler(io.BytesIO(self._recipe))
        unpickler.persistent_load = lambda _: folder  # type: ignore[method-assign, assignment]
        model = object.__new__(self._kind)
        model.__setstate__(unpickler.load() | {"_scratch": scratch})  # the files last as long as the model
        return model
