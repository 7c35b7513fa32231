"""Linear layers in a row, or side by side, become one, unless that costs more or loses precision."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.optimizer import affine
from workbench.optimizer.affine import Affine, Incompatible, Linear, Scale
from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.layers import LAYERS, Layer, keeps_shape, layers_ending_at, positions, write
from workbench.optimizer.nodes import constant_tensor, operands
from workbench.optimizer.patterns import ends_a_formula
from workbench.optimizer.precision_guard import check_cancellation, check_range

MAX_COPIED_WEIGHTS = 1 << 18  # that another layer shares, and that a fold would have to copy


@rule("linear", *LAYERS)
def linear_layers(node: ir.Node, edit: Editor) -> ir.Value | None:
    """g(f(x)) = (g ∘ f)(x)."""
    if not any(edit.producer(value, *LAYERS) for value in node.inputs):
        return None
    declined = None
    for second in layers_ending_at(node.outputs[0], edit):
        for first in layers_ending_at(second.input, edit):
            if not _is_candidate(first, second, edit):
                continue
            try:
                if (result := _attempt([first, second], _in_a_row, edit)) is not None:
                    return result
            except Decline as decline:
                declined = declined or decline
    if declined:
        raise declined
    return None


def _is_candidate(first: Layer, second: Layer, edit: Editor) -> bool:
    """All that can be told without reading a weight."""
    operators = [node.op_type for node in first.nodes + second.nodes]
    if operators in (["MatMul", "Add"], ["Mul", "Add"]) or second.transposes_input:
        return False
    if not edit.has_one_reader(first.output) and not (first.is_product and operators[-1] not in ("Mul", "Div", "Sub")):
        return False
    if first.is_product:
        return second.is_product or keeps_shape(second) or _has_plain_constants(first, second)
    # The runtime has kernels for these formulas, and finds them only while they are whole.
    return not ends_a_formula(edit, first.nodes[0], affine_too=second.is_product) and (
        not second.is_product or keeps_shape(first)
    )


def _has_plain_constants(product: Layer, scale: Layer) -> bool:
    """A product's result has at least one axis, whatever is known of its shape."""
    tensors = [constant_tensor(value) for node in scale.nodes for value in node.inputs]
    return product.edit.shape(product.output) is None and all(t is None or len(t.shape) <= 1 for t in tensors)


def _attempt(layers: list[Layer], merge: Callable[[list[Layer], np.dtype], Affine], edit: Editor) -> ir.Value | None:
    nodes = tuple(node for layer in layers for node in layer.nodes)
    stays = not all(edit.has_one_reader(layer.output) for layer in layers[:-1])
    key = (nodes, stays, *(value for node in nodes for value in node.inputs))
    if key not in edit.memory:  # a later sweep need not read the weights again
        try:
            edit.memory[key] = None
            result = _merged(layers, merge, stays, edit)
            if result is not None:
                del edit.memory[key]
                return result
            edit.discard()
        except Incompatible as reason:
            edit.memory[key] = str(reason)
    if edit.memory[key]:
        raise Decline(edit.memory[key], *nodes)
    return None


def _merged(layers: list[Layer], merge: Callable[..., Affine], stays: bool, edit: Editor) -> ir.Value | None:
    tensors: list[Any] = [constant_tensor(value) for layer in layers for value in operands(layer.nodes[0])]
    dtype = (edit.dtype(layers[0].input) or next(t for t in tensors if t is not None).dtype).numpy()
    with np.errstate(all="ignore"):
        merged = merge(layers, dtype)
        check_range(merged, dtype)
    for layer in layers[stays:]:
        weight: Any = layer.nodes[0].inputs[1] if layer.is_product else None
        is_shared = weight and not edit.has_one_reader(weight) and layer.map.weight.size > MAX_COPIED_WEIGHTS
        if is_shared and isinstance(merged, Linear) and merged.weight is not layer.map.weight:
            raise Incompatible("another layer shares these weights, so the file would hold them twice")
    result = write(merged, layers, dtype)
    products = sum(layer.is_product for layer in layers)
    is_progress = (
        products > 1 or merge is _side_by_side or len(edit.pending) < sum(len(layer.nodes) for layer in layers)
    )
    return result if is_progress else None


def _in_a_row(layers: list[Layer], dtype: np.dtype) -> Affine:
    first, second = layers
    stays = not first.edit.has_one_reader(first.output)
    if first.is_product and second.is_product:
        if first.map.outputs != second.map.inputs:
            raise Incompatible("they mix along different axes")
        window = affine.chained_window(first.map.window, second.map.window)
        inner, outer = positions(first), positions(second)
        if inner is None or outer is None:  # per position of the layer that has fewer
            inner = 1 if second.map.window.transposed else math.prod(second.map.window.strides)
            outer = math.prod(first.map.window.strides) if first.map.window.transposed else 1
        before = second.map.weight.size * outer + (0 if stays else first.map.weight.size * inner)
        after = affine.merged_weights(first.map, second.map, window) * (inner if window.transposed else outer)
        _check_cost(before - stays, after, ", as the first layer must stay for its other reader" * stays)
    elif stays:
        raise Incompatible("the first layer must stay for its other reader, so its work would be done twice")
    elif not (first.is_product or second.is_product):
        parts = [part for layer in layers for part in (layer.map.scale, layer.map.shift)]
        if np.broadcast(*parts).size > max(part.size for part in parts) + 1024:
            raise Incompatible("the constants would broadcast into a much larger one")
    merged = affine.compose(first.map, second.map)
    check_cancellation(first.map, second.map, merged, dtype)
    return merged


def _check_cost(before: int, after: int, remark: str = "") -> None:
    if after > before:
        raise Incompatible(f"one layer would take {after / max(before, 1):.3g}× the multiply-adds{remark}")


@rule("linear", "Add", "Sum")
def parallel_layers(node: ir.Node, edit: Editor) -> ir.Value | None:
    """f(x) + g(x) = (f + g)(x), as in RepVGG. g may be a scale-and-bias, or x itself."""
    terms = operands(node)
    if not 2 <= len(terms) <= 16:
        return None
    branches = [layers_ending_at(term, edit) if edit.has_one_reader(term) else [] for term in terms]
    for i, first in ((i, layers[0]) for i, layers in enumerate(branches) if layers and layers[0].is_product):
        for j, term in enumerate(terms):
            beside = [layer for layer in branches[j] if layer.input is first.input and term is not terms[i]]
            if (term is not first.input and not beside) or any(x.transposes_input for x in (first, *beside)):
                continue
            if beside and not (beside[0].is_product or keeps_shape(beside[0])):
                continue
            if (result := _attempt([first, *beside[:1]], _side_by_side, edit)) is not None:
                rest = [other for index, other in enumerate(terms) if index not in (i, j)]
                return edit.op("Sum", result, *rest) if rest else result
    return None


def _side_by_side(layers: list[Layer], dtype: np.dtype) -> Affine:
    first = layers[0].map
    second = layers[1].map if len(layers) > 1 else Scale(np.ones(()), np.zeros(()))
    if isinstance(second, Scale):
        scale, second = second, affine.as_linear(second, first)
        check_cancellation(scale, affine.as_linear(Scale(np.ones(()), np.zeros(())), first), second, dtype)
    if (first.inputs, first.outputs) != (second.inputs, second.outputs):
        raise Incompatible("their results differ in size")
    window = affine.summed_window(first.window, second.window)
    _check_cost(first.weight.size + second.weight.size, affine.merged_weights(first, second, window))
    return affine.add(first, second)
