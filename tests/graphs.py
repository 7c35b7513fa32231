"""Small ONNX models from text, and a way to run them that uses none of the library."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import workbench as wb

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (RANDOM.standard_normal(shape) * scale).astype(np.float32)


def model(text, opset=18, functions="", **weights):
    imports = (
        f'"": {opset}, "com.microsoft": 1, "local": 1' if "local." in text or "microsoft" in text else f'"": {opset}'
    )
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text} {functions}")
    for name, content in weights.items():
        array = np.asarray(content)
        is_plain_float = array.dtype == np.float64 and not isinstance(content, np.ndarray | np.generic)
        parsed.graph.initializer.append(numpy_helper.from_array(array.astype("f") if is_plain_float else array, name))
    return parsed


def run(proto, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def operators(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]


def counts(proto):
    return Counter(operators(proto))


def feeds_for(proto, size=3):
    feeds = {}
    for value in proto.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else size for dim in tensor.shape.dim]
        feeds[value.name] = np.asarray(normal(*shape), onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feeds


def assert_same(got, wanted, rtol=1e-4, atol=1e-4):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        if isinstance(theirs, list):
            assert_same(ours, theirs, rtol, atol)
        elif isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def optimized(original, feeds=None, tolerance=1e-4, **options):
    """The result, once it is known to be valid, to give the original's answers, and to be a fixed point."""
    result = wb.optimize(original, **options)
    onnx.checker.check_model(result.model, full_check=True)
    feeds = feeds_for(original) if feeds is None else feeds
    assert_same(run(result.model, feeds), run(original, feeds), tolerance, tolerance)
    assert not wb.optimize(result.model, **options).rewrites
    return result
