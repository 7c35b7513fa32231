"""The quick checks of a graph that everything else relies on. Unlike onnx's checker, they allow unknown operators."""

import functools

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
    graphs = [model.graph]
    while graphs:
        graph = graphs.pop()
        names = [entry.name for part in (graph.input, graph.output, graph.initializer, graph.node) for entry in part]
        for node in graph.node:
            names += (node.op_type, node.domain, *node.input, *node.output, *(given.name for given in node.attribute))
        if bytes in map(type, names):
            raise ValueError("a name in it is not UTF-8")
        for node in graph.node:
            nested = [given.g for given in node.attribute if given.type == given.GRAPH]
            graphs += nested
            is_simple = not nested and node.op_type != "Constant"  # whose weight may be large or external
            if is_simple and not node.domain and _is_current(node.op_type, opset):
                onnx.checker.check_node(node, context)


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
