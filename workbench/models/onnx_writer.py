"""Writing an onnx-ir model, one weight in memory at a time."""

import io
import tempfile
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir

from workbench.models import wire
from workbench.models.onnx_reader import HIDDEN_TYPE, LAZY_BYTES
from workbench.models.stored import StoredTensor
from workbench.runtime.files import PathLike, atomic_write, reserve
from workbench.runtime.options import Runtime
from workbench.runtime.session import Session

PROTOBUF_LIMIT = 2**31 - 2**20
_ALIGNMENT = 4096  # lets the runtime map each weight straight from the file

Weights = list[tuple[onnx.TensorProto, Any]]


def write_onnx(model: ir.Model, path: PathLike, external: bool = False) -> None:
    """Weights go beside the file, in `<name>.data`, if `external` is set or protobuf's 2 GB would not hold them."""
    path = Path(path).expanduser()
    proto, weights = _skeleton(model)
    data_path = path.with_name(path.name + ".data")
    while any(data_path.resolve() == used.resolve() for used in model.meta.get("data_files", ())):
        data_path = data_path.with_name(data_path.name + "_")  # the source still needs its own
    source = model.meta.get("source")
    replaces_source = source is not None and source.is_at(path)
    if source is not None and replaces_source:
        source.release()
    with atomic_write(path, durable=replaces_source) as file:  # any other can be made again
        if not weights or not (external or _size(proto, weights) > PROTOBUF_LIMIT):
            _write_inline(proto, weights, file)
            return
        with atomic_write(data_path) as data:
            for stub, tensor in weights:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                stub.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", data_path.name), ("offset", data.tell()), ("length", tensor.nbytes)):
                    stub.external_data.add(key=key, value=str(value))
                _write_tensor(tensor, data)
            file.write(proto.SerializeToString())
            file.flush()  # a full disk shows before either file is replaced


def load_session(model: ir.Model, runtime: Runtime, rests: bool = False) -> Session:
    """A session for a graph in memory, as it is."""
    proto, weights = _skeleton(model)
    if _size(proto, weights) < PROTOBUF_LIMIT // 8:
        buffer = io.BytesIO()
        _write_inline(proto, weights, buffer)
        return Session(buffer.getvalue(), runtime, rests)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_onnx(model, Path(folder) / "model.onnx", external=True)
        return Session(Path(folder) / "model.onnx", runtime, rests)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto, weights = _skeleton(model)
    for stub, tensor in weights:
        stub.raw_data = tensor.tobytes()
    return proto


def _skeleton(model: ir.Model) -> tuple[onnx.ModelProto, Weights]:
    """The model's proto with its large weights empty, and each of those beside the tensor that belongs in it."""
    large: dict[ir.Value, Any] = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes > LAZY_BYTES
    }
    try:
        for value, tensor in large.items():
            value.const_value = ir.ExternalTensor("", 0, 0, tensor.dtype, shape=tensor.shape, name=value.name or "")
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError:
        label = getattr(model.meta.get("source"), "path", None) or "The source"
        raise ValueError(f"{label} is not a valid ONNX model: some of its text or fields are damaged.") from None
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    for entry in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if entry.type.opaque_type.domain == HIDDEN_TYPE:
            entry.type.ParseFromString(bytes.fromhex(entry.type.opaque_type.name))
    by_name = {value.name: tensor for value, tensor in large.items()}
    weights = [(stub, by_name[stub.name]) for stub in proto.graph.initializer if stub.name in by_name]
    for stub, _ in weights:
        stub.ClearField("external_data")
        stub.ClearField("data_location")
    return proto, weights


def _size(proto: onnx.ModelProto, weights: Weights) -> int:
    return proto.ByteSize() + sum(tensor.nbytes + 16 for _, tensor in weights)


def _write_inline(proto: onnx.ModelProto, weights: Weights, file: IO[bytes]) -> None:
    by_name = {stub.name: tensor for stub, tensor in weights}
    records = []
    for stub in proto.graph.initializer:
        tensor, head = by_name.get(stub.name), stub.SerializeToString()
        size = 0 if tensor is None else tensor.nbytes
        head += wire.header(wire.TENSOR_RAW_DATA, size) if size else b""
        records.append((wire.header(wire.GRAPH_INITIALIZER, len(head) + size) + head, tensor, size))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(head) + size for head, _, size in records)
    opening = proto.SerializeToString() + wire.header(wire.MODEL_GRAPH, length)
    reserve(file, len(opening) + length)
    file.write(opening + graph)
    for head, tensor, size in records:
        file.write(head)
        if size:
            _write_tensor(tensor, file)


def _write_tensor(tensor: Any, file: IO[bytes]) -> None:
    if isinstance(tensor, StoredTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
