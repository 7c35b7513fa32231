"""A user's model as training sees it: a graph that takes its weights as inputs, and those weights."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.models.builder import PORTABLE_OPSET, Builder
from workbench.models.onnx_writer import to_proto
from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.optimizer.nodes import FLOATS
from workbench.runtime import checks
from workbench.training.standard_form import standardize

# Inputs that are settings of an operator, never something to learn.
_SETTINGS = {"Dropout": (1,), "Clip": (1, 2), "Resize": (1, 2), "Pad": (2,), "Pow": (1,), "Range": (0, 1, 2)}
_SETTINGS |= {"SoftmaxCrossEntropyLoss": (2,), "NegativeLogLikelihoodLoss": (2,), "RotaryEmbedding": (1, 2)}
_SETTINGS |= dict.fromkeys(("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), (0, 1))


@dataclass
class Network:
    """`weights` is in the model's own order. `statistics` are those among them that BatchNormalization keeps."""

    model: ir.Model
    weights: dict[str, Any]
    statistics: set[str]

    @classmethod
    def of(cls, model: ir.Model, wanted: Collection[str] = ()) -> "Network":
        """A scalar counts as a weight only if it is `wanted` by name: most are constants of a formula."""
        candidates = stored_weights(model)
        statistics = {
            str(value.name)
            for node in model.graph.all_nodes()
            if node.op_type == "BatchNormalization"
            for value in node.inputs[3:]
            if value in candidates
        }
        weights = {}
        for value in candidates:
            tensor: Any = value.const_value
            if value.is_graph_input():
                model.graph.inputs.remove(value)
            if tensor.dtype in FLOATS and not _is_constant(value, value.name in wanted):
                weights[str(value.name)] = tensor
                del model.graph.initializers[str(value.name)]
                value.const_value, value.dtype, value.shape = None, tensor.dtype, tensor.shape
                model.graph.inputs.append(value)
        return cls(in_current_opset(model), weights, statistics & weights.keys())

    def trainable(self, trainable: Iterable[str] | None, frozen: Iterable[str]) -> list[str]:
        for argument, names in (("trainable", trainable or ()), ("frozen", frozen)):
            for name in names:
                if name not in self.weights:
                    hint = (
                        checks.near_matches(name, self.weights) or f" Its weights are {checks.listing(self.weights)}."
                    )
                    raise ValueError(f"{argument} names {name!r}, which is not a weight of the model.{hint}")
                if argument == "trainable" and name in self.statistics:
                    raise ValueError(f"trainable names {name!r}, which is a running statistic and takes no gradient.")
        allowed = (self.weights.keys() if trainable is None else set(trainable)) - set(frozen) - self.statistics
        return [name for name in self.weights if name in allowed]


def stored_weights(model: ir.Model) -> dict[ir.Value, None]:
    """The initializers, in order, once the model is in standard form. Constant nodes are not among them."""
    if model.producer_name == "pytorch":
        _untie(model.graph)
    names = list(model.graph.initializers)
    standardize(model)
    rewrite(model, Settings(frozenset()))  # inlines local functions
    return dict.fromkeys(model.graph.initializers[name] for name in names if name in model.graph.initializers)


def _untie(graph: ir.Graph) -> None:
    """PyTorch stores weights that happen to be equal, such as fresh gains, once, and copies them with Identity."""
    for node in list(graph):
        source = node.inputs[0] if node.op_type == "Identity" else None
        if (
            source
            and source.const_value is not None
            and re.fullmatch(r"(Identity_\d+)?", node.name or "")
            and not node.outputs[0].is_graph_output()
        ):
            copy = ir.Value(name=node.outputs[0].name, const_value=ir.Tensor(source.const_value.numpy()))
            node.outputs[0].replace_all_uses_with(copy)
            graph.remove(node, safe=True)
            graph.register_initializer(copy)


def _is_constant(value: ir.Value, is_wanted: bool) -> bool:
    tensor: Any = value.const_value
    uses = value.uses()
    if uses and not is_wanted and all(index in _SETTINGS.get(node.op_type, ()) for node, index in uses):
        return True
    if is_wanted or tensor.size > 1:
        is_mask = any(node.op_type in ("Add", "Where") for node, _ in uses) and (tensor.numpy() <= -1e4).any()
        return is_mask and not is_wanted
    return len(tensor.shape) == 0 or tensor.size == 0 or any(_guards_a_division(node) for node, _ in uses)


def _guards_a_division(node: ir.Node) -> bool:
    """An epsilon: added to something, or a floor under it, before a root, a logarithm or a division."""
    readers = [(reader.op_type, index) for reader, index in node.outputs[0].uses()]
    is_bias = any((producer := value and value.producer()) and producer.op_type == "MatMul" for value in node.inputs)
    risky = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Div", 1)}
    return node.op_type in ("Add", "Max") and not is_bias and not risky.isdisjoint(readers)


def in_current_opset(model: ir.Model, opset: int = PORTABLE_OPSET) -> ir.Model:
    """The gradient rules are written for opset 20 and later."""
    if (version := model.opset_imports.setdefault("", opset)) >= opset:
        return model
    if 13 <= version < 17:  # these differ only by additions, and the runtime has LayerNormalization in all of them
        model.opset_imports[""] = 17
    try:
        return ir.from_proto(onnx.version_converter.convert_version(to_proto(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).rpartition("failed: ")[2][:200]
        raise ValueError(
            f"The model cannot move from opset {version} to {opset} ({reason}). Export it with {opset}."
        ) from None


def graft(g: Builder, other: ir.Model, connect: Callable[[ir.Value], ir.Value], prefix: str) -> list[ir.Value]:
    """Copy `other` into g's graph. `connect` gives the value for each of its inputs. Returns its outputs."""
    graph = other.graph.clone()
    outputs = list(graph.outputs)
    graph.outputs.clear()
    given: Mapping[ir.Value, ir.Value] = {value: connect(value) for value in graph.inputs if not value.is_initializer()}
    graph.inputs.clear()
    for old, new in given.items():
        old.replace_all_uses_with(new)
    for name in list(graph.initializers):
        value = graph.initializers.pop(name)
        value.name = g.fresh_name(prefix + name)
        g.graph.register_initializer(value)
    for node in list(graph):
        graph.remove(node)
        node.name = g.fresh_name(prefix + (node.name or ""))
        for value in node.outputs:
            value.name = value.name and g.fresh_name(prefix + value.name)
        g.place(node)
    return [given.get(value, value) for value in outputs]


def common_type(weights: Mapping[str, Any]) -> np.dtype:
    types = {
        tensor.dtype.numpy() if isinstance(tensor.dtype, ir.DataType) else tensor.dtype for tensor in weights.values()
    }
    if len(types) > 1 or not types <= {np.dtype(np.float32), np.dtype(np.float64)}:
        raise ValueError(
            f"Weights must be all float32 or all float64 to train, not {', '.join(sorted(map(str, types)))}."
        )
    return types.pop() if types else np.dtype(np.float32)
