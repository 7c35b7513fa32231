"""The runtime's own operators, as its optimizer and its training artifacts hold them, in standard ones."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from workbench.models.builder import MICROSOFT, Builder
from workbench.models.layers import ACTIVATIONS
from workbench.optimizer.nodes import attribute, attributes, layer_attributes, operand, scalar


def _biased(g: Builder, node: ir.Node) -> Any:
    return node.inputs[0] if operand(node, 1) is None else g.Add(*node.inputs)


def _tanh_gelu(g: Builder, x: Any) -> Any:
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.7978845608)
    return g.Mul(g.Mul(x, g.Add(g.Tanh(inner), 1.0)), 0.5)


def _fused_layer(g: Builder, node: ir.Node) -> Any:
    y = g.op(node.op_type.removeprefix("Fused"), *node.inputs[:3], **layer_attributes(node))
    y = y if operand(node, 3) is None else g.Add(y, node.inputs[3])
    kind, given = attribute(node, "activation"), attribute(node, "activation_params", [])
    if kind == "Clip":
        return g.Clip(y, *given)
    alpha, beta = [*given, None, None][:2] if given else (attribute(node, f"activation_{n}") for n in ("alpha", "beta"))
    return g.op(kind, y, alpha=alpha, beta=beta)


def _cross_entropy(g: Builder, node: ir.Node) -> Any:
    settings: dict[str, Any] = attributes(node) | {"ignore_index": scalar(operand(node, 3))}
    return g.SoftmaxCrossEntropyLoss(*node.inputs[:3], **settings)


_FORMS: dict[str, Callable[[Builder, Any], Any]] = {
    "Gelu": lambda g, node: ACTIVATIONS["gelu"](g, node.inputs[0]),
    "BiasGelu": lambda g, node: ACTIVATIONS["gelu"](g, _biased(g, node)),
    "FastGelu": lambda g, node: _tanh_gelu(g, _biased(g, node)),
    "QuickGelu": lambda g, node: g.Mul(
        node.inputs[0], g.Sigmoid(g.Mul(node.inputs[0], attribute(node, "alpha", 1.702)))
    ),
    "FusedConv": _fused_layer,
    "FusedGemm": _fused_layer,
    "ConcatTraining": lambda g, node: g.Concat(*node.inputs, axis=attribute(node, "axis")),
    "BatchNormInternal": lambda g, node: g.BatchNormalization(
        *node.inputs, epsilon=attribute(node, "epsilon"), momentum=attribute(node, "momentum")
    ),
    "SoftmaxCrossEntropyLossInternal": _cross_entropy,
}


def standardize(model: ir.Model) -> None:
    """Their first outputs only: the others serve the runtime's own gradients."""
    nodes = [node for node in model.graph if node.domain == MICROSOFT and node.op_type in _FORMS]
    if not nodes:
        return
    g = Builder(model)
    for node in nodes:
        old, new = node.outputs[0], _FORMS[node.op_type](g, node)
        new.name, old.name, new.type, new.shape = old.name, g.fresh_name("replaced"), old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            model.graph.remove(node, safe=True)
    model.graph.sort()
