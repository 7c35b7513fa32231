"""What the small integer tensors of shape arithmetic hold, as object arrays of sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer import sizes
from workbench.optimizer.nodes import attribute, setting

MAX_ELEMENTS = 64
TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class Unknown(Exception):
    """The result depends on what a symbol turns out to be."""


def _known(content: Any) -> Any:
    if content is None or any(isinstance(size, str) for size in np.ravel(np.asarray(content, object))):
        raise Unknown
    return content


def _ints(content: np.ndarray) -> np.ndarray:
    return _known(content).astype(np.int64)


def _each(function: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    return lambda node, a, b: np.frompyfunc(function, 2, 1)(a, b)


def _add(a: Any, b: Any) -> Any:
    return a if b == 0 else b if a == 0 else _known(a) + _known(b)


def _subtract(a: Any, b: Any) -> Any:
    return a if b == 0 else 0 if a == b else _known(a) - _known(b)


def _multiply(a: Any, b: Any) -> Any:
    if any(isinstance(size, int) and size < 0 for size in (a, b)):
        return _known(a) * _known(b)
    return sizes.product((a, b))


def _divide(a: Any, b: Any) -> Any:
    result = sizes.quotient(a, _known(b))
    if result is None:
        raise Unknown
    return result


def _equal(a: Any, b: Any) -> bool:
    if a == b or any(isinstance(size, int) and size < 0 for size in (a, b)):  # a size is never negative
        return bool(a == b)
    return bool(_known(a) == _known(b))


def slice_of(start: int, end: int, step: int, length: int) -> slice:
    """ONNX clamps a backward slice's start to the first element, where Python gives nothing."""
    return slice(max(start, -length) if step < 0 else start, end, step)


def _slice(node: ir.Node, data: np.ndarray, *_: Any) -> np.ndarray:
    starts, ends = _known(setting(node, "starts", 1)), _known(setting(node, "ends", 2))
    axes = _known(setting(node, "axes", 3, range(len(starts))))
    steps = _known(setting(node, "steps", 4, [1] * len(starts)))
    index = [slice(None)] * data.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0 and end >= 2**31 - 1:  # the runtime and the standard disagree here
            raise Unknown
        index[axis] = slice_of(start, end, step, data.shape[axis])
    return data[tuple(index)]


def _cast(node: ir.Node, data: np.ndarray) -> np.ndarray:
    if attribute(node, "to") == ir.DataType.BOOL:
        return _ints(data).astype(bool)
    return np.frompyfunc(lambda size: size if isinstance(size, str) else int(size), 1, 1)(data)


# Each takes the node and its inputs' contents. Those that only move elements get their shape from inference.
CONTENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda node, data, *_: data),
    "Transpose": lambda node, data: data.transpose(attribute(node, "perm")),
    "Gather": lambda node, data, indices: np.take(data, _ints(indices), attribute(node, "axis", 0)),
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis", 1)),
    "Where": lambda node, condition, a, b: np.where(_ints(condition), a, b),
    "ReduceProd": lambda node, data: _product(data),
    "Slice": _slice,
    "Cast": _cast,
    "Add": _each(_add),
    "Sub": _each(_subtract),
    "Mul": _each(_multiply),
    "Div": _each(_divide),
    "Equal": _each(_equal),
}


def _product(data: np.ndarray) -> Any:
    result: Any = 1
    for size in data.flat:
        result = _multiply(result, size)
    return result


def content_of(node: ir.Node, inputs: list[Any], dtype: ir.DataType, shape: tuple[Any, ...]) -> np.ndarray | None:
    try:
        content = np.asarray(CONTENTS[node.op_type](node, *inputs), object).reshape(shape)
    except (Unknown, IndexError, ValueError, TypeError):  # the last three: a node that cannot run either
        return None
    limit = 2**31 if dtype == ir.DataType.INT32 else 2**63
    return content if all(isinstance(size, str) or -limit <= size < limit for size in content.flat) else None
