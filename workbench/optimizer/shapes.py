"""What is certain about each value: its type, its shape and, for shape arithmetic, its content.

Only the graph's inputs are taken at their word. Shapes stored for other values are often stale, and are not trusted.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from workbench.models.builder import MICROSOFT
from workbench.optimizer import size_tensors, sizes
from workbench.optimizer.nodes import (
    FUNCTIONS,
    attribute,
    base_operator,
    constant_tensor,
    layer_attributes,
    setting,
    settings_key,
    subgraphs,
    tensor_key,
)
from workbench.optimizer.sizes import Shape, Size

SAME_SHAPE = set(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Clip Cos Cosh CumSum Elu Erf Exp Floor Gelu HardSigmoid HardSwish "  # noqa: SIM905
    "Identity LeakyRelu Log LogSoftmax Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Sqrt "
    "Swish Tan Tanh".split()
)
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
BROADCASTING = _COMPARISONS | {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Mod",
    "And",
    "Or",
    "Xor",
    "Max",
    "Min",
    "Sum",
    "Where",
}
_PLACEHOLDER_NAMES = {"", "?", "*", "none", "unk", "unknown", "dynamic", "-1"}


class Facts(NamedTuple):
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: np.ndarray | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


_NOTHING = Facts()


class Inference:
    """Facts about a model's values. Call `infer` on nodes in graph order, and again on any that change."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.symbols = model, sizes.Symbols()
        self._facts: dict[ir.Value, Facts] = {}
        self._inferred_from: dict[ir.Node, list[Facts]] = {}
        self._from_onnx: dict[Any, list[Facts]] = {}
        for value in model.graph.inputs:
            self._facts[value] = self._input_facts(value)

    def __getitem__(self, value: ir.Value | None) -> Facts:
        if value is None:
            return _NOTHING
        facts = self._facts.get(value)
        if facts is None:
            tensor = constant_tensor(value)
            if tensor is None:
                return Facts(_tensor_type(value))
            small = tensor.dtype in size_tensors.TYPES and tensor.size <= size_tensors.MAX_ELEMENTS
            content = tensor.numpy().astype(object) if small else None
            facts = self._facts[value] = Facts(tensor.dtype, tuple(tensor.shape.numpy()), content)
        return facts

    def forget(self, value: ir.Value) -> None:
        self._facts.pop(value, None)

    def infer_all(self) -> "Inference":
        for node in self.model.graph.all_nodes():
            self.infer(node)
        return self

    def infer(self, node: ir.Node) -> None:
        if not node.outputs or (node.op_type == "Constant" and not node.domain):
            return
        inputs = [self[value] for value in node.inputs]
        if node in self._inferred_from and all(map(operator.is_, inputs, self._inferred_from[node])):
            return
        self._inferred_from[node] = inputs
        if node.domain:
            found = self._fused(node, inputs)
        else:
            found = self._standard(node, inputs) if self.model.opset_imports.get("", 0) >= 7 else None
        for index, value in enumerate(node.outputs):
            facts = found[index] if found and index < len(found) else _declared(value, trust_rank=bool(node.domain))
            if facts.shape is not None and None in facts.shape:
                shape = tuple(self.symbols[value, i] if size is None else size for i, size in enumerate(facts.shape))
                facts = Facts(facts.dtype, shape)
            old = self._facts.get(value)
            if old is None or facts.content is not None or old.content is not None or old[:2] != facts[:2]:
                self._facts[value] = facts  # otherwise the old object stays, and spares its readers the work

    def _input_facts(self, value: ir.Value) -> Facts:
        if value.shape is None or _tensor_type(value) is None:
            return Facts(_tensor_type(value))
        shape: list[Size] = []
        for axis, size in enumerate(value.shape):
            name = None if isinstance(size, int) else size.value
            if isinstance(size, int) and size >= 0:
                shape.append(size)
            elif name and name.lower() not in _PLACEHOLDER_NAMES and self.symbols[name] not in shape:
                shape.append(self.symbols[name])
            else:  # some exporters give every dynamic axis one name
                shape.append(self.symbols[value, axis])
        return Facts(value.dtype, tuple(shape))

    def _standard(self, node: ir.Node, inputs: list[Facts]) -> list[Facts] | None:
        op = node.op_type
        if op in SAME_SHAPE:
            found = [Facts(inputs[0].dtype, inputs[0].shape)]
        elif op in BROADCASTING:
            dtype = ir.DataType.BOOL if op in _COMPARISONS else inputs[op == "Where"].dtype
            shapes: list[Any] = [facts.shape for facts in inputs]
            found = [Facts(dtype, None if None in shapes else self.symbols.broadcast(shapes))]
        elif op == "Shape" and inputs[0].shape is not None:
            part = inputs[0].shape[attribute(node, "start", 0) : attribute(node, "end")]
            return [Facts(ir.DataType.INT64, (len(part),), np.array(part, object))]
        elif op == "Size" and inputs[0].shape is not None:
            return [Facts(ir.DataType.INT64, (), np.array(sizes.product(inputs[0].shape), object))]
        elif subgraphs(node):
            return [_declared(value, trust_rank=False) for value in node.outputs]
        else:
            found = self._ask_onnx(node, inputs)
            if found and op in _SHARPER and (shape := _SHARPER[op](self, node, *inputs)) is not None:
                found = [Facts(found[0].dtype, shape)]
            elif found and op == "Split":
                found = _split(node, *inputs) or found
        if found and op in size_tensors.CONTENTS and inputs[0].content is not None:
            dtype, shape, _ = found[0]
            contents = [facts.content for facts in inputs]
            present = all(c is not None for c, value in zip(contents, node.inputs, strict=True) if value is not None)
            if present and dtype in size_tensors.TYPES and shape is not None and sizes.is_static(shape):
                small = sizes.smallest_count(shape) <= size_tensors.MAX_ELEMENTS
                return [Facts(dtype, shape, size_tensors.content_of(node, contents, dtype, shape) if small else None)]
        return found

    def _fused(self, node: ir.Node, inputs: list[Facts]) -> list[Facts] | None:
        """The nodes that this optimizer writes have the shape of the layer inside them."""
        op = base_operator(node)
        if node.domain not in (MICROSOFT, FUNCTIONS) or not inputs:
            return None
        if op in ("Gelu", "FastGelu", "QuickGelu") or (node.domain == FUNCTIONS and op.endswith("Normalization")):
            return [Facts(*inputs[0][:2])]
        if op == "MultiHeadAttention" and len(inputs) > 2 and inputs[0].rank == inputs[2].rank == 3:
            return [Facts(inputs[0].dtype, (*(inputs[0].shape or ())[:2], (inputs[2].shape or ())[2]))]
        if op == "MatMulIntegerToFloat" and len(inputs) > 2:
            return [Facts(inputs[2].dtype, self._matmul(node, *inputs[:2]))]
        if op == "MatMulNBits" and inputs[0].shape:
            return [Facts(inputs[0].dtype, (*inputs[0].shape[:-1], attribute(node, "N")))]
        if op in ("Conv", "ConvTranspose", "Gemm") or (node.domain == FUNCTIONS and op in ("MatMul", "Dense")):
            settings = list(layer_attributes(node).values())
            layer = ir.Node("", op.replace("Dense", "MatMul"), [ir.Value(), ir.Value()], settings)
            return self._standard(layer, inputs[:2])
        return None

    def _ask_onnx(self, node: ir.Node, inputs: list[Facts]) -> list[Facts]:
        if any(value is not None and facts.dtype is None for value, facts in zip(node.inputs, inputs, strict=True)):
            return []
        data = [_small_constant(value, facts) for value, facts in zip(node.inputs, inputs, strict=True)]
        described = [(*facts[:2], tensor and tensor_key(tensor)) for facts, tensor in zip(inputs, data, strict=True)]
        key = (node.op_type, len(node.outputs), settings_key(node), *described)
        if key not in self._from_onnx:
            self._from_onnx[key] = _onnx_inference(self.model, node, inputs, data)
        return self._from_onnx[key]

    def _reshape(self, node: ir.Node, data: Facts, target: Facts) -> Any:
        if target.content is None:
            return _unknown_of_length(target)
        shape = list(target.content.flat)
        for axis, size in enumerate(shape):
            if size == 0 and not attribute(node, "allowzero"):
                shape[axis] = data.shape[axis] if data.shape and axis < len(data.shape) else None
        if shape.count(-1) == 1 and data.shape is not None and None not in shape:
            rest = sizes.product(size for size in shape if size != -1)
            shape[shape.index(-1)] = sizes.quotient(sizes.product(data.shape), rest)
        return tuple(None if isinstance(size, int) and size < 0 else size for size in shape)

    def _expand(self, node: ir.Node, data: Facts, target: Facts) -> Any:
        if data.shape is None or target.content is None:
            unknown = _unknown_of_length(target)
            return None if data.shape is None or unknown is None else (None,) * max(len(unknown), len(data.shape))
        return self.symbols.broadcast([data.shape, tuple(target.content.flat)])

    def _fill(self, node: ir.Node, target: Facts) -> Any:
        return _unknown_of_length(target) if target.content is None else tuple(target.content.flat)

    def _range(self, node: ir.Node, *bounds: Facts) -> Any:
        start, limit, step = (None if facts.content is None else facts.content.item() for facts in bounds)
        return (limit,) if (start, step) == (0, 1) and isinstance(limit, str) else None

    def _tile(self, node: ir.Node, data: Facts, repeats: Facts) -> Any:
        known = data.shape is not None and repeats.content is not None and repeats.shape == (data.rank,)
        return tuple(map(sizes.product, zip(data.shape, repeats.content, strict=True))) if known else None  # type: ignore[arg-type]

    def _flatten(self, node: ir.Node, data: Facts) -> Any:
        axis = attribute(node, "axis", 1)
        return data.shape and (sizes.product(data.shape[:axis]), sizes.product(data.shape[axis:]))

    def _matmul(self, node: ir.Node, a: Facts, b: Facts) -> Any:
        if a.shape is None or b.shape is None or min(len(a.shape), len(b.shape)) < 2:
            return None
        return (*self.symbols.broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])

    def _slice(self, node: ir.Node, data: Facts, *bounds: Facts) -> Any:
        if data.shape is None:
            return None
        computed = [None if facts.content is None else list(facts.content.flat) for facts in bounds]
        starts, ends = computed[:2] or (attribute(node, "starts"), attribute(node, "ends"))
        axes = setting(node, "axes", 3, starts and range(len(starts)))
        if axes is None:
            return (None,) * len(data.shape)
        steps = setting(node, "steps", 4, [1] * len(axes))
        shape: list[Any] = list(data.shape)
        for index, axis in enumerate(axes):
            shape[axis] = (
                self._sliced(shape[axis], starts[index], ends[index], steps[index])
                if starts and ends and steps
                else None
            )
        return tuple(shape)

    def _sliced(self, length: Size, start: Size, end: Size, step: int) -> Size | None:
        if (start, step) == (0, 1) and (end == length or (isinstance(end, int) and end >= 2**31 - 1)):
            return length
        if (start, step) == (0, 1) and isinstance(end, str) and isinstance(length, int):
            return self.symbols.capped(end, length)
        if (
            isinstance(length, int)
            and isinstance(start, int)
            and isinstance(end, int)
            and (step > 0 or end < 2**31 - 1)
        ):
            return len(range(length)[size_tensors.slice_of(start, end, step, length)]) if step else None
        return None


def _split(node: ir.Node, data: Facts, lengths: Facts = _NOTHING) -> list[Facts]:
    if not data.shape or lengths.content is None:
        return []
    axis = attribute(node, "axis", 0) % len(data.shape)
    return [Facts(data.dtype, (*data.shape[:axis], size, *data.shape[axis + 1 :])) for size in lengths.content.flat]


def _window(inference: Inference, node: ir.Node, data: Facts, *_: Facts) -> Any:
    """With these settings the runtime's output sizes are not always the standard's."""
    automatic = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    dilated = max(attribute(node, "dilations", [1]), default=1) > 1
    if data.shape and (attribute(node, "ceil_mode") or (automatic and dilated)):
        return (*data.shape[:2], *[None] * (len(data.shape) - 2)) if len(node.outputs) == 1 else None
    return None


def _convolution(inference: Inference, node: ir.Node, data: Facts, weight: Facts, *_: Facts) -> Any:
    if data.shape is None and weight.shape:
        channels = (
            weight.shape[0] if node.op_type == "Conv" else sizes.product([weight.shape[1], attribute(node, "group", 1)])
        )
        return (None, channels, *[None] * (len(weight.shape) - 2))
    if data.shape and node.op_type == "ConvTranspose" and attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return _convolution(inference, node, Facts(), weight)
    return None


# Where onnx's own inference loses track of symbols.
_SHARPER: dict[str, Callable[..., Any]] = {
    "Reshape": Inference._reshape,
    "Expand": Inference._expand,
    "ConstantOfShape": Inference._fill,
    "Range": Inference._range,
    "Flatten": Inference._flatten,
    "Tile": Inference._tile,
    "MatMul": Inference._matmul,
    "Slice": Inference._slice,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _window),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
}


def _unknown_of_length(target: Facts) -> Any:
    length = target.shape[0] if target.shape else None
    return (None,) * length if isinstance(length, int) and length <= size_tensors.MAX_ELEMENTS else None


def _tensor_type(value: ir.Value) -> ir.DataType | None:
    return value.dtype if isinstance(value.type, ir.TensorType) and value.dtype else None


def _declared(value: ir.Value, trust_rank: bool) -> Facts:
    dtype = _tensor_type(value)
    shape: Any = (None,) * len(value.shape) if trust_rank and dtype and value.shape is not None else None
    return Facts(dtype, shape)


def _small_constant(value: ir.Value | None, facts: Facts) -> ir.TensorProtocol | None:
    """Those that may decide a shape: axes, sizes, scales, counts."""
    if facts.shape is None or len(facts.shape) > 1 or sizes.smallest_count(facts.shape) > 16:
        return None
    return constant_tensor(value)


def _onnx_inference(model: ir.Model, node: ir.Node, inputs: list[Facts], data: list[Any]) -> list[Facts]:
    names = [f"x{index}" if value is not None else "" for index, value in enumerate(node.inputs)]
    results = [f"y{index}" for index in range(len(node.outputs))]
    proto = onnx.NodeProto(op_type=node.op_type, input=names, output=results)
    types = {
        n: onnx.helper.make_tensor_type_proto(f.dtype or 0, f.shape) for n, f in zip(names, inputs, strict=True) if n
    }
    tensors = {name: ir.serde.serialize_tensor(tensor) for name, tensor in zip(names, data, strict=True) if tensor}
    opset = model.opset_imports[""]
    try:
        proto.attribute.extend(ir.serde.serialize_attribute(given) for given in node.attributes.values())
        schema = onnx.defs.get_schema(node.op_type, opset)
        imports = [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, tensors, opset_imports=imports)
    except (
        onnx.defs.SchemaError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ir.serde.SerdeError,
        ValueError,
    ):
        return []
    return [_from_type(found.get(name, onnx.TypeProto()).tensor_type) for name in results]


def _from_type(tensor: Any) -> Facts:
    if not tensor.elem_type:
        return Facts()
    dims: Any = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Facts(ir.DataType(tensor.elem_type), dims if tensor.HasField("shape") else None)
