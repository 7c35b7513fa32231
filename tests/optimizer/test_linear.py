import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import workbench as wb
from graphs import feeds_for, model, normal, operators, optimized, run
from workbench.course.networks import Network, conv_stack, dense_stack


def channels(net, x):
    return net.normal("c", 4, 1, 1, mean=2, scale=0.2)


IMAGE_LAYERS = {
    "Add": lambda net, x: net.Add(x, channels(net, x)),
    "Sub": lambda net, x: net.Sub(channels(net, x), x),
    "Mul": lambda net, x: net.Mul(channels(net, x), x),
    "Div": lambda net, x: net.Div(x, channels(net, x)),
    "norm": lambda net, x: net.batch_norm(x, 4),
    "Conv": lambda net, x: net.conv(x, 4, 4, 3, pads=[0] * 4),
    "same": lambda net, x: net.conv(x, 4, 4, 3, pads=None, auto_pad="SAME_LOWER", strides=[2, 2]),
    "1x1": lambda net, x: net.conv(x, 4, 4, 1),
    "depthwise": lambda net, x: net.Conv(x, net.normal("w", 4, 1, 3, 3), group=4),
    "transposed": lambda net, x: net.ConvTranspose(x, net.normal("w", 4, 2, 3, 3), group=2, strides=[2, 2]),
    "instance": lambda net, x: net.InstanceNormalization(x, net.normal("g", 4), net.normal("b", 4)),
}
PAIRS = """Add Add, Sub Add, Add Conv, Sub Conv, Mul Mul, Mul Div, Mul Conv, Div same, Mul transposed, norm norm,
norm Conv, norm depthwise, norm Mul, Conv Mul, Conv Add, Conv Sub, Conv norm, Conv 1x1, 1x1 Conv, same 1x1,
depthwise norm, transposed norm, instance Mul"""


@pytest.mark.parametrize("pair", PAIRS.split(","), ids=str.strip)
def test_pairs_become_one_node(pair):
    net = Network(["batch", 4, 9, 8])
    first, second = map(IMAGE_LAYERS.get, pair.split())
    assert optimized(net.finish(second(net, first(net, net.x)))).nodes_after == 1


def test_dense_layers_and_scale_and_bias():
    net = Network(["batch", 4])
    y = net.dense(net.batch_norm(net.dense(net.batch_norm(net.x, 4), 4, 9), 9), 9, 3)
    assert operators(optimized(net.finish(y)).model) == ["Gemm"]
    result = optimized(dense_stack([8, 16, 16, 8]))
    assert sum(step.multiply_adds_saved for step in result.rewrites) == 8 * 16 * 2 + 16 * 16 - 8 * 8


@st.composite
def convolution(draw, axes):
    def each(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(axes)]

    settings = {"kernel_shape": each(1, 2, 3), "strides": each(1, 1, 2), "dilations": each(1, 1, 2)}
    pads = each(0, 1) + each(0, 2) if draw(st.booleans()) else [0] * 2 * axes
    return settings | {"pads": pads, "group": draw(st.sampled_from([1, 1, 2, 4]))}, draw(st.booleans())


def conv(net, x, inputs, outputs, drawn):
    settings, has_bias = drawn
    weight = net.normal("w", outputs, inputs // settings["group"], *settings["kernel_shape"], scale=0.2)
    return net.Conv(x, weight, net.normal("b", outputs) if has_bias else None, **settings)


@given(st.integers(1, 3).flatmap(lambda axes: st.tuples(convolution(axes), convolution(axes))))
def test_any_two_convolutions_in_a_row(pair):
    net = Network([1, 4, *[15] * len(pair[0][0]["strides"])])
    result = optimized(net.finish(conv(net, conv(net, net.x, 4, 64, pair[0]), 64, 4, pair[1])))
    assert result.nodes_after == 1 or result.declined
    assert all(step.multiply_adds_saved >= 0 for step in result.rewrites)


@given(convolution(2), convolution(2))
def test_any_two_convolutions_side_by_side(first, second):
    for settings, _ in (first, second):  # pad each to the input's size, on a side of its own
        spans = [(size - 1) * step for size, step in zip(settings["kernel_shape"], settings["dilations"], strict=True)]
        begins = [min(pad, span) for pad, span in zip(settings["pads"], spans, strict=False)]
        settings["pads"] = begins + [span - begin for span, begin in zip(spans, begins, strict=True)]
        settings["strides"] = first[0]["strides"]
    net = Network([1, 4, 9, 10])
    result = optimized(net.finish(net.Add(conv(net, net.x, 4, 4, first), conv(net, net.x, 4, 4, second))))
    assume(result.nodes_after == 1)


def test_kernel_and_stride_of_merged_convolutions():
    net = Network([1, 2, 21, 21])
    y = net.conv(net.conv(net.x, 2, 64, 3, strides=[2, 2]), 64, 2, 3, pads=[0] * 4, strides=[3, 3])
    (node,) = optimized(net.finish(y)).model.graph.node
    settings = {given.name: list(given.ints) for given in node.attribute}
    assert (settings["kernel_shape"], settings["strides"]) == ([7, 7], [6, 6])


def test_repvgg_blocks():
    assert operators(optimized(conv_stack(2, 4, 8, branches=(3, 1))).model) == ["Conv", "Relu"] * 2
    net = Network([1, 4, 8, 8])
    y = net.Sum(net.batch_norm(net.x, 4), net.conv(net.x, 4, 4, 1), net.x, net.conv(net.x, 4, 4, 3))
    assert operators(optimized(net.finish(y)).model) == ["Conv"]


def test_a_shared_first_layer_counts_as_staying():
    def skip(inputs, width):
        net = Network(["batch", inputs])
        hidden = net.dense(net.x, inputs, width)
        return optimized(net.finish(net.Mul(net.Tanh(hidden), net.dense(hidden, width, width))))

    assert "must stay" in skip(16, 12).declined[0].reason
    assert skip(2, 12).rewrites[0].multiply_adds_saved == 12 * 12 - 2 * 12


def test_a_bottleneck_stays():
    result = optimized(dense_stack([64, 2, 64]))
    assert result.nodes_after == 2 and "16× the multiply-adds" in result.declined[0].reason


@pytest.mark.parametrize(
    "body",
    [
        "s = Sub(x, big) y = Gemm(s, w, b)",
        "s = Sub(x, big) t = Mul(s, b) u = Add(t, b) y = Gemm(u, w, b)",
        "s = Sub(x, big) t = Add(s, b) y = Relu(t)",
        "s = Add(x, huge) t = Sub(s, huge) y = Sub(t, x)",
    ],
)
def test_a_large_shift_keeps_its_digits(body):
    original = model(f"(float[n,8] x) => (float[n,8] y) {{ {body} }}", big=1e5, huge=1e9, w=normal(8, 8), b=normal(8))
    result = optimized(original, {"x": 1e5 + normal(50, 8)})
    assert any("loses digits" in entry.reason for entry in result.declined)


@pytest.mark.parametrize("factor, word", [(1e25, "overflow"), (1e-25, "too small")])
def test_folds_that_leave_the_range(factor, word):
    original = model("(float[2] x) => (float[2] y) { s = Mul(x, c) y = Mul(s, c) }", c=factor)
    feeds = {"x": np.float32([1, 2]) / np.float32(factor)}
    result = wb.optimize(original)
    assert word in result.declined[0].reason
    assert run(result.model, feeds)[0] == pytest.approx([factor, 2 * factor], rel=1e-5, abs=0)


def test_a_pad_and_a_distant_factor_are_absorbed():
    net = Network([1, 4, 6, 6])
    y = net.Transpose(net.conv(net.Pad(net.x, [0, 0, 1, 2, 0, 0, 0, 1]), 4, 4, 3), perm=[0, 2, 3, 1])
    assert operators(optimized(net.finish(net.Div(y, 8.0))).model) == ["Conv", "Transpose"]


@st.composite
def random_graph(draw):
    """Each step reads any earlier value, so there are forks, skips and dead ends. All values are [n, 4, 4, 4]."""
    net = Network([draw(st.sampled_from(["n", 2])), 4, 4, 4], seed=draw(st.integers(0, 9)))
    shapes = st.sampled_from([(), (1,), (4,), (4, 1), (4, 1, 1), (1, 4, 1, 1), (4, 4, 4)])

    def number():
        return net.normal("c", *draw(shapes), mean=1, scale=draw(st.sampled_from([0, 0.1])))

    steps = [
        lambda x, _: net.op(draw(st.sampled_from(["Add", "Sub", "Mul", "Div"])), x, number()),
        lambda x, _: net.op(draw(st.sampled_from(["Add", "Sub", "Mul"])), number(), x),
        lambda x, other: net.op(draw(st.sampled_from(["Add", "Sub", "Sum", "Max"])), x, other),
        lambda x, _: net.op(draw(st.sampled_from(["Relu", "Tanh", "Neg", "Identity", "Dropout"])), x),
        lambda x, _: net.Mul(x, net.Sigmoid(x)),
        lambda x, _: net.conv(x, 4, 4, draw(st.sampled_from([1, 3]))),
        lambda x, _: net.ConvTranspose(x, net.normal("w", 4, 2, 3, 3, scale=0.2), group=2, pads=[1] * 4),
        lambda x, _: net.batch_norm(x, 4),
        lambda x, _: net.MatMul(x, net.normal("w", 4, 4, scale=0.5)),
        lambda x, _: net.Transpose(x, perm=[0, *draw(st.permutations([1, 2, 3]))]),
        lambda x, other: net.Reshape(net.Flatten(x, axis=draw(st.integers(0, 4))), net.Shape(other)),
        lambda x, _: net.Cast(net.Cast(x, to=11), to=1),
        lambda x, _: net.Slice(x, *draw(st.sampled_from([([0], [99], [2]), ([-1], [-99], [1], [-1])]))),
    ]
    values = [net.x]
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=14)):
        values.append(
            step(
                values[-1] if draw(st.integers(0, 3)) else draw(st.sampled_from(values)), draw(st.sampled_from(values))
            )
        )
    if draw(st.booleans()) and len(values) > 2:
        net.output(draw(st.sampled_from(values[:-1])), "extra", np.float32, [None, 4, 4, 4])
    return net.finish(values[-1])


@given(random_graph(), st.sampled_from(["onnx", "onnxruntime", "functions"]))
def test_random_graphs(graph, target):
    result = optimized(graph, feeds_for(graph), target=target)
    assert result.nodes_after <= result.nodes_before
