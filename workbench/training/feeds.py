"""Checking a step's arguments against a graph's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.token_graph import table_sizes
from workbench.optimizer.nodes import attribute
from workbench.optimizer.shapes import Inference
from workbench.runtime import checks


class Signature:
    """The inputs of `model` that the user feeds, which is all but the `hidden` ones."""

    def __init__(self, model: ir.Model, hidden: Collection[str]) -> None:
        values = {str(v.name): v for v in model.graph.inputs if v.name not in hidden and not v.is_initializer()}
        facts = Inference(model).infer_all()
        self.names = list(values)
        self.types = {name: (value.dtype or ir.DataType.FLOAT).numpy() for name, value in values.items()}
        self.shapes = {name: facts[value].shape for name, value in values.items()}
        self._declared = {name: value.shape for name, value in values.items()}
        # name -> the number of rows or classes that it picks among, and a value that is allowed besides
        self.ranges: dict[str, tuple[int, int | None]] = {
            name: (rows, None) for name, rows in table_sizes(model.graph, values).items() if name in values
        }
        for node in model.graph:
            if node.op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
                labels: Any = node.inputs[1]
                while (producer := labels.producer()) and producer.op_type in ("Reshape", "Cast", "Identity"):
                    labels = producer.inputs[0]
                classes = (facts[node.inputs[0]].shape or (None, None))[1]
                self.ranges[labels.name] = (
                    classes if isinstance(classes, int) else 2**31,
                    attribute(node, "ignore_index"),
                )
        self._accepted: Any = None  # the last shapes that passed

    def checked(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        feeds = {name: self._typed(name, value) for name, value in given.items()}
        shapes = [array.shape for array in feeds.values()]
        if shapes != self._accepted:
            self._check_shapes(feeds)
            self._accepted = [array.shape for array in feeds.values()]
        return feeds

    def _typed(self, name: str, value: Any) -> np.ndarray:
        try:
            array, dtype = np.asarray(value, order="C"), self.types[name]
        except ValueError:
            raise ValueError(f"The rows of {name} differ in length.") from None
        if array.dtype != dtype and array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            raise TypeError(f"{name} must hold {'numbers' if dtype.kind == 'f' else 'integers'}, not {array.dtype}.")
        if name in self.ranges and array.size:
            count, ignored = self.ranges[name]
            if (array.min() < 0 or array.max() >= count) and (
                wrong := array[((array < 0) | (array >= count)) & (array != ignored)]
            ).size:
                also = "" if ignored is None else f", or {ignored} to ignore"
                raise ValueError(f"{name} holds {wrong[0]}, but must be from 0 to {count - 1:,}{also}.")
        return array.astype(dtype, copy=False)

    def _check_shapes(self, feeds: dict[str, np.ndarray]) -> None:
        sizes: dict[str, tuple[int, str]] = {}
        for name, array in feeds.items():
            wanted = self.shapes[name]
            if wanted is None:
                continue
            if name == "labels" and array.ndim + 1 == len(wanted) and wanted[-1] == 1:
                array = feeds[name] = array[..., None]
            if array.ndim != len(wanted) or any(
                isinstance(w, int) and w != n for w, n in zip(wanted, array.shape, strict=True)
            ):
                raise ValueError(f"{name} must have the shape {self._declared[name]}, not {list(array.shape)}.")
            if array.size == 0:
                raise ValueError(f"{name} is empty: its shape is {list(array.shape)}.")
            for symbol, size in zip(wanted, array.shape, strict=True):
                if isinstance(symbol, str) and sizes.setdefault(symbol, (size, name))[0] != size:
                    other = sizes[symbol][1]
                    raise ValueError(
                        f"{name} is {list(array.shape)}, which does not go with {other}, {list(feeds[other].shape)}."
                    )


def arranged(names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments by position, by name, or in one dict."""
    if len(positional) == 1 and not named and isinstance(positional[0], Mapping):
        named, positional = positional[0], []
    given = dict(zip(names, positional, strict=False))
    if not named and len(positional) == len(names):
        return given
    for name in (name for name in named if name not in names or name in given):
        raise TypeError(f"{name!r} is not an input, or is given twice. The inputs are {checks.listing(names, 20)}.")
    given |= named
    if len(positional) > len(names) or len(given) < len(names):
        raise TypeError(f"A step takes {checks.listing(names, 20)}, but got {len(positional) + len(named)} of them.")
    return {name: given[name] for name in names}
