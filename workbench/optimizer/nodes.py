"""Reading a node's settings, wherever its opset keeps them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.stored import StoredTensor

FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
RANDOM = {
    "RandomNormal",
    "RandomUniform",
    "RandomNormalLike",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
    "Dropout",
}
FUNCTIONS = "workbench.fused"  # the domain of the local functions that target="functions" writes
_NESTING = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def base_operator(node: ir.Node) -> str:
    """The layer inside a fused node: Conv for FusedConv and for the function Conv_Relu."""
    return node.op_type.partition("_")[0] if node.domain == FUNCTIONS else node.op_type.removeprefix("Fused")


def layer_attributes(node: ir.Node) -> dict[str, Any]:
    """Those of the layer inside a fused node, without its activation's."""
    return {name: given for name, given in node.attributes.items() if not name.startswith("activation")}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """An initializer that is also a graph input is only a default, so it is no constant."""
    if value is None:
        return None
    if value.const_value is not None:
        return None if value.is_graph_input() else value.const_value
    producer = value.producer()
    return (
        constant_node_tensor(producer) if producer and producer.op_type == "Constant" and not producer.domain else None
    )


def constant_node_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    for name, given in node.attributes.items():
        if name == "value":
            return given.value
        if name.startswith(("value_float", "value_int")):
            return ir.Tensor(np.array(given.value, np.float32 if "float" in name else np.int64))
    return None


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> Any:
    """The one number in a constant, or None."""
    tensor = constant_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def setting(node: ir.Node, name: str, index: int, default: Any = None) -> Any:
    """An attribute that later opsets made input `index`, as a list or number. None if it is computed at run time."""
    if name in node.attributes:
        return attribute(node, name)
    value = operand(node, index)
    if value is None:
        return default
    array = constant(value)
    return None if array is None else array.tolist()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for given in node.attributes.values():
        if given.type in _NESTING:
            found += [given.value] if given.type == ir.AttributeType.GRAPH else given.value
    return found


def counted_nodes(model: ir.Model) -> list[ir.Node]:
    """Those in subgraphs too, but no Constant, which is a weight by another name."""
    return [node for node in model.graph.all_nodes() if node.op_type != "Constant" or node.domain]


def with_nested(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def settings_key(node: ir.Node) -> tuple[Any, ...]:
    """Equal for nodes with equal attributes. For nodes without subgraphs."""
    return tuple(sorted((name, hashable(given.value)) for name, given in node.attributes.items()))


def hashable(content: Any) -> Any:
    if isinstance(content, int | str | bytes):
        return content
    if isinstance(content, tuple | list):
        return tuple(map(hashable, content))
    return tensor_key(content) if hasattr(content, "numpy") else repr(content)  # repr tells 0.0 from -0.0


def tensor_key(tensor: Any, most_bytes: int | None = None) -> tuple[Any, ...]:
    """Equal for equal tensors; with `most_bytes`, for those that start alike."""
    if tensor.dtype == ir.DataType.STRING:
        content: Any = tuple(tensor.numpy().flat)
    elif most_bytes and isinstance(tensor, StoredTensor):
        content = tensor.first_bytes(most_bytes)
    elif most_bytes and tensor.dtype.bitwidth >= 8 and tensor.nbytes > most_bytes:
        content = tensor.numpy().flat[: most_bytes // int(tensor.dtype.itemsize)].tobytes()
    else:
        content = tensor.tobytes()[:most_bytes]
    return tensor.dtype, tensor.shape.dims, content
