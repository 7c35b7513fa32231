"""Reading an ONNX model into onnx-ir, with its large weights left on disk."""

import math
import mmap
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from workbench.models import wire
from workbench.models.onnx_checks import check_constants, check_nodes, check_structure
from workbench.models.source import HubRepository, Source, open_source
from workbench.models.stored import Store, StoredTensor

LAZY_BYTES = 4096  # smaller weights are read at once
MAX_DENSE_ELEMENTS = 1 << 28
HIDDEN_TYPE = "workbench.hidden"
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AssertionError,  # onnx-ir's, for numbers that are stored under another type
    DecodeError,
    ir.serde.SerdeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class OnnxFile:
    """The graph `name` of the source's folder, or the source's graph in memory. Each `load` gives a new model."""

    def __init__(self, source: Source, name: str | None = None) -> None:
        self._source, self._name = source, name
        self._path = source.folder.fetch(name) if source.folder and name else None
        self._store = store = Store(self._path or source.content or b"")
        self._data_stores: dict[str, Store] = {}
        with self._explained():
            if store.size == 0:
                raise ValueError("it is empty")
            if self._path is None:
                skeleton, self._places = _without_weights(store.content)
            else:
                with mmap.mmap(store.file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    skeleton, self._places = _without_weights(data)
            self._proto = proto = onnx.ModelProto.FromString(skeleton)
            if not (proto.HasField("graph") and proto.ir_version > 0 and (proto.opset_import or proto.ir_version < 3)):
                raise ValueError("it has no graph, IR version or opset")
            _densify(proto.graph)
            check_nodes(proto)
            _drop_inferable_types(proto.graph)
            _hide_map_types(proto.graph)

    @classmethod
    def of(cls, source: Any, revision: str | None = None, file: str | None = None) -> "OnnxFile":
        """For the calls that take any one graph."""
        return cls.within(open_source(source, revision, file))

    @classmethod
    def within(cls, found: Source) -> "OnnxFile":
        name = found.onnx_file()
        if found.folder is not None and name is None:
            raise FileNotFoundError(
                f"{found.label} has no ONNX file. For an encoder, wb.EmbeddingModel(source).export(folder) makes one."
            )
        return cls(found, name)

    def load(self) -> ir.Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)  # onnx-ir's tensors write their names through to it
        with self._explained():
            model = ir.serde.deserialize_model(proto)
            for index, place in self._places.items():
                stub = proto.graph.initializer[index]
                tensor = StoredTensor(self._store, *place, ir.DataType(stub.data_type), list(stub.dims), stub.name)
                model.graph.initializers[stub.name].const_value = tensor
            self._attach_external_data(model)
            check_structure(model)
        return model

    @contextmanager
    def blamed_if_invalid(self) -> Iterator[None]:
        """onnx's full check is slow, so it runs only once something has gone wrong."""
        try:
            yield
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            ArithmeticError,
            AssertionError,
            ir.serde.SerdeError,
        ):
            model = self.load()
            with self._explained():
                check_constants(model)
                onnx.shape_inference.infer_shapes(self._proto, check_type=True, strict_mode=True)
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            reason = (
                "it is not in protobuf's format" if isinstance(cause, DecodeError) else " ".join(str(cause).split())
            )
            label = self._path or "The source"
            raise ValueError(f"{label} is not a valid ONNX model: {reason[:300].rstrip('.')}.") from None

    def _attach_external_data(self, model: ir.Model) -> None:
        for graph in all_graphs(model):
            for value in graph.initializers.values():
                value.const_value = self._attached(value.const_value)
            for node in graph:
                for given in list(node.attributes.values()):
                    if isinstance(given.value, ir.ExternalTensor):
                        node.attributes[given.name] = ir.AttrTensor(given.name, self._attached(given.value))
        model.meta["source"] = self._store
        model.meta["data_files"] = [store.path for store in self._data_stores.values()]

    def _attached(self, tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        if location not in self._data_stores:
            self._data_stores[location] = Store(_external_file(self._source, self._name, location))
        place = self._data_stores[location], tensor.offset or 0, tensor.length or None
        stored = StoredTensor(*place, tensor.dtype, tensor.shape.numpy(), tensor.name)
        return stored if stored.nbytes > LAZY_BYTES else ir.Tensor(stored.numpy(), stored.dtype, name=tensor.name)


def _without_weights(data: Any) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """The model's bytes less its large weights, and where each of those is, by its index among the initializers."""
    model_parts, places, model_position, index = [], {}, 0, 0
    for graph in wire.find(data, 0, len(data), wire.MODEL_GRAPH):
        parts, position = [], graph.body
        for tensor in wire.find(data, graph.body, graph.end, wire.GRAPH_INITIALIZER):
            is_large = tensor.end - tensor.body > LAZY_BYTES
            found = list(wire.find(data, tensor.body, tensor.end, wire.TENSOR_RAW_DATA)) if is_large else []
            if len(found) == 1:
                raw = found[0]
                stub = data[tensor.body : raw.start] + data[raw.end : tensor.end]
                parts += [data[position : tensor.start], wire.header(wire.GRAPH_INITIALIZER, len(stub)), stub]
                places[index], position = (raw.body, raw.end - raw.body), tensor.end
            index += 1
        body = b"".join([*parts, data[position : graph.end]])
        model_parts += [data[model_position : graph.start], wire.header(wire.MODEL_GRAPH, len(body)), body]
        model_position = graph.end
    return b"".join([*model_parts, data[model_position:]]), places


def _drop_inferable_types(graph: onnx.GraphProto) -> None:
    """They are never trusted, and take a third of the time to load."""
    opaque = [node for node in graph.node if node.domain or node.op_type in ("If", "Loop", "Scan")]
    needed = {name for node in opaque for name in node.output}
    kept = [entry for entry in graph.value_info if entry.name in needed]
    graph.ClearField("value_info")
    graph.value_info.extend(kept)


def _hide_map_types(graph: onnx.GraphProto) -> None:
    """onnx-ir has no maps, which scikit-learn's classifiers give. They travel as opaque types until written."""
    for entry in (*graph.input, *graph.output, *graph.value_info):
        if any(kind.HasField("map_type") for kind in (entry.type, entry.type.sequence_type.elem_type)):
            hidden = onnx.TypeProto.Opaque(domain=HIDDEN_TYPE, name=entry.type.SerializeToString().hex())
            entry.type.CopyFrom(onnx.TypeProto(opaque_type=hidden))


def _densify(main: onnx.GraphProto) -> None:
    """onnx-ir has no sparse tensors. The runtime makes them dense on loading too."""
    graphs, constants = [main], []
    for graph in graphs:  # grows as subgraphs are found
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.type == attribute.GRAPH:
                    graphs.append(attribute.g)
                elif attribute.type == attribute.SPARSE_TENSOR and node.op_type == "Constant":
                    constants.append(attribute)
    found = [each for graph in graphs for each in graph.sparse_initializer] + [each.sparse_tensor for each in constants]
    if sum(abs(math.prod(sparse.dims)) for sparse in found) > MAX_DENSE_ELEMENTS:
        raise ValueError(f"its sparse weights have over {MAX_DENSE_ELEMENTS:,} elements")
    for graph in graphs:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _external_file(source: Source, name: str | None, location: str) -> Path:
    if source.folder is None or name is None:
        raise ValueError(f"its weights are in the file {location!r}; pass the model's path, so that it can be found")
    outside = ValueError(f"its external data {location!r} is outside the model's folder")
    if Path(location).anchor or posixpath.normpath(location.replace("\\", "/")).split("/")[0] == "..":
        raise outside
    relative = posixpath.normpath(posixpath.join(posixpath.dirname(name), location))
    if not source.folder.has(relative):
        raise FileNotFoundError(f"{source.label} keeps its weights in {location!r}, which is missing from its folder.")
    path, model_path = source.folder.fetch(relative), source.folder.fetch(name)
    homes = (model_path.parent.resolve(), model_path.resolve().parent)  # in the hub's cache both files are links
    if not isinstance(source.folder, HubRepository) and not any(map(path.resolve().is_relative_to, homes)):
        raise outside
    return path
