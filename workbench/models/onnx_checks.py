"""The quick checks of a graph that everything else relies on. Unlike onnx's checker, they allow unknown operators."""

import functools
from collections.abc import Iterable

import onnx
import onnx_ir as ir


def check_nodes(model: onnx.ModelProto) -> None:
    """Each standard node has the inputs and attributes that its operator asks for."""
    opsets = {entry.domain: entry.version for entry in model.opset_import} or {"": 1}
    opset = opsets.get("", opsets.get("ai.onnx", 0))
    if not 0 <= opset < 1000:
        raise ValueError(f"its opset is {opset}")
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    for function in model.functions:
        _check_names([function.name, function.domain, *function.input, *function.output], function.node)
    graphs = [model.graph]
    while graphs:
        graph = graphs.pop()
        _check_names([entry.name for entry in (*graph.input, *graph.output, *graph.initializer)], graph.node)
        for node in graph.node:
            nested = [given.g for given in node.attribute if given.type == given.GRAPH]
            graphs += nested
            is_simple = not nested and node.op_type != "Constant"  # whose weight may be large or external
            if is_simple and not node.domain and _is_current(node.op_type, opset):
                onnx.checker.check_node(node, context)


def _check_names(names: list[str], nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        names += (node.name, node.op_type, node.domain, *node.input, *node.output)
        names += (given.name for given in node.attribute)
    if bytes in map(type, names):
        raise ValueError("a name in it is not UTF-8")


@functools.cache
def _is_current(op_type: str, opset: int) -> bool:
    known = 0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset)
    return known and not onnx.defs.get_schema(op_type, opset).deprecated


def check_structure(model: ir.Model) -> None:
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
            _check_filled(value.const_value)
    if not in_order:
        try:
            model.graph.sort()
        except ValueError:
            raise ValueError("its graph has a cycle") from None


def check_constants(model: ir.Model) -> None:
    """Too slow for every load: an exported graph has hundreds."""
    for node in model.graph.all_nodes():
        if node.op_type == "Constant" and not node.domain and "value" in node.attributes:
            _check_filled(node.attributes["value"].as_tensor())


def _check_filled(tensor: object) -> None:
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        tensor.numpy()  # raises where the data do not fill the shape


def _check_defined(value: ir.Value) -> None:
    if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
        raise ValueError(f"nothing produces the value {value.name!r}")
