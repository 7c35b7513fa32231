"""A layer and its activation become one node: a kernel of the runtime, or a local function."""

from typing import Any, NamedTuple

import onnx_ir as ir

from workbench.models.builder import MICROSOFT
from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.nodes import FUNCTIONS, attribute, attributes, constant_tensor, operands, setting, settings_key
from workbench.optimizer.patterns import either_order, match_swish

PLAIN = ["Relu", "Tanh", "Sigmoid", "Softplus", "Swish", "Neg", "Sqrt", "Exp", "Log", "Erf"]
PLAIN += ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]
_NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS"))
# (device, layer) -> the activations that its fused kernel takes, in float32
_KERNELS = {
    ("cpu", "Conv"): ("Relu", "Relu6", "Tanh", "Sigmoid"),
    ("cpu", "Gemm"): ("Relu", "Tanh", "Sigmoid", "Softplus"),
    ("cuda", "Conv"): ("Relu",),
}


class Part(NamedTuple):
    name: str
    nodes: tuple[ir.Node, ...]


@rule("activations", *PLAIN, "Clip", "Mul")
def activation(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, function = _activation_at(node, edit)
    layer = function and _layer_before(x, edit)
    if not layer:
        return None
    if edit.is_visible(x) or len(x.uses()) > len(function.nodes):
        if any(match_swish(edit, reader.outputs[0]) for reader in node.outputs[0].consumers()):
            return None  # this Sigmoid is half of a Swish
        raise Decline("something else reads the layer's result before the activation", *layer.nodes, *function.nodes)
    if edit.settings.target == "functions":
        return _as_function(layer, function, edit)
    return _as_kernel(layer, function, edit)


def _activation_at(node: Any, edit: Editor) -> tuple[Any, Any]:
    if node.op_type == "Mul":
        x = match_swish(edit, node.outputs[0])
        return x, x and Part("Swish", (node.inputs[node.inputs[0] is x].producer(), node))
    if node.op_type == "Clip":
        is_relu6 = setting(node, "min", 1) in (0, [0]) and setting(node, "max", 2) in (6, [6])
        return node.inputs[0], is_relu6 and Part("Relu6", (node,))
    return node.inputs[0], Part(node.op_type, (node,))


def _layer_before(x: ir.Value, edit: Editor) -> Part | None:
    node = edit.producer(x, "Conv", "ConvTranspose", "Gemm", *_NORMALIZATIONS)
    if node is not None:
        return None if attribute(node, "training_mode") or len(node.outputs) > 1 else Part(node.op_type, (node,))
    add = edit.producer(x, "Add")
    choices = [edit.sole_producer(left, "MatMul") for left, bias in either_order(add) if _is_weight(bias)]
    for product in choices if add else [edit.producer(x, "MatMul")]:
        if product is not None and edit.rank(product.inputs[1]) == 2:
            return Part("Dense", (product, add)) if add else Part("MatMul", (product,))
    return None


def _is_weight(value: ir.Value) -> bool:
    return value.is_initializer() or constant_tensor(value) is not None


def _as_kernel(layer: Part, function: Part, edit: Editor) -> ir.Value:
    first, device = layer.nodes[0], edit.settings.device.partition(":")[0]
    kind = "Gemm" if layer.name == "MatMul" and edit.rank(first.inputs[0]) == 2 else layer.name
    if function.name not in _KERNELS.get((device, kind), ()) or edit.dtype(first.inputs[1]) != ir.DataType.FLOAT:
        raise Decline(f"the runtime has no {device} kernel for this pair and type", *layer.nodes, *function.nodes)
    chosen = {"activation": "Clip", "activation_params": [0.0, 6.0]} if function.name == "Relu6" else {}
    settings: dict[str, Any] = attributes(first) | {"activation": function.name} | chosen
    return edit.op(f"Fused{kind}", *first.inputs, domain=MICROSOFT, **settings)


def _as_function(layer: Part, function: Part, edit: Editor) -> ir.Value:
    """The layer's attributes stay on the call, so that layers of one kind share one definition."""
    nodes, first = layer.nodes + function.nodes, layer.nodes[0]
    inner = [node.outputs[0] for node in nodes]
    inputs = [value for node in nodes for value in operands(node) if value not in inner]
    wiring = tuple(inner.index(value) if value in inner else value is None for node in nodes for value in node.inputs)
    key = (layer.name, function.name, repr(wiring), tuple(sorted(first.attributes)), settings_key(nodes[-1]))
    if key not in edit.memory:
        name = stem = f"{layer.name}_{function.name}"
        while (FUNCTIONS, name, "") in edit.model.functions:
            name = edit.fresh_name(stem)
        edit.model.functions[FUNCTIONS, name, ""] = _definition(name, nodes, edit.opset)
        edit.model.ir_version = max(edit.model.ir_version, 8)
        edit.memory[key] = name
    return edit.op(edit.memory[key], *inputs, domain=FUNCTIONS, **attributes(first))


def _definition(name: str, nodes: tuple[ir.Node, ...], opset: int) -> ir.Function:
    body = ir.Graph([], [], nodes=[], opset_imports={"": opset})
    made: dict[ir.Value | None, ir.Value | None] = {None: None}

    def argument(value: ir.Value | None) -> ir.Value | None:
        if value in made:
            return made[value]
        body.inputs.append(ir.Value(name=f"input{len(body.inputs)}"))
        return body.inputs[-1]

    passed = list(nodes[0].attributes.values())
    for index, node in enumerate(nodes):
        settings = node.attributes.values() if index else [ir.RefAttr(a.name, a.name, a.type) for a in passed]
        result = made[node.outputs[0]] = ir.Value(name=f"step{index}")
        body.append(ir.Node("", node.op_type, list(map(argument, node.inputs)), list(settings), outputs=[result]))
    body.outputs.append(result)
    return ir.Function(FUNCTIONS, name, graph=body, attributes=[ir.Attr(a.name, a.type, None) for a in passed])
