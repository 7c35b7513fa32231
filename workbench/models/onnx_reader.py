"""Reading an ONNX model into onnx-ir, with its large weights left on disk."""

import math
import mmap
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from workbench.models import wire
from workbench.models.source import HubRepository, Source
from workbench.models.stored import Store, StoredTensor

LAZY_BYTES = 4096  # smaller weights are read at once
MAX_DENSE_ELEMENTS = 1 << 28


def read_onnx(source: Source, name: str | None = None) -> ir.Model:
    """The graph `name` of the source's folder, or the source's graph in memory."""
    path = source.folder.fetch(name) if source.folder and name else None
    store = Store(path or source.content or b"")
    try:
        if store.size == 0:
            raise ValueError("it is empty")
        if path is None:
            skeleton, places = _without_weights(store.content)
        else:
            with mmap.mmap(store.file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                skeleton, places = _without_weights(data)
        proto = onnx.ModelProto.FromString(skeleton)
        if not (proto.HasField("graph") and proto.ir_version > 0 and (proto.opset_import or proto.ir_version < 3)):
            raise ValueError("it has no graph, IR version or opset")
        _densify(proto.graph)
        model = ir.serde.deserialize_model(proto)
        for index, (offset, length) in places.items():
            stub = proto.graph.initializer[index]
            tensor = StoredTensor(store, offset, length, ir.DataType(stub.data_type), list(stub.dims), stub.name)
            model.graph.initializers[stub.name].const_value = tensor
        _attach_external_data(model, source, name)
        _check_structure(model)
    except (ValueError, TypeError, KeyError, DecodeError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = "it is not in protobuf's format" if isinstance(cause, DecodeError) else str(cause)[:300]
        raise ValueError(f"{path or 'The source'} is not a valid ONNX model: {reason.rstrip('.')}.") from None
    return model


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


def _densify(graph: onnx.GraphProto) -> None:
    """onnx-ir has no sparse tensors. The runtime makes them dense on loading too."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                _densify(attribute.g)
            elif attribute.type == attribute.SPARSE_TENSOR and node.op_type == "Constant":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if math.prod(sparse.dims) > MAX_DENSE_ELEMENTS:
        raise ValueError(f"sparse weight {sparse.values.name!r} has over {MAX_DENSE_ELEMENTS:,} elements")
    values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def _attach_external_data(model: ir.Model, source: Source, name: str | None) -> None:
    stores: dict[str, Store] = {}

    def attached(tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = str(tensor.location)
        if location not in stores:
            stores[location] = Store(_external_file(source, name, location))
        place = stores[location], tensor.offset or 0, tensor.length or None
        stored = StoredTensor(*place, tensor.dtype, tensor.shape.numpy(), tensor.name)
        return stored if stored.nbytes > LAZY_BYTES else ir.Tensor(stored.numpy(), stored.dtype, name=tensor.name)

    for graph in all_graphs(model):
        for value in graph.initializers.values():
            value.const_value = attached(value.const_value)
        for node in graph:
            for attribute in list(node.attributes.values()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[attribute.name] = ir.AttrTensor(attribute.name, attached(attribute.value))
    model.meta["data_files"] = [store.path for store in stores.values()]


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


def _check_structure(model: ir.Model) -> None:
    """Every value is defined, and nodes come after those that they read."""
    seen: set[ir.Node] = set()
    in_order = True
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None:
                _check_defined(value)
                in_order &= value.producer() is None or value.producer() in seen
        seen.add(node)
    for graph in model.graphs():
        for value in graph.outputs:
            _check_defined(value)
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value.numpy()  # raises where the data do not fill the shape
    if not in_order:
        try:
            model.graph.sort()
        except ValueError:
            raise ValueError("its graph has a cycle") from None


def _check_defined(value: ir.Value) -> None:
    if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
        raise ValueError(f"nothing produces the value {value.name!r}")
