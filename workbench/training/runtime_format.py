"""The checkpoint of ONNX Runtime's training package: a flatbuffer. Fields go by their place in its schema.

That format has no room for the current learning rate, the schedule or the random state, so they travel in one more
string property, which that package carries along unread.
"""

import json
import struct
from collections.abc import Iterable
from typing import Any

import flatbuffers
import numpy as np
import onnx

from workbench.training.contents import Arrays, Progress, Stored

IDENTIFIER, VERSION = b"ODTC", 2
SETTINGS_PROPERTY = "workbench.progress"
MAX_BYTES = 2**31 - 2**24


class _Table:
    """flatbuffers' own reader checks no bounds, and would give a file that is cut short as shorter strings."""

    def __init__(self, data: bytes, position: int, allowance: list[int] | None = None) -> None:
        self.data, self.position = data, position
        self._allowance = allowance or [8 * len(data)]  # of all tables: they may share content, but not without end

    def _number(self, kind: str, position: int) -> Any:
        if not 0 <= position <= len(self.data) - struct.calcsize(kind):
            raise ValueError("an offset points outside the file")
        return struct.unpack_from("<" + kind, self.data, position)[0]

    def _field(self, slot: int) -> int | None:
        layout = self.position - self._number("i", self.position)
        offset = self._number("H", layout + 4 + 2 * slot) if 4 + 2 * slot < self._number("H", layout) else 0
        return self.position + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + self._number("I", position)

    def number(self, slot: int, kind: str) -> Any:
        position = self._field(slot)
        return 0 if position is None else self._number(kind, position)

    def _vector(self, slot: int, item_size: int) -> range:
        if (position := self._field(slot)) is None:
            return range(0)
        start = self._follow(position) + 4
        end = start + self._number("I", start - 4) * item_size
        self._allowance[0] -= end - start
        if end > len(self.data) or self._allowance[0] < 0:
            raise ValueError("its lists claim more than the file holds")
        return range(start, end, item_size)

    def raw(self, slot: int, item_size: int = 1) -> memoryview:
        span = self._vector(slot, item_size)
        return memoryview(self.data)[span.start : span.stop]

    def text(self, slot: int) -> str:
        return str(self.raw(slot), "utf-8")

    def table(self, slot: int) -> "_Table | None":
        position = self._field(slot)
        return None if position is None else _Table(self.data, self._follow(position), self._allowance)

    def tables(self, slot: int) -> list["_Table"]:
        return [_Table(self.data, self._follow(position), self._allowance) for position in self._vector(slot, 4)]

    def tensors(self, slot: int) -> Arrays:
        return {
            each.text(0): np.frombuffer(each.raw(4), onnx.helper.tensor_dtype_to_np_dtype(each.number(3, "i"))).reshape(
                np.frombuffer(each.raw(2, 8), "<i8")
            )
            for each in self.tables(slot)
        }


def read(data: bytes) -> tuple[Stored, dict[str, Any]]:
    root = _Table(data, int.from_bytes(data[:4], "little"))
    module, bag = root.table(1), root.table(3)
    if root.number(0, "i") not in (1, VERSION) or module is None:
        raise ValueError(f"its version is {root.number(0, 'i')}, or it has no parameters")
    if module.number(2, "?") or module.number(3, "?"):
        raise ValueError("it is nominal, or keeps its weights in another file")
    properties: dict[str, Any] = {}
    for slot, kind in enumerate("qfs") if bag else ():
        for each in bag.tables(slot) if bag else ():
            properties[each.text(0)] = each.text(1) if kind == "s" else each.number(1, kind)
    trainable = module.tensors(0)
    stored, ours = (
        Stored(trainable | module.tensors(1), list(trainable)),
        json.loads(properties.pop(SETTINGS_PROPERTY, "{}")),
    )
    for group in root.tables(2)[:1]:
        states = {state.text(0): state.tensors(1) for state in group.tables(3)}
        kinds = [kind for kind in ("momentum0", "momentum1") if any(kind in state for state in states.values())]
        settings = {"step": group.number(1, "q"), "learning_rate": group.number(2, "f")}
        settings |= ours if ours.get("step") == settings["step"] else {}  # unless that package has trained on since
        stored.saved_progress = Progress(
            settings, [{name: state[kind] for name, state in states.items()} for kind in kinds]
        )
    return stored, properties


class _Writer:
    def __init__(self, size: int) -> None:
        self.builder = flatbuffers.Builder(size)
        self.text = self.builder.CreateString

    def table(self, *fields: Any) -> int:
        """Each field is an offset, None, or a (type, number) pair."""
        self.builder.StartObject(len(fields))
        for slot, given in enumerate(fields):
            if isinstance(given, tuple):
                getattr(self.builder, f"Prepend{given[0]}Slot")(slot, given[1], 0)
            elif given is not None:
                self.builder.PrependUOffsetTRelativeSlot(slot, given, 0)
        return self.builder.EndObject()

    def vector(self, tables: Iterable[int]) -> int:
        offsets = list(tables)
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def tensors(self, arrays: Arrays) -> int:
        def tensor(name: str, array: np.ndarray) -> int:
            dims, kind = (
                self.builder.CreateNumpyVector(np.array(array.shape, "<i8")),
                onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            )
            return self.table(
                self.text(name), self.text(""), dims, ("Int32", kind), self.builder.CreateByteVector(array.tobytes())
            )

        return self.vector(tensor(name, arrays[name]) for name in sorted(arrays))


def to_bytes(stored: Stored, properties: dict[str, Any]) -> bytes:
    progress, groups = stored.saved_progress, []
    size = sum(
        array.nbytes + 512
        for arrays in (stored.arrays, *(progress.moments if progress else ()))
        for array in arrays.values()
    )
    if size > MAX_BYTES:
        raise ValueError("ONNX Runtime's checkpoint format holds at most 2 GB. Use format='safetensors'.")
    w, trainable = _Writer(size + 1024), set(stored.trainable)
    module = w.table(
        *(w.tensors({n: a for n, a in stored.arrays.items() if (n in trainable) == trains}) for trains in (True, False))
    )
    if progress is not None:
        settings, moments = progress.settings, progress.moments
        states = w.vector(
            w.table(w.text(name), w.tensors({f"momentum{index}": arrays[name] for index, arrays in enumerate(moments)}))
            for name in sorted(moments[0] if moments else ())
        )
        first_rate = settings["schedule"][2] if settings.get("schedule") else settings["learning_rate"]
        groups.append(w.table(w.text("group0"), ("Int64", settings["step"]), ("Float32", first_rate), states))
        properties = properties | {SETTINGS_PROPERTY: json.dumps(settings)}
    lists = [
        w.vector(
            w.table(
                w.text(name),
                w.text(value) if kind is str else (stored_as, value if kind is int else float(np.float32(value))),
            )
            for name, value in sorted(properties.items())
            if isinstance(value, kind)
        )
        for kind, stored_as in ((int, "Int64"), (float, "Float32"), (str, None))
    ]
    w.builder.Finish(w.table(("Int32", VERSION), module, w.vector(groups), w.table(*lists)), file_identifier=IDENTIFIER)
    return w.builder.Output()
