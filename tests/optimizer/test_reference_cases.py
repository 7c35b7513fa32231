"""Whole collections of models: the project's tricky cases, and those that ship with onnx."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from graphs import assert_same, operators, run

TARGETS = ["onnx", "onnxruntime", "functions"]
CASES = Path(__file__).parents[3] / "shared" / "optimizer-cases"
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in CASES.glob("*/case.json")), ids=lambda path: path.name
)
def test_tricky_case(folder):
    case, original = json.loads((folder / "case.json").read_text()), onnx.load(folder / "model.onnx")
    for target in TARGETS:
        result = wb.optimize(folder / "model.onnx", target).model
        onnx.checker.check_model(result, full_check=True)
        assert [value.name for value in result.graph.output] == [value.name for value in original.graph.output]
        assert not wb.optimize(result, target).rewrites
        if target == "onnx":
            assert case.get("min_nodes", 0) <= len(operators(result)) <= case.get("max_nodes", 10**6)
        for feeds in (dict(np.load(path)) for path in folder.glob("inputs*.npz")):
            if case.get("random"):
                assert any(output.any() for output in run(result, feeds))
            else:
                assert_same(run(result, feeds), run(original, feeds), case["rtol"], case["atol"])


def with_constant_inputs(model, feeds, first):
    """The same model with its inputs from `first` on as weights, which gives the rules something to do."""
    model, feeds = onnx.ModelProto.FromString(model.SerializeToString()), dict(feeds)
    for value in list(model.graph.input)[first:]:
        if isinstance(feeds.get(value.name), np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
            model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model, feeds


def with_shape_outputs(model):
    """Reading each result's shape puts the optimizer's inference to the test."""
    for value in list(model.graph.output):
        if value.type.HasField("tensor_type") and any(entry.domain == "" for entry in model.opset_import):
            model.graph.node.append(onnx.helper.make_node("Shape", [value.name], [f"{value.name}/shape"]))
            model.graph.output.append(onnx.helper.make_tensor_value_info(f"{value.name}/shape", 7, [None]))
    return model


def test_the_node_cases_of_onnx():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    checked, failures = 0, []
    for case in cases:
        given = [np.asarray(item) if isinstance(item, np.generic) else item for item in case.data_sets[0][0]]
        inputs = {value.name: item for value, item in zip(case.model.graph.input, given, strict=False)}
        case.model.ir_version = min(case.model.ir_version, 13)
        for first in (99, 1, 0):
            model, feeds = with_constant_inputs(case.model, inputs, first)
            model = with_shape_outputs(model)
            try:
                expected = run(model, feeds)
            except Exception:
                break
            if any(word in case.name for word in ("random", "bernoulli", "training_dropout")):
                break
            checked += 1
            try:
                tolerance = 1e-2 if "16" in case.name or getattr(expected[0], "dtype", "") == "float16" else 1e-4
                assert_same(run(wb.optimize(model, "onnxruntime").model, feeds), expected, tolerance, tolerance)
            except Exception as error:
                failures.append(f"{case.name} ({first}): {error!r:.200}")
    assert checked > 3000
    assert not failures, "\n".join(failures)


def with_seeded_weights(model):
    random, shapes = np.random.default_rng(0), {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    gains = {name for node in model.graph.node if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        noise = random.random(shape, np.float32) - np.float32(0.5)
        weight = 1 + noise / 4 if node.output[0] in gains else noise * np.float32(3 / np.sqrt(np.prod(shape[1:]) + 9))
        model.graph.initializer.append(numpy_helper.from_array(weight, node.output[0]))
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], 1, weight.shape))
        model.graph.node.remove(node)
    if model.graph.node[-1].op_type == "Softmax":  # would hide small errors
        model.graph.node[-1].op_type = "Identity"
    return model


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_light_models_of_onnx(path):
    model = with_seeded_weights(onnx.load(path))
    weights = {tensor.name for tensor in model.graph.initializer}
    (image,) = (value.name for value in model.graph.input if value.name not in weights)
    feeds = {image: np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)}
    result = wb.optimize(model, "onnxruntime")
    assert result.nodes_after < result.nodes_before
    assert_same(run(result.model, feeds), run(model, feeds))
