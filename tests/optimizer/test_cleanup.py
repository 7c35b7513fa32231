import numpy as np
import onnx
import pytest

import workbench as wb
from graphs import assert_same, model, normal, operators, optimized, run
from workbench.course.networks import Network, untidy_network

CONSTANTS = {"zero": 0.0, "one": 1.0, "w": normal(4), "i0": [0], "i1": [1], "far": [2**62], "no_pads": [0] * 4}
CONSTANTS |= {"same": [0, 4], "rest": [-1], "ones": [1, 1], "empty": np.zeros((0, 4), "f"), "yes": True}


def around(body):
    return model(f"(float[n,4] x) => (float[m,k] y) {{ {body} y = Sin(h) }}", **CONSTANTS)


@pytest.mark.parametrize(
    "body",
    [
        "a = Cos(x) b = Exp(a) c = Add(b, a) h = Identity(x)",
        "h, mask = Dropout(x)",
        "h = Reshape(x, same)",
        "s = Shape(x) a = Reshape(x, rest) h = Reshape(a, s)",
        "h = Flatten(x)",
        "a = Transpose(x) h = Transpose(a)",
        "a = Cast<to=11>(x) h = Cast<to=1>(a)",
        "h = Slice(x, i0, far)",
        "h = Pad(x, no_pads)",
        "h = Expand(x, ones)",
        "h = Concat<axis=0>(empty, x)",
        "a = Mul(one, x) h = Add(a, zero)",
        "a = Unsqueeze(x, i1) h = Squeeze(a, i1)",
        "h = Where(yes, x, zero)",
        "h = If(yes) <then_branch = a () => (float[n,4] t) { t = Mul(x, one) },"
        " else_branch = b () => (float[n,4] t) { t = Neg(x) }>",
    ],
)
def test_only_the_sine_is_left(body):
    result = optimized(around(body), fuse=False).model
    assert operators(result) == ["Sin"] and not result.graph.initializer


@pytest.mark.parametrize(
    "body, left",
    [
        ("h = Sub(zero, x)", ["Sub"]),
        ("a = Cast<to=10>(x) b = Cast<to=6>(a) h = Cast<to=1>(b)", ["Cast"] * 3),
        ("a = Exp(w) b = Sqrt(a) h = Add(x, b)", ["Add"]),
        ("a = Cos(x) b = Cos(x) h = Add(a, b)", ["Cos", "Add"]),
        ("s = Shape(x) n = Gather(s, i0) t = Concat<axis=0>(n, rest) a = Tile(x, ones) h = Reshape(a, t)", []),
        ("a = Add(x, w) h = Add(a, w)", ["Add", "Add"]),
    ],
)
def test_what_cleaning_up_leaves(body, left):
    assert operators(optimized(around(body), fuse=False).model) == [*left, "Sin"]


def test_an_empty_batch_still_runs():
    body = "s = Shape(x) t = Concat<axis=0>(i1, s) a = Reshape<allowzero=1>(x, t) b = Cos(a) h = Squeeze(b, i0)"
    optimized(around(body), {"x": np.zeros((0, 4), "f")})


def test_dynamic_axes_that_share_a_name_may_differ():
    original = model("(float[d,d] x) => (float[a,b] y) { t = Transpose(x) s = Shape(t) y = Reshape(x, s) }")
    optimized(original, {"x": normal(2, 3)})


def test_a_stale_stored_shape_is_not_believed():
    original = model("(float[n] x) => (int64[1] y) <float[1] h> { h = Sin(x) y = Shape(h) }")
    optimized(original, {"x": normal(5)})


def test_a_constant_of_terabytes_is_not_folded():
    original = model("(float[1] x) => (float[a,b] y) { c = ConstantOfShape(s) y = Add(x, c) }", s=[10**6, 10**6])
    result = wb.optimize(original)
    assert "3,999,999,999,984 bytes" in result.declined[0].reason and result.nodes_after == 2


def test_only_equal_weights_merge():
    a, b = normal(2000), np.zeros(2000, "f")
    text = "(float[2000] x) => (float[2000] y) { p = Max(x, a) q = Min(p, a2) r = Max(q, b) y = Min(r, b2) }"
    result = optimized(model(text, a=a, a2=a.copy(), b=b, b2=np.append(b[1:], np.float32(1))))
    assert [tensor.name for tensor in result.model.graph.initializer] == ["a", "b", "b2"]


def test_loops_are_optimized_inside_and_keep_their_state():
    text = """(float[4] x, float[4] unused) => (float[4] y, float[4] state) {
        state = Identity(x)
        y = Loop(three, yes, x) <body = step (int64 i, bool go, float[4] v) => (bool again, float[4] out) {
            again = Identity(go) dead = Cos(state) a = Add(v, w) b = Add(a, w) out = Identity(b) }> }"""
    result = optimized(model(text, three=3, yes=True, w=normal(4))).model
    assert [value.name for value in result.graph.input] == ["x", "unused"]
    assert [node.op_type for node in result.graph.node[-1].attribute[0].g.node] == ["Identity", "Add"]


def test_local_functions_are_seen_through():
    function = '<domain: "local", opset_import: ["": 18]> Shift(a, b) => (c) { c = Add(a, b) }'
    original = model(
        "(float[4] x) => (float[4] y) { h = local.Shift(x, w) y = local.Shift(h, w) }", 18, function, w=normal(4)
    )
    result = optimized(original).model
    assert operators(result) == ["Add"] and not result.functions


def test_unknown_operators_are_left_alone():
    text = "(float[4] x) => (float[4] y) { i = Identity(x) a = local.Draw(i) b = local.Draw(i) y = Sub(a, b) }"
    result = wb.optimize(model(text))
    assert operators(result.model) == ["Draw", "Draw", "Sub"]
    assert result.verify().status == "unverified"


def test_classifiers_with_map_outputs():
    original = model(
        "(float[n,2] x) => (float y) { h = Identity(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[3,4]>(h) }"
    )
    original.opset_import.add(domain="ai.onnx.ml", version=1)
    one = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
    original.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(one))
    result = wb.optimize(original)
    assert result.model.graph.output == original.graph.output and result.nodes_after == 1
    assert result.verify().status == "verified"


def test_whatever_is_kept_survives_with_its_value():
    original = untidy_network()
    for node in original.graph.node:
        assert node.name in [each.name for each in wb.optimize(original, "functions", keep=node.name).model.graph.node]
        exposed = [
            onnx.ModelProto.FromString(original.SerializeToString()),
            wb.optimize(original, keep=node.output).model,
        ]
        for proto in exposed:
            proto.graph.output.add(name=node.output[0])
        feeds = {"x": normal(2, 3, 16, 16)}
        assert_same(run(exposed[1], feeds), run(exposed[0], feeds))
    with pytest.raises(ValueError, match=r"'Rellu'.*Did you mean 'Relu'"):
        wb.optimize(original, keep=["Rellu"])


def test_every_prefix_of_the_steps_is_a_valid_model():
    original = untidy_network()
    untouched, whole = original.SerializeToString(), wb.optimize(original, "functions")
    assert {step.family for step in whole.rewrites} == {"unused", "noops", "constants", "linear", "activations"}
    for count in range(len(whole.rewrites) + 1):
        partial = wb.optimize(original, "functions", max_rewrites=count)
        assert partial.rewrites == whole.rewrites[:count] and partial.verify()
    assert original.SerializeToString() == untouched
    assert len(whole.to_frame()) == len(whole.rewrites) and "no kernel of their own" in whole.report()
    assert {step.family for step in wb.optimize(original, rules=["unused"]).rewrites} == {"unused"}


def test_a_long_chain_meets_no_recursion_limit():
    net = Network([4])
    y = dead = net.x
    for _ in range(1500):
        y, dead = net.Identity(net.Add(y, 0.5)), net.Sin(dead)
    assert optimized(net.finish(y)).nodes_after == 1
