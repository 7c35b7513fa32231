"""A trained model as a plain file for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.training.backward import Backward
from workbench.training.contents import Arrays
from workbench.training.losses import expose, named_value
from workbench.training.modes import switch_to_inference


def with_weights(model: ir.Model, arrays: Arrays) -> None:
    """Each goes into the initializer or input of its name."""
    graph = model.graph
    for value in {*graph.inputs, *graph.initializers.values()}:
        if value.name in arrays:
            if value.is_graph_input():
                graph.inputs.remove(value)
            value.const_value = ir.Tensor(arrays[value.name])
    for value in {v: None for node in graph.all_nodes() for v in node.inputs if v and v.name in arrays}:
        graph.initializers.add(value)
    model.ir_version = max(model.ir_version, 4)


def for_inference(
    model: ir.Model,
    arrays: Arrays,
    outputs: Sequence[str] | None,
    has_loss: bool,
    finish: Callable[[Backward], Any] | None = None,
) -> ir.Model:
    """Inputs that the chosen outputs do not need, such as the labels, are dropped."""
    read_before = {value for value in model.graph.inputs if value.uses()}
    with_weights(model, arrays)
    switch_to_inference(model)
    g = Backward(model)
    if finish is not None:
        finish(g)
    if outputs is not None or has_loss:
        chosen = [named_value(model, name) for name in outputs] if outputs is not None else _predictions(model)
        model.graph.outputs.clear()
        for value in chosen:
            expose(g, value)
    rewrite(model, Settings(frozenset({"unused", "noops"})))
    for value in [value for value in model.graph.inputs if not value.uses() and (has_loss or value in read_before)]:
        model.graph.inputs.remove(value)
    return model


def _predictions(model: ir.Model) -> list[ir.Value]:
    """Of a model whose first output is its loss: its other outputs, or else what a standard loss node scores."""
    loss, *others = model.graph.outputs
    node = loss.producer()
    if not others and node is not None and node.op_type.endswith("Loss") and node.inputs[0] is not None:
        return [node.inputs[0]]
    if not others:
        raise ValueError("The model's only output is its loss. Name what to export, as in outputs=['logits'].")
    return others
