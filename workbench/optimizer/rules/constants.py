"""Computing once what does not depend on the inputs, as long as the file does not grow."""

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.builder import Builder, new_model
from workbench.models.onnx_writer import load_session
from workbench.optimizer import sizes
from workbench.optimizer.editor import Decline, Editor, rule
from workbench.optimizer.nodes import RANDOM, attribute, attributes, constant_tensor, operands, subgraphs
from workbench.runtime.options import Runtime

GROWTH_BYTES = 4096  # what one fold may add to the file
# Folding DequantizeLinear would undo the quantization that runtimes look for.
_NEVER = RANDOM | {"Constant", "DequantizeLinear"}
_AT_MOST_AS_MANY_AS_THE_INPUT = {"NonZero", "Unique", "Compress"}


@rule("constants")
def shape_arithmetic(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Sizes that are known, even where they are read off a tensor that is not."""
    dtype, _, content = edit.facts[node.outputs[0]] if len(node.outputs) == 1 else (None, None, None)
    if content is None or dtype is None or node.op_type == "Constant":
        return None
    if any(isinstance(size, str) for size in content.flat):
        return None
    return edit.constant(content.astype(dtype.numpy()))


@rule("constants")
def fold(node: ir.Node, edit: Editor) -> list[ir.Value] | None:
    for value in node.inputs:
        if value is not None and constant_tensor(value) is None:
            return None
    if node.domain or node.op_type in _NEVER or not node.inputs or subgraphs(node) or (fold, node) in edit.memory:
        return None
    inputs: dict[Any, Any] = {value: constant_tensor(value) for value in operands(node)}
    results = [edit.facts[value] for value in node.outputs]
    if any(facts.dtype in (None, ir.DataType.STRING) for facts in (*results, *map(edit.facts.__getitem__, inputs))):
        return None
    if all(sizes.is_static(facts.shape) for facts in results):
        size = sum(sizes.smallest_count(shape or ()) * (dtype.itemsize if dtype else 0) for dtype, shape, _ in results)
        freed = sum(tensor.nbytes for value, tensor in inputs.items() if edit.has_one_reader(value))
        if size > freed + GROWTH_BYTES:
            raise Decline(f"its result would add {size - freed:,.0f} bytes to the file", node)
    elif node.op_type not in _AT_MOST_AS_MANY_AS_THE_INPUT or any(tensor.size > 256 for tensor in inputs.values()):
        return None
    arrays = _evaluate(node, inputs, edit)
    if arrays is None:
        edit.memory[fold, node] = "cannot run here"
        return None
    return [edit.constant(array, f"{value.name}.folded") for value, array in zip(node.outputs, arrays, strict=True)]


@rule("constants", "Range")
def scalar_bounds(node: ir.Node, edit: Editor) -> ir.Value | None:
    """The runtime takes one-element vectors as bounds only while it cannot see their shape, which folding reveals."""
    if all(edit.shape(value) != (1,) for value in node.inputs):
        return None
    return edit.Range(*(edit.Squeeze(value) if edit.shape(value) == (1,) else value for value in node.inputs))


def _evaluate(node: ir.Node, inputs: dict[Any, Any], edit: Editor) -> list[np.ndarray] | None:
    """On the runtime, so that rounding and corner cases are the original's. Moving elements needs no runtime."""
    first = inputs.get(node.inputs[0])
    shape: Any = edit.shape(node.outputs[0])
    if first is not None and first.dtype.bitwidth >= 8:
        if node.op_type == "Transpose":
            return [first.numpy().transpose(attribute(node, "perm"))]
        if node.op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze") and first.size == sizes.smallest_count(shape):
            return [first.numpy().reshape(shape)]
    model = new_model("fold", edit.opset)
    model.ir_version, g = edit.model.ir_version, Builder(model)
    fed = {value: g.input("x", tensor.dtype, tensor.shape.numpy()) for value, tensor in inputs.items()}
    results = g.op(node.op_type, *map(fed.get, node.inputs), outputs=len(node.outputs), **attributes(node))
    for result, value in zip([results] if len(node.outputs) == 1 else results, node.outputs, strict=True):
        g.output(result, "y", edit.dtype(value), None)
    try:
        session = load_session(model, Runtime(optimization="none"))
        if any(port.dtype is None for port in session.outputs.values()):
            return None
        return session.run({str(fed[value].name): np.asarray(tensor.numpy()) for value, tensor in inputs.items()})
    except (ValueError, MemoryError):
        return None
