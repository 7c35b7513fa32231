"""Activations, kernels and lossy precisions."""

import numpy as np
import pytest

import tiny
import workbench as wb
from graphs import assert_same, counts, model, normal, operators, optimized, run
from workbench.course.networks import Network, dense_stack
from workbench.optimizer.rules.activations import PLAIN

ACTIVATIONS = {name: f"y = {name}(h)" for name in PLAIN} | {
    "Relu6": "y = Clip(h, zero, six)",
    "spelled Swish": "s = Sigmoid(h) y = Mul(s, h)",
}
LAYERS = {
    "Gemm": ("2,4", "h = Gemm<transB=1>(x, w2, b)"),
    "MatMul and Add": ("2,3,4", "m = MatMul(x, w2) h = Add(b, m)"),
    "Conv": ("1,4,5,5", "h = Conv<pads=[1,1,1,1]>(x, w4, b)"),
    "depthwise": ("1,4,5,5", "h = Conv<group=4>(x, thin)"),
    "ConvTranspose": ("1,4,5,5", "h = ConvTranspose(x, w4)"),
    "BatchNormalization": ("1,4,5,5", "h = BatchNormalization(x, b, b, b, positive)"),
    "InstanceNormalization": ("1,4,5,5", "h = InstanceNormalization(x, b, b)"),
}
WEIGHTS = {"w2": normal(4, 4), "w4": normal(4, 4, 3, 3, scale=0.2), "thin": normal(4, 1, 3, 3), "b": normal(4)}
WEIGHTS |= {"positive": np.ones(4, "f"), "zero": 0.0, "six": 6.0}


def pair(layer, activation, more_outputs=""):
    shape, body = LAYERS[layer]
    result = "float[" + ",".join("?" * len(shape.split(","))) + "]"
    outputs = f"{result} y" + (f", {result} {more_outputs}" if more_outputs else "")
    return model(f"(float[{shape}] x) => ({outputs}) {{ {body} {ACTIVATIONS[activation]} }}", 24, **WEIGHTS)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_activation_under_every_target(layer):
    kernels = {"Gemm": {"Relu", "Tanh", "Sigmoid", "Softplus"}}
    kernels |= dict.fromkeys(("Conv", "depthwise"), frozenset({"Relu", "Relu6", "Tanh", "Sigmoid"}))
    for activation in ACTIVATIONS:
        original = pair(layer, activation)
        assert optimized(original, target="functions").nodes_after == 1
        assert operators(optimized(original).model) == operators(original)
        result = optimized(original, target="onnxruntime")
        assert (result.nodes_after == 1) == (activation in kernels.get(layer, ())), activation


@pytest.mark.parametrize("activation", ["Relu", "spelled Swish"])
def test_an_output_counts_as_a_reader(activation):
    result = optimized(pair("Conv", activation, "h"), target="functions")
    assert not result.model.functions and "something else reads" in result.declined[0].reason


def test_layers_merge_first_and_take_one_activation():
    net = Network(["n", 4])
    y = net.Tanh(net.Relu(net.dense(net.dense(net.x, 4, 8), 8, 4)))
    assert operators(optimized(net.finish(y), target="functions").model) == ["Gemm_Relu", "Tanh"]


def test_kernels_depend_on_the_device():
    assert operators(wb.optimize(pair("Conv", "Tanh"), "onnxruntime", device="cuda").model) == ["Conv", "Tanh"]
    assert operators(wb.optimize(pair("Conv", "Relu"), "onnxruntime", device="cuda").model) == ["FusedConv"]


NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "root": 2**0.5, "c": 0.044715, "k": (2 / np.pi) ** 0.5}


@pytest.mark.parametrize(
    "body, kernel",
    [
        ("a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)", ["Gelu"]),
        ("a = Div(x, root) e = Erf(a) g = Add(one, e) p = Mul(half, x) y = Mul(g, p)", ["Gelu"]),
        (
            "q = Pow(x, three) r = Mul(c, q) s = Add(x, r) t = Mul(s, k) e = Tanh(t) "
            "g = Add(e, one) p = Mul(x, half) y = Mul(p, g)",
            ["Gelu"],
        ),
        ("a = Div(x, two) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)", None),
        (
            "m = ReduceMean(x, last) d = Sub(x, m) s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, c) r = Sqrt(e) "
            "n = Div(d, r) g = Mul(n, w) y = Add(g, w)",
            ["LayerNormalization"],
        ),
    ],
)
def test_spelled_out_formulas(body, kernel):
    original = model(f"(float[n,4] x) => (float[n,4] y) {{ {body} }}", 20, last=[-1], w=normal(4), **NUMBERS)
    assert operators(optimized(original).model) == (kernel or operators(original))


@pytest.mark.parametrize("opset", [13, 24])
@pytest.mark.parametrize(
    "scores, fuses",
    [
        ("p = Softmax<axis=3>(s)", True),
        ("b = Where(hidden, lowest, zero) t = Add(b, s) p = Softmax(t)", True),
        ("t = Where(hidden, lowest, s) p = Softmax(t)", True),
        ("b = Where(hidden, minus, zero) t = Add(s, b) u = Softmax(t) n = IsNaN(u) p = Where(n, zero, u)", True),
        ("t = Where(hidden, zero, s) p = Softmax(t)", False),
        ("p = Softmax<axis=2>(s)", False),
    ],
)
def test_attention(opset, scores, fuses):
    text = f"""(float[b,q,8] x, float[b,k,8] z, bool[b,1,1,k] hidden) => (float[b,q,8] y) {{
        q0 = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(q0) z1 = Add(z, w) z2 = Add(z, w2)
        k0 = Reshape(z1, split) k = Transpose<perm=[0,2,3,1]>(k0)
        v0 = Reshape(z2, split) v = Transpose<perm=[0,2,1,3]>(v0)
        r = MatMul(q, k) s = Div(r, three) {scores}
        o = MatMul(p, v) m = Transpose<perm=[0,2,1,3]>(o) y = Reshape(m, join) }}"""
    lows = {"lowest": np.finfo("f").min, "minus": -np.inf, "zero": 0.0, "three": 3.0}
    original = model(text, opset, split=[0, 0, 2, 4], join=[0, 0, 8], w=normal(8), w2=normal(8), **lows)
    hidden = np.array([[0, 0, 1, 1, 0], [1, 1, 1, 1, 1]], bool)[:, None, None]
    result = optimized(original, {"x": normal(2, 3, 8), "z": normal(2, 5, 8), "hidden": hidden}, target="onnxruntime")
    assert ("Softmax" not in operators(result.model)) == fuses


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_int8_reports_its_error_and_calibration_lowers_it(target):
    original = dense_stack([64, 64, 64], "Relu")
    original.graph.initializer[0].raw_data = (normal(64, 64) / np.float32([300] + [8] * 63)[:, None]).tobytes()
    feed = {"x": normal(200, 64) * np.float32([50] + [1] * 63)}
    plain, calibrated = (wb.optimize(original, target, precision="int8", calibration=given) for given in (None, feed))
    assert plain.verify(feed).status == "lossy"
    assert 0 < calibrated.verify(feed).max_error < min(0.1, plain.verify(feed).max_error / 2)
    assert_same(run(plain.model, {"x": feed["x"][:1]}), [run(plain.model, feed)[0][:1]], 1e-6, 1e-6)


def test_the_float16_graph_is_close_even_on_the_cpu(tmp_path):
    encoder = wb.EmbeddingModel(tiny.encoder_folder(tmp_path / "source"))
    result = wb.optimize(encoder.export(tmp_path / "export"), device="cuda", precision="float16")
    assert 0 < result.verify(encoder.tokenize(tiny.TEXTS[:3])).max_error < 0.03
    assert counts(wb.optimize(tmp_path / "export", "onnxruntime", device="cuda").model)["MultiHeadAttention"] == 2
