"""Writing graphs as formulas: `g.Add(g.MatMul(x, weight), 1.0)`."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench import __version__

OPSET = 24  # the first with TensorScatter, and with an Attention that the runtime runs fast
PORTABLE_OPSET = 20  # for files that leave this library
MICROSOFT = "com.microsoft"
_SHARED_ELEMENTS = 16  # constants up to this size are made once per graph


def new_model(name: str, opset: int = OPSET) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": opset})
    version = 10 if opset <= 22 else 12  # onnx's own default is newer than the runtime accepts
    return ir.Model(graph, ir_version=version, producer_name="onnx-workbench", producer_version=__version__)


class Builder:
    """Appends nodes to a model's graph, under names that are not taken.

    Numbers, lists and arrays become constants: Python's ints as int64, and its floats as `float_type`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.float_type: Any = np.float32
        self.prefix = ""
        self._taken: set[str | None] = set()
        self._counts: Counter[str] = Counter()
        self._shared: dict[Any, ir.Value] = {}
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name, *(value.name for value in node.outputs)))

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self.prefix = self.prefix, f"{name}/"
        try:
            yield
        finally:
            self.prefix = outer

    def input(self, name: str, dtype: Any, shape: Any) -> ir.Value:
        value = ir.val(self.fresh_name(name), _element_type(dtype), None if shape is None else list(shape))
        self.graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, dtype: Any, shape: Any) -> ir.Value:
        if value.producer() is None or value.is_graph_output():
            value = self.op("Identity", value)
        value.name, value.dtype = self.fresh_name(name), _element_type(dtype)
        value.shape = None if shape is None else ir.Shape(shape)
        self.graph.outputs.append(value)
        return value

    def clear_outputs(self) -> None:
        """Their names become free for new ones."""
        for value in dict.fromkeys(self.graph.outputs):
            if value.producer() is not None:
                self.free_name(value)
        self.graph.outputs.clear()

    def free_name(self, value: ir.Value) -> None:
        self._taken.discard(value.name)
        value.name = self.fresh_name(f"{value.name}/inner")

    def constant(self, content: Any, name: str | None = None) -> ir.Value:
        if not hasattr(content, "numpy"):  # not yet a tensor of onnx-ir
            array = np.asarray(content)
            if not isinstance(content, np.ndarray | np.generic) and array.dtype == np.float64:
                array = array.astype(self.float_type if array.size else np.int64)
            if name is None and array.size <= _SHARED_ELEMENTS and array.dtype.kind in "biuf":
                key = (self.graph, array.dtype, array.shape, array.tobytes())
                if key not in self._shared or not self._shared[key].is_initializer():
                    self._shared[key] = self.constant(array, "constant")
                return self._shared[key]
            content = ir.Tensor(array if array.flags.c_contiguous else array.copy())
        value = ir.Value(name=self.fresh_name(name or "constant"), const_value=content)
        self.graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
        """The node's output, or all of them if there are several. Attributes that are None are left out."""
        values = [value if value is None or isinstance(value, ir.Value) else self.constant(value) for value in inputs]
        while values and values[-1] is None:
            values.pop()
        name = self.fresh_name(self.prefix + op_type)
        results = [ir.Value(name=self.fresh_name(f"{name}:{index}")) for index in range(outputs)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.place(ir.node(op_type, values, given, domain=domain, outputs=results, name=name))
        return results[0] if outputs == 1 else results

    def place(self, node: ir.Node) -> None:
        self.model.opset_imports.setdefault(node.domain, 1)
        self.graph.append(node)

    def with_axes(self, op_type: str, value: ir.Value, axes: Sequence[int] | None, **attributes: Any) -> ir.Value:
        """Squeeze, Unsqueeze or a reduction, whose axes moved from an attribute to an input in opset 13 or 18."""
        since = 13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        listed = None if axes is None else [int(axis) for axis in axes]
        if self.opset >= since:
            return self.op(op_type, value, listed, **attributes)
        return self.op(op_type, value, axes=listed, **attributes)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)


def _element_type(dtype: Any) -> ir.DataType:
    return dtype if isinstance(dtype, ir.DataType) else ir.DataType.from_numpy(np.dtype(dtype))
