"""One finite-difference check for every rule. Adding an operator is one row here."""

import re

import numpy as np
import onnx
import pytest

import workbench as wb
from graphs import model, run
from workbench.optimizer.rules.activations import PLAIN
from workbench.training.gradients import RULES

# In a row, a weight is written as its shape, as in a[2,3], and a vector of integers as #(0,1).
SMOOTH = [*PLAIN, "Abs", "Identity", "Reciprocal", "Gelu", "Softsign", "HardSwish", "Mish", "Softmax", "LogSoftmax"]
SIGNED = ["Relu", "Abs", "Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "Gelu", 'Gelu<approximate="tanh">']
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]
RECURRENT = "x[4,2,3], w[{d},{g},3], r[{d},{g},2], b[{d},{gg}]"
ROWS = [
    *(f"y = {op}(a[2,3])" for op in SMOOTH if op != "Acosh"),
    *(f"s = Sub(a[4,5], half) y = {op}(s)" for op in SIGNED),
    "s = Exp(a[2,3]) y = Acosh(s)",
    *(f"y = {op}(a[2,1,3], b[4,1])" for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean")),
    "y = Mul(a[2,3], a)",
    "s = Sub(a[4,3], half) y = PRelu(s, b[3])",
    "c = Greater(a[2,3], half) y = Where(c, a, b[3])",
    "y = Clip(a[4,5], half)",
    "d = Cast<to=11>(a[3]) y = CastLike(d, a)",
    "y = Expand(a[3,1], #(2,1,4))",
    "n = NonZero(b[3]) s = Shape(n) e = Expand(a[1], s) y = Mul(e, c[2,1,3])",
    *(
        f"y = MatMul(a[{a}], b[{b}])"
        for a, b in [("2,3", "3,4"), ("5,2,3", "3,4"), ("2,1,2,3", "4,3,2"), ("2,3", "4,3,2")]
    ),
    *(f"y = MatMul(a[{a}], b[{b}])" for a, b in [("3", "3"), ("3", "3,2"), ("4,2,3", "3"), ("3", "2,3,4")]),
    *(f"y = Gemm<transA={i}, transB={j}, alpha=0.5, beta=2.0>(a[3,3], b[3,3], c[3,1])" for i in (0, 1) for j in (0, 1)),
    'y = Einsum<equation="bij, bjk -> bik">(a[2,3,4], b[2,4,2])',
    'y = Einsum<equation="...ij,jk">(a[2,3,4], b[4,2])',
    'y = Einsum<equation="ij,k,kl->il">(a[2,3], b[4], c[4,2])',
    *(f"y = Reduce{kind}<keepdims={keep}>(a[2,3,4], #(0,-1))" for kind in REDUCTIONS for keep in (0, 1)),
    "y = ReduceMean<keepdims=0>(a[2,3])",
    "s = Sub(a[4,3], half) r = Relu(s) t = Sub(r, b[3]) y = ReduceProd(t, #(1))",
    "y = CumSum<exclusive=1>(a[2,4], one)",
    "y = Softmax<axis=0>(a[3,2])",
    "y = SoftmaxCrossEntropyLoss<ignore_index=2>(a[4,3], #(0,2,1,1), classes)",
    'y = SoftmaxCrossEntropyLoss<reduction="none">(a[2,3,2], grid)',
    "y = NegativeLogLikelihoodLoss(a[4,3], #(0,2,1,1))",
    "r = Reshape(a[2,6], #(0,3,-1)) u = Unsqueeze(r, #(1)) s = Squeeze(u) y = Flatten(s)",
    "t = Transpose<perm=[1,2,0]>(a[2,3,4]) y = Transpose(t)",
    "y = Concat<axis=-1>(a[2,1], b[2,3], a)",
    "p, y, q = Split<axis=1>(a[2,6], #(1,2,3))",
    "y = Slice(a[4,5], #(1,-3), #(3,99))",
    "y = Slice(a[4,5], #(-1), #(0), #(1), #(-2))",
    "y = Pad(a[3,4], #(1,-1,0,2))",
    *(f'y = Pad<mode="{mode}">(a[3,4], #(1,2,0,2))' for mode in ("reflect", "edge")),
    "y = Gather(a[5,3], #(4,0,-1,4,2))",
    "y = Gather(a[4], grid)",
    "y = Gather<axis=1>(a[2,3,2], grid)",
    "y = Gather<axis=1>(a[2,3,2], one)",
    "y = GatherElements<axis=1>(a[2,3], grid)",
    "y = GatherND(a[3,3,2], grid)",
    "y = ScatterND(a[3,3], grid, b[2])",
    'y = ScatterElements<axis=1, reduction="add">(a[2,3], grid, b[2,2])',
    "y = Tile(a[2,3], #(2,2))",
    "y = Trilu(a[3,3])",
    "d = DepthToSpace<blocksize=2>(a[1,4,2,3]) y = SpaceToDepth<blocksize=2>(d)",
    'y = Resize(a[1,2,2,3], "", "", #(1,2,4,5))',
    "y = LayerNormalization(a[2,3,4], b[4], c[4])",
    "y = LayerNormalization<axis=1>(a[2,3,4], b[3,4])",
    "y = RMSNormalization(a[2,3,4], b[4])",
    "y = GroupNormalization<num_groups=2>(a[2,4,3], b[4], c[4])",
    "y = InstanceNormalization(a[2,3,4], b[3], c[3])",
    "y = BatchNormalization(a[4,3,2], b[3], c[3], mean[3], variance[3])",
    "y = BatchNormalization(a[5,3], b[3], c[3], mean[3], variance[3])",
    "y = LpNormalization(a[3,4])",
    "y = Dropout(a[6,5], half)",
    "y = Attention<is_causal=1>(a[2,2,3,4], b[2,1,3,4], c[2,1,3,2])",
    "y = Attention<q_num_heads=2, kv_num_heads=2>(a[1,3,4], b[1,5,4], c[1,5,4], d[3,5])",
    "y = Conv<pads=[1,1,1,1]>(a[2,2,4,5], b[3,2,3,3], c[3])",
    "y = Conv<strides=[2,3], dilations=[2,1], pads=[0,1,2,0], group=2>(a[2,4,7,8], b[6,2,2,3])",
    "y = Conv<dilations=[2], group=3, pads=[1,0]>(a[2,3,7], b[3,1,3])",
    "y = Conv<pads=[3,3]>(a[1,2,3], b[2,2,2])",
    "y = Conv(a[2,2,2,1], b[5,2,1,1])",
    "y = Conv<strides=[1,2,1]>(a[1,2,3,4,3], b[2,2,2,2,2])",
    *(f'y = Conv<auto_pad="SAME_{end}", strides=[2,1]>(a[1,2,6,5], b[2,2,3,2])' for end in ("UPPER", "LOWER")),
    "y = ConvTranspose<strides=[2,2], pads=[1,0,0,1], output_padding=[1,0], group=2>(a[2,4,3,3], b[4,3,3,2], c[6])",
    "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(a[2,2,6,5])",
    *(
        f"s = Sub(a[{shape}], half) r = Relu(s) p = MaxPool<kernel_shape=[{side}], strides=[{side}]>(r) y = Mul(p, p)"
        for shape, side in [("2,2,4,6", "2,2"), ("1,2,6,4", "3,1"), ("2,1,8", "4"), ("1,1,2,4,3", "2,2,3")]
    ),
    "r = Relu(a[1,2,5,4]) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Exp(p)",
    "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a[2,2,5,4])",
    *(
        f"y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad={n}>(a[2,2,6])"
        for n in (0, 1)
    ),
    'y = AveragePool<kernel_shape=[2,3], auto_pad="SAME_UPPER">(a[1,2,4,4])',
    "y = GlobalAveragePool(a[2,3,2,2])",
    "y = GlobalMaxPool(a[2,3,4])",
    f"y = LSTM<hidden_size=2>({RECURRENT.format(d=1, g=8, gg=16)})",
    f'p, h, c = LSTM<hidden_size=2, direction="bidirectional">({RECURRENT.format(d=2, g=8, gg=16)},'
    " lengths, i[2,2,2], j[2,2,2]) y = Sum(p, h, c)",
    f'p, y = GRU<hidden_size=2, direction="reverse">({RECURRENT.format(d=1, g=6, gg=12)}, lengths, i[1,2,2])',
    f'y = GRU<hidden_size=2, direction="bidirectional", linear_before_reset=1>({RECURRENT.format(d=2, g=6, gg=12)})',
    "y = GRU<hidden_size=2>(x[3,2,3], w[1,6,3], r[1,6,2])",
]
CONSTANTS = {"half": 0.5, "one": 1, "grid": [[0, 2], [1, 1]], "classes": [0.5, 2.0, 1.0], "lengths": np.int32([4, 2])}


def graph_of(row):
    """The loss is a random projection of y. A weight's values are spread out, so that no step crosses a kink."""
    random, tensors = np.random.default_rng(0), dict(CONSTANTS)

    def weight(match):
        shape = tuple(map(int, match[2].split(",")))
        count = np.prod(shape)
        spread = (random.permutation(count) + 0.25 + len(tensors) % 4 / 6).reshape(shape) / (count + count % 2)
        tensors[match[1]] = (0.15 + 0.7 * spread - 0.5 * (match[1] in "xwr")).astype(np.float32)
        return match[1]

    def integers(match):
        tensors[f"n{len(tensors)}"] = list(map(int, match[1].split(",")))
        return f"n{len(tensors) - 1}"

    body = re.sub(r"#\(([-\d,]+)\)", integers, re.sub(r"\b([a-z]+)\[([\d,]+)\]", weight, row))
    ending = "f = Reshape(y, flat) k = Shape(f) z = Slice(projection, start, k) loss = MatMul(f, z)"
    tensors = {name: value for name, value in tensors.items() if re.search(rf"\b{name}\b", body)}
    return model(f"(float[2000] projection) => (float loss) {{ {body} {ending} }}", 24, flat=[-1], start=[0], **tensors)


@pytest.mark.parametrize("row", ROWS)
def test_against_finite_differences(row):
    graph, projection = graph_of(row), np.random.default_rng(1).standard_normal(2000).astype(np.float32)
    scalars = [tensor.name for tensor in graph.graph.initializer if tensor.name in "abcd"]
    session = wb.TrainingSession(graph, loss=None, trainable=scalars if "Pow" in row else None)
    onnx.checker.check_model(session.gradient_graph, full_check=True)
    assert {node.domain for node in session.gradient_graph.graph.node} == {""}

    def loss():
        session._state.random = np.random.default_rng(0)  # the same dropout mask each time
        session.lazy_reset_grad()
        return session.train_step(projection)

    if not any(op in row for op in ("Dropout", "BatchNormalization")):
        assert loss() == pytest.approx(float(run(graph, {"projection": projection})[0]), rel=1e-4, abs=1e-5)
    loss()
    parameters, step = session.checkpoint.parameters, 1e-3
    for name, gradient in dict(session.gradients).items():
        start, estimate = parameters[name], np.zeros(gradient.size)
        for index, nudge in enumerate(np.eye(start.size).reshape(-1, *start.shape) * step):
            for sign in (1, -1):
                parameters[name] = start + sign * nudge
                estimate[index] += sign * loss() / (2 * step)
        parameters[name] = start
        np.testing.assert_allclose(
            gradient.ravel(), estimate, atol=1e-2 * max(0.3, np.abs(estimate).max()), err_msg=name
        )


@pytest.mark.parametrize("side, size", [(2, 6), (3, 6), (2, 7)])
def test_of_equal_elements_the_first_gets_a_pool_s_gradient(side, size):
    random, count = np.random.default_rng(0), size // side
    image = random.integers(3, size=(2, 2, size, size)).astype("f")
    dy = random.standard_normal((2, 2, count, count), np.float32)
    body = f"y = MaxPool<kernel_shape=[{side},{side}], strides=[{side},{side}]>(image) z = Mul(y, dy)"
    graph = model(f"(float[2,2,n,n] dy) => (float loss) {{ {body} loss = ReduceSum<keepdims=0>(z) }}", image=image)
    session, expected = wb.TrainingSession(graph, loss=None), np.zeros_like(image)
    session.train_step(dy)
    for n, c, row, column in np.ndindex(dy.shape):
        window = np.s_[n, c, row * side : (row + 1) * side, column * side : (column + 1) * side]
        expected[window].flat[image[window].argmax()] = dy[n, c, row, column]
    np.testing.assert_array_equal(session.gradients["image"], expected)


def test_every_rule_has_a_row():
    assert not RULES.keys() - set(re.findall(r"= (\w+)[(<]", " ".join(ROWS)))


def test_an_embedding_with_repeated_ids_on_several_threads():
    random = np.random.default_rng(0)
    ids, target = random.zipf(1.5, (64, 200)) % 50, random.standard_normal((64, 200, 32)).astype(np.float32)
    graph = model("(int64[b,t] ids) => (float[b,t,32] y) { y = Gather(table, ids) }", table=np.zeros((60, 32), "f"))
    session, expected = wb.TrainingSession(graph, "mse", threads=4), np.zeros((60, 32))
    session.train_step(ids, target)
    np.add.at(expected, ids, -2.0 * target / target.size)
    np.testing.assert_allclose(session.gradients["table"], expected, atol=1e-9)


def test_nodes_with_no_gradient_are_all_named_but_only_behind_a_weight():
    text = """(float[n,2,2] x) => (float[n] y) { [early] a = Det(x) h = MatMul(x, w) [first] b = Det(h)
        s = Add(a, b) [second] t = Mod<fmod=1>(s, two) y = Mul(t, last) }"""
    graph = model(text, w=np.eye(2, dtype="f"), two=2.0, last=[1.0])
    with pytest.raises(NotImplementedError, match=r"for 'first' \(Det\), 'second' \(Mod\)\."):
        wb.TrainingSession(graph, "mse")
    assert list(wb.TrainingSession(graph, "mse", frozen=["w"]).gradients) == ["last"]
