"""Reverse-mode differentiation, from an ONNX graph to an ONNX graph. The walk knows no operator."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.optimizer.nodes import FLOATS, operands, with_nested
from workbench.optimizer.rules import CLEANUP
from workbench.optimizer.shapes import Inference
from workbench.training.backward import Backward, NoGradient
from workbench.training.gradients import FLAT, RULES

_EXPANDED = "workbench.expanded"


def tidy(model: ir.Model, *more: str) -> None:
    rewrite(model, Settings(frozenset((*CLEANUP, *more))))


def differentiate(model: ir.Model, names: Sequence[str]) -> list[str]:
    """Add an output for the gradient of the first output, a scalar, by each of these inputs. Returns their names."""
    tidy(model, "kernels")
    _pool_before_relu(model)
    inputs = {value.name: value for value in model.graph.inputs}
    weights = [inputs[name] for name in names]
    while _expand_definitions(model, weights):
        tidy(model)
    g, loss = Backward(model), model.graph.outputs[0]
    dependent, problems = _dependent(model, weights, g.facts), []
    g.float_type = (g.facts[loss].dtype or ir.DataType.FLOAT).numpy()
    gradients = {loss: g.constant(1.0)}
    for node in list(reversed(model.graph)):
        arriving = [gradients.get(value) for value in node.outputs]
        if not any(arriving) or dependent.isdisjoint(node.outputs):
            continue
        dtype = next(g.facts[value].dtype for value in node.outputs if value in gradients)
        g.float_type, g.prefix = dtype.numpy() if dtype else g.float_type, f"{node.name}/gradient/"
        try:
            if node.domain or node.op_type not in RULES:
                raise NoGradient
            found = RULES[node.op_type](g, node, *arriving)
            pairs = list(zip(node.inputs, found if isinstance(found, list) else [found], strict=False))
        except NoGradient as reason:
            problems.append(
                f"{node.name or node.outputs[0].name!r} ({node.op_type}{f': {reason}' if reason.args else ''})"
            )
            pairs = [(value, loss) for inner in with_nested(node) for value in operands(inner)]  # to find the others
        for value, gradient in pairs:
            if value is not None and gradient is not None and value in dependent:
                gradients[value] = g.Add(gradients[value], gradient) if value in gradients else gradient
    if problems:
        raise NotImplementedError(
            f"There is no gradient for {', '.join(reversed(problems))}. Replace these nodes, or pass the weights "
            "before them as frozen=."
        )
    outputs = []
    for weight in weights:
        g.float_type = weight.dtype.numpy() if weight.dtype else np.float32
        gradient = gradients.get(weight) or g.filled(g.Shape(weight))
        outputs.append(str(g.output(g.Identity(gradient), f"{weight.name}_grad", weight.dtype, weight.shape).name))
    model.graph.sort()  # a rule may have replaced its forward node
    tidy(model)
    return outputs


def _pool_before_relu(model: ir.Model) -> None:
    """MaxPool(Relu(x)) = Relu(MaxPool(x)), gradient and all, and Relu is left with a fraction of the elements."""
    for pool in [node for node in model.graph if (node.op_type, len(node.outputs)) == ("MaxPool", 1)]:
        between, result = pool.inputs[0], pool.outputs[0]
        relu = None if between is None else between.producer()
        if between is None or relu is None or relu.op_type != "Relu" or len(between.uses()) > 1:
            continue
        if not (between.is_graph_output() or result.is_graph_output()):
            result.replace_all_uses_with(between)
            pool.replace_input_with(0, relu.inputs[0])
            relu.replace_input_with(0, result)
            between.shape = result.shape
    model.graph.sort()


def _dependent(model: ir.Model, weights: Collection[ir.Value], facts: Inference) -> set[ir.Value]:
    """The float values that change with the weights."""
    found = set(weights)
    for node in model.graph:
        if node.op_type not in FLAT and any(not found.isdisjoint(inner.inputs) for inner in with_nested(node)):
            found.update(value for value in node.outputs if facts[value].dtype in (None, *FLOATS))
    return found


def _expand_definitions(model: ir.Model, weights: Collection[ir.Value]) -> bool:
    """The standard defines many operators by simpler ones. Those with no rule here are replaced by that definition."""
    facts, opset = Inference(model).infer_all(), model.opset_imports[""]
    dependent = _dependent(model, weights, facts)
    for node in model.graph:
        if (
            node.domain
            or node.op_type in RULES
            or dependent.isdisjoint(node.outputs)
            or not onnx.defs.has(node.op_type, opset)
        ):
            continue
        schema = onnx.defs.get_schema(node.op_type, opset)
        for name, declared in schema.attributes.items():
            if declared.default_value.name and name not in node.attributes:
                node.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
        if body := _definition(schema, node, facts, opset):
            proto = onnx.FunctionProto.FromString(body)
            made = [name for name in proto.output if any(name in inner.output for inner in proto.node)]
            proto.output[:] = made[: len(node.outputs)]  # it declares optional ones that it does not make
            proto.domain, proto.name = _EXPANDED, f"{node.op_type}{len(model.functions)}"
            function = ir.serde.deserialize_function(proto)
            function.opset_imports[""] = opset
            model.functions[function.identifier()], model.opset_imports[_EXPANDED] = function, 1
            node.domain, node.op_type = _EXPANDED, proto.name
    return _EXPANDED in model.opset_imports and InlinePass()(model).modified


def _definition(schema: Any, node: ir.Node, facts: Inference, opset: int) -> bytes | None:
    if versions := [version for version in schema.function_opset_versions if version <= opset]:
        return schema.get_function_with_opset_version(max(versions))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    types = [
        onnx.helper.make_tensor_type_proto(facts[v].dtype or 0, facts[v].shape).SerializeToString() for v in node.inputs
    ]
    given = ir.serde.serialize_node(node).SerializeToString()
    return schema.get_context_dependent_function_with_opset_version(max(versions), given, types) if versions else None
