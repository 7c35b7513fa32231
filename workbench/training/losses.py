"""Adding a loss to a network. Afterwards the graph's outputs are the loss, then those that the user asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.builder import new_model
from workbench.models.onnx_reader import OnnxFile
from workbench.models.pooling import unit_length
from workbench.runtime import checks
from workbench.training.backward import Backward, Value
from workbench.training.network import graft, in_current_opset, stored_weights

IGNORED_LABEL = -100
SIMILARITY_SCALE = 20.0
SIDES = ("query", "passage")


def labels_input(g: Backward, dtype: Any, prediction: Value, without_axis: int | None = None) -> Value:
    """Sizes that the prediction shares with an input keep that input's name for them, so that feeds can be checked."""
    if any(value.name == "labels" for value in g.graph.inputs):
        raise ValueError("The model already has an input named 'labels'. If it works out its own loss, pass loss=None.")
    names = {}
    for value in g.graph.inputs:
        for axis, size in enumerate(g.facts[value].shape or ()):
            if isinstance(size, str) and value.shape is not None:
                value.shape = value.shape.copy()
                value.shape[axis] = names[size] = getattr(value.shape[axis], "value", None) or f"{value.name}_{axis}"
    known = g.facts[prediction].shape
    shape = None if known is None else [size if isinstance(size, int) else names.get(size) for size in known]
    if shape is not None and without_axis is not None:
        del shape[without_axis]
    return g.input("labels", dtype, shape)


def usual_class_axis(shape: Sequence[Any]) -> int:
    """Of axis 1 and the last, the one whose size is fixed. Failing that, the last for sequences and 1 for images."""
    if len(shape) > 2 and isinstance(shape[1], int) != isinstance(shape[-1], int):
        return 1 if isinstance(shape[1], int) else -1
    return -1 if len(shape) <= 3 else 1


def cross_entropy(g: Backward, scores: Value, labels: Value, rank: int, axis: int) -> Value:
    """The mean over the labels that count, or 0 if none does."""
    if axis == -1 and rank != 2:
        scores, labels = g.Flatten(scores, axis=-1), g.Reshape(labels, [-1])
    total = g.SoftmaxCrossEntropyLoss(scores, labels, ignore_index=IGNORED_LABEL, reduction="sum")
    return mean_over_labels(g, total, labels)


def mean_over_labels(g: Backward, total: Value, labels: Value) -> Value:
    return g.Div(total, g.Max(g.total(g.real(g.Not(g.Equal(labels, IGNORED_LABEL))), None, keep=False), 1.0))


# Each element's cost, from its prediction and label.
ELEMENTWISE: dict[str, Callable[[Backward, Value, Value], Value]] = {
    "mse": lambda g, y, target: g.Mul(error := g.Sub(y, target), error),
    "l1": lambda g, y, target: g.Abs(g.Sub(y, target)),
    "bce_with_logits": lambda g, y, target: g.Sub(g.Softplus(y), g.Mul(y, target)),
}
NAMES = ("cross_entropy", *ELEMENTWISE, "info_nce")


def add_loss(model: ir.Model, loss: Any, outputs: Sequence[str], class_axis: int | None = None) -> ir.Model:
    """`loss` is a name, None, an ONNX source, or a function from a builder and the prediction to more outputs."""
    if isinstance(loss, str) and loss == "info_nce":
        if outputs:
            raise ValueError("outputs= does not apply to the info_nce loss, which runs the model twice.")
        return _info_nce(model)
    custom = None
    if not (loss is None or callable(loss) or (isinstance(loss, str) and loss in NAMES)):
        custom = _loss_graph(loss, model.opset_imports[""])
        model = in_current_opset(model, custom.opset_imports[""])
    if not model.graph.outputs:
        raise ValueError("The model has no outputs, so there is nothing to take a loss of.")
    g, prediction = Backward(model), model.graph.outputs[0]
    extras = [named_value(model, name) for name in outputs]
    dtype = g.facts[prediction].dtype or prediction.dtype or ir.DataType.FLOAT
    g.float_type, g.prefix = dtype.numpy(), "loss/"
    if loss is None:
        value = prediction
    elif custom is not None:
        value = _connected(g, custom)
    elif callable(loss):
        value, *more = loss(g, prediction)
        extras += more
    elif loss == "cross_entropy":
        shape: Any = g.facts[prediction].shape or (None, None)
        axis = class_axis or usual_class_axis(shape)
        value = cross_entropy(g, prediction, labels_input(g, np.int64, prediction, axis), len(shape), axis)
    else:
        costs = ELEMENTWISE[loss](g, prediction, g.shaped_as(labels_input(g, dtype, prediction), prediction))
        value = g.ReduceMean(costs, keepdims=0)
    shape = g.facts.infer_all()[value].shape
    if shape and any(size != 1 for size in shape):
        raise ValueError(
            f"The loss must be one number, but {value.name!r} has {len(shape)} axes. Reduce it, or name a loss."
        )
    name = prediction.name if loss is None else "loss"
    model.graph.outputs.clear()
    if loss is None:
        g.free_name(prediction)
    g.output(g.Reshape(value, np.zeros(0, np.int64)), str(name), dtype, [])
    for extra in extras:
        expose(g, extra)
    return model


def named_value(model: ir.Model, name: str) -> Value:
    values = {value.name: value for node in model.graph for value in node.outputs if value.name}
    if name not in values:
        raise ValueError(
            f"outputs names {name!r}, which the model does not compute.{checks.near_matches(name, values)}"
        )
    return values[name]


def expose(g: Backward, value: Value) -> None:
    dtype, shape, _ = g.facts[value]
    if value.shape is None and shape is not None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])
    if value.type is None:
        value.dtype = dtype or ir.DataType.FLOAT
    g.graph.outputs.append(value)


def _loss_graph(source: Any, opset: int) -> ir.Model:
    if isinstance(source, str) and not source.lower().endswith(".onnx"):
        checks.one_of("loss", source, NAMES)
    model = OnnxFile.of(source).load()
    stored_weights(model)  # they stay constants
    return in_current_opset(model, opset)


def _connected(g: Backward, loss: ir.Model) -> Value:
    """Its inputs take the model's outputs and inputs of the same name, and its first input else the first output."""
    known = {value.name: value for value in (*g.graph.inputs, *g.graph.outputs)}
    names = [value.name for value in loss.graph.inputs if not value.is_initializer()]
    if not any(value.name in names for value in g.graph.outputs):
        known[next((name for name in names if name != "labels"), None)] = g.graph.outputs[0]
    others = [name for name in names if name not in known]

    def connect(value: Value) -> Value:
        name = "labels" if len(others) == 1 else str(value.name)
        return known.get(value.name) or g.input(
            name,
            value.dtype,
            None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape],
        )

    return graft(g, loss, connect, "loss/")[0]


def _info_nce(encoder: ir.Model) -> ir.Model:
    """Queries and passages run apart, so that short queries are not padded to the passages' length."""
    model = new_model("pairs", encoder.opset_imports[""])
    model.ir_version, g = max(encoder.ir_version, model.ir_version), Backward(model)
    shared: dict[Any, Value] = {}

    def tower(side: str) -> Value:
        def connect(value: Value) -> Value:
            if value.name in encoder.meta["token_inputs"]:
                return g.input(f"{side}_{value.name}", value.dtype, ["pairs", f"{side}_tokens"])
            if value.name not in shared:
                shared[value.name] = g.input(str(value.name), value.dtype, value.shape)
            return shared[value.name]

        return unit_length(g, graft(g, encoder, connect, f"{side}/")[0])

    scores = g.Gemm(*map(tower, SIDES), transB=1, alpha=SIMILARITY_SCALE)  # each query's own passage is on the diagonal
    g.output(g.SoftmaxCrossEntropyLoss(scores, g.Range(0, g.Squeeze(g.size(scores, 0)), 1)), "loss", np.float32, [])
    return model
