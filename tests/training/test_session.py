import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tiny
import workbench as wb
from graphs import model, normal, operators, run
from workbench.course.datasets import shapes, spirals
from workbench.course.networks import Network, dense_stack, small_cnn

W, X = normal(3, 2), normal(5, 3)
LINEAR = model("(float[n,3] x) => (float[n,2] y) { y = MatMul(x, w) }", 11, w=W)
Y, TARGET, CLASSES = X @ W, np.abs(normal(5, 2)).clip(0, 1), np.array([0, 1, -100, 1, 0])
SOFTMAX = np.exp(Y) / np.exp(Y).sum(1, keepdims=True)
COSH = model(
    "(float[n,2] p, float[n,2] t) => (float l) { d = Sub(p, t) c = Mul(d, k) "
    "s = Cosh(c) l = ReduceSum<keepdims=0>(s) }",
    13,
    k=[0.5],
)
LOSSES = [
    ("mse", TARGET, np.mean((Y - TARGET) ** 2), (Y - TARGET) / 5),
    ("l1", TARGET, np.mean(abs(Y - TARGET)), np.sign(Y - TARGET) / 10),
    ("bce_with_logits", TARGET, np.mean(np.log1p(np.exp(Y)) - Y * TARGET), (1 / (1 + np.exp(-Y)) - TARGET) / 10),
    (
        "cross_entropy",
        CLASSES,
        -np.log(SOFTMAX[[0, 1, 3, 4], [0, 1, 1, 0]]).mean(),
        (SOFTMAX - np.eye(2)[CLASSES % 2]) * (CLASSES >= 0)[:, None] / 4,
    ),
    (COSH, TARGET, np.cosh((Y - TARGET) / 2).sum(), np.sinh((Y - TARGET) / 2) / 2),
]


@pytest.mark.parametrize("loss, labels, value, slope", LOSSES, ids=range(5))
def test_losses_and_accumulation(loss, labels, value, slope):
    session = wb.TrainingSession(LINEAR, loss, outputs=["y"])
    for count in (1, 2):
        found, y = session.train_step(X, labels=labels)
        assert found == session.eval_step({"x": X, "labels": labels})[0] == pytest.approx(value, rel=1e-5)
        assert_allclose(session.gradients["w"], count * X.T @ slope, atol=1e-5)
    assert_allclose(y, Y, atol=1e-6)
    session.lazy_reset_grad()
    with pytest.warns(UserWarning, match="did nothing"):
        session.optimizer_step()
    assert not session.gradients["w"].any() and (session.checkpoint.parameters["w"] == W).all()


@pytest.mark.parametrize("labels, axis", [((2, 3), 2), ((2, 4), 1)])
def test_the_labels_tell_which_axis_holds_the_classes(labels, axis):
    graph, x = model("(float[n,3,4] x) => (float[n,3,4] y) { y = Mul(x, w) }", w=np.ones(4, "f")), normal(2, 3, 4)
    expected = np.mean(np.log(np.exp(x).sum(axis)) - x.take(0, axis))
    assert wb.TrainingSession(graph).train_step(x, np.zeros(labels, int)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("as_graphs", [False, True])
@pytest.mark.parametrize(
    "optimizer", [wb.SGD(0.1), wb.SGD(0.1, 0.9), wb.AdamW(0.1, (0.8, 0.9), 1e-3, 0.2)], ids=range(3)
)
def test_updates_with_clipping_and_a_schedule(optimizer, as_graphs):
    session = wb.TrainingSession(LINEAR, "mse", optimizer, max_grad_norm=1.0)
    session._state.dense._use_graphs |= as_graphs  # as on CUDA
    session.register_linear_schedule(2, 5, 0.1)
    w, m, v = W.astype(float), 0, 0
    for step, rate in enumerate([0, 0.05, 0.1, 0.2 / 3, 0.1 / 3], 1):
        g = 2 * X.T @ (X @ w - TARGET) / 5
        g *= min(1, 1 / np.linalg.norm(g))
        if isinstance(optimizer, wb.SGD):
            w = w - rate * (m := optimizer.momentum * m + g)
        else:
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
            w = (w - rate * np.sqrt(1 - 0.9**step) / (1 - 0.8**step) * m / (np.sqrt(v) + 1e-3)) * (1 - rate * 0.2)
        for call in [lambda: session.train_step(X, TARGET)] * 2 + [
            session.optimizer_step,
            session.scheduler_step,
            session.lazy_reset_grad,
        ]:
            call()
    assert_allclose(session.checkpoint.parameters["w"], w, atol=1e-5)


def noisy_network():
    net = Network(["batch", 2])
    hidden = net.Dropout(net.Relu(net.batch_norm(net.dense(net.x, 2, 16), 16)), 0.25)
    return net.finish(net.dense(net.Div(hidden, net.Sqrt(net.Add(net.Abs(hidden), [1.0]))), 16, 3))


def test_statistics_move_in_training_only_and_reach_the_export(tmp_path):
    session, (x, labels) = wb.TrainingSession(noisy_network(), outputs="y"), spirals(30)
    before = dict(session.checkpoint.parameters)
    assert before.keys() - session.gradients.keys() == {"norm.mean", "norm.variance"} and len(before) == 8
    assert session.eval_step(x, labels)[0] == session.eval_step(x, labels)[0]
    session.train_step(x, labels)
    hidden = x @ before["dense.weight"] + before["dense.bias"]
    for name, now in (("norm.mean", hidden.mean(0)), ("norm.variance", hidden.var(0))):
        assert_allclose(session.checkpoint.parameters[name], 0.9 * before[name] + 0.1 * now, atol=1e-5)
    assert_allclose(run(session.export(tmp_path / "m.onnx"), {"x": x})[0], session.eval_step(x, labels)[1], atol=1e-5)
    assert "Dropout" not in operators(onnx.load(tmp_path / "m.onnx"))


def test_dropout_masks_are_fair_and_fresh():
    graph = model("(float[n,500] x) => (float[n,500] y) { h = Mul(x, w) y = Dropout(h, r) }", w=[1.0], r=0.25)
    session, ones = wb.TrainingSession(graph, "mse", outputs="y", seed=0), np.ones((400, 500), "f")
    first, second = (session.train_step(ones, ones)[1] for _ in range(2))
    assert np.unique(first) == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(1, abs=0.01)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first[1:], second[:-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("format", ["safetensors", "onnxruntime"])
@pytest.mark.parametrize("optimizer", [wb.AdamW(0.01, (0.8, 0.9)), wb.SGD(0.1, 0.5), wb.SGD(0.1)], ids=range(3))
def test_a_resumed_run_repeats_exactly(tmp_path, optimizer, format):
    whole, stopped = (wb.TrainingSession(noisy_network(), optimizer=optimizer, seed=3) for _ in range(2))
    for session, epochs in ((whole, 4), (stopped, 2)):
        session.register_linear_schedule(3, 20, 0.05)
        session.fit(spirals(60), epochs, 16)
    stopped.checkpoint.properties.update(epoch=2, best=0.5, note="café")
    stopped.checkpoint.save(tmp_path / "c", format=format)
    resumed = wb.TrainingSession(noisy_network(), checkpoint=tmp_path / "c")
    resumed.fit(spirals(60), 2, 16)
    assert_array_equal(resumed.to_buffer(), whole.to_buffer())
    assert dict(resumed.checkpoint.properties) == {"epoch": 2, "best": 0.5, "note": "café"}


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("format", ["safetensors", "onnxruntime"])
def test_restoring_undoes_everything_since(tmp_path, steps_before, format):
    session = wb.TrainingSession(noisy_network(), seed=0)
    for _ in range(steps_before):
        session.fit(spirals(16))
    session.checkpoint.save(tmp_path / "c", format=format)
    losses = session.fit(spirals(60), 2, 16).loss
    session.train_step(*spirals(8))
    session.checkpoint.properties["later"] = 1
    session.restore(tmp_path / "c")
    assert not session.checkpoint.properties and not any(map(np.any, session.gradients.values()))
    assert session.fit(spirals(60), 2, 16).loss == losses

    other, before = wb.TrainingSession(noisy_network(), optimizer=wb.SGD(0.1)), session.to_buffer()
    other.fit(spirals(16))
    for checkpoint, message in ((other.checkpoint, "another optimizer"), (session.checkpoint, "copy")):
        with pytest.raises(ValueError, match=message):
            session.restore(checkpoint)
    assert_array_equal(session.to_buffer(), before)


def test_the_runtimes_own_schema_reads_what_is_written(tmp_path):
    import onnxruntime.tools.ort_format_model  # noqa: F401
    from ort_flatbuffers_py.fbs.Checkpoint import Checkpoint

    session = wb.TrainingSession(LINEAR, "mse")
    session.fit((X, TARGET))
    session.checkpoint.save(tmp_path / "c", format="onnxruntime")
    root = Checkpoint.GetRootAs((tmp_path / "c").read_bytes())
    tensor, group = root.ModuleState().RequiresGradParams(0), root.OptimizerGroups(0)
    assert (root.Version(), tensor.Name(), tensor.DimsAsNumpy().tolist(), tensor.DataType()) == (2, b"w", [3, 2], 1)
    assert_array_equal(tensor.RawDataAsNumpy().view("f"), session.to_buffer())
    assert (group.GroupName(), group.Step(), group.OptimizerStates(0).Momentums(1).Name()) == (
        b"group0",
        1,
        b"momentum1",
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    session, folder = wb.TrainingSession(LINEAR, "mse"), tmp_path_factory.mktemp("checkpoints")
    session.fit((X, TARGET))
    for format in ("safetensors", "onnxruntime"):
        session.checkpoint.save(folder / format, format=format)
    return [path.read_bytes() for path in sorted(folder.iterdir())]


@given(st.integers(0, 1), st.floats(0, 0.99), st.integers(0, 255))
def test_damaged_checkpoints(files, which, place, byte):
    data, position = files[which], int(place * len(files[which]))
    with pytest.raises(ValueError, match="not a usable checkpoint"):
        wb.Checkpoint.load(data[:position])
    try:
        assert repr(wb.Checkpoint.load(data[:position] + bytes([byte]) + data[position + 1 :]))
    except ValueError as error:
        assert "not a usable checkpoint" in str(error)


@pytest.mark.parametrize("word", [b"AdamW", b"betas", b"PCG64", b"has_uint32"])
def test_damaged_settings_are_found_on_loading(files, word):
    with pytest.raises(ValueError, match="not a usable checkpoint"):
        wb.Checkpoint.load(files[1].replace(word, word[::-1]))


def test_parameters_buffers_and_checkpoints_without_a_session(tmp_path, files):
    session = wb.TrainingSession(dense_stack([2, 3, 1]), "mse", frozen=["layer0.bias"])
    session.from_buffer(np.arange(13))
    session.from_buffer(-np.ones(10))
    session.checkpoint.parameters["layer0.bias"][:] = 99  # a copy
    assert session.to_buffer().tolist() == [-1] * 6 + [6, 7, 8] + [-1] * 4
    with pytest.raises(ValueError, match=r"11 numbers.*13.*10"):
        session.from_buffer(np.ones(11))
    with pytest.raises(ValueError, match="another model"):
        wb.TrainingSession(dense_stack([2, 3]), checkpoint=files[0])
    checkpoint = wb.Checkpoint.load(files[0])
    checkpoint.parameters["w"] = np.zeros((3, 2))
    checkpoint.save(tmp_path / "c", include_optimizer_state=False)
    assert not wb.TrainingSession(LINEAR, "mse", checkpoint=tmp_path / "c").to_buffer().any()
    with pytest.raises(TypeError, match="int, a float or a str"):
        checkpoint.properties["list"] = [1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((X[:, :2], CLASSES), "x must have the shape"),
        ((X, CLASSES[:4]), "labels is .4."),
        ((X, CLASSES + 0.5), "labels must hold integers"),
        ((X, CLASSES * 2), "labels holds 2"),
        ((X,), "takes 'x', 'labels'"),
        ((X * np.nan, CLASSES), "'x' holds NaN"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(arguments, message):
    session = wb.TrainingSession(LINEAR)
    session.train_step(X, CLASSES)
    before = session.gradients["w"]
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        session.train_step(*arguments)
    assert_array_equal(session.gradients["w"], before)


def test_an_infinite_gradient_never_reaches_the_weights():
    session = wb.TrainingSession(
        model("(float[n,2] x) => (float[n,2] y) { h = Mul(x, w) y = Sqrt(h) }", w=[0.0, 1.0]), "mse"
    )
    with pytest.raises(FloatingPointError, match="gradient of 'w'"):
        session.fit((np.ones((2, 2)), np.ones((2, 2))))
    assert session.to_buffer().tolist() == [0, 1]


def test_fit_learns_shapes():
    history = wb.TrainingSession(small_cnn(), optimizer=wb.AdamW(0.01), seed=0).fit(
        shapes(900), 4, validation=shapes(100, 1)
    )
    assert history.validation_loss[-1] < 0.3 and history.to_frame().validation_loss.count() == 4


def test_cuda(cuda):
    found = [
        wb.TrainingSession(small_cnn(), optimizer=wb.SGD(0.01, 0.5), seed=0, device=device) for device in (cuda, "cpu")
    ]
    assert_allclose(*(session.fit(shapes(96)).loss for session in found), atol=1e-3)


def test_artifacts_with_training_operators_class_weights_and_missing_parts(tmp_path):
    """Written as generate_artifacts would."""
    body = "h = MatMul(x, w) y, n = com.microsoft.ConcatTraining<axis=1>(h, h) g = com.microsoft.Gelu(y)"
    body += (
        ' loss, logs = SoftmaxCrossEntropyLoss<reduction="sum">(g, labels, classes) d = com.microsoft.GeluGrad(logs, n)'
    )
    body += ' "w_grad.accumulation.out" = com.microsoft.InPlaceAccumulatorV2'
    body += '("w_grad.accumulation.buffer", d, lazy_reset_grad)'
    inputs = (
        'float[n,3] x, int64[n] labels, float[3,2] w, float[3,2] "w_grad.accumulation.buffer", bool[1] lazy_reset_grad'
    )
    outputs = 'float loss, float[n,2] h, bool[1] "w_grad.accumulation.out"'
    graph = model(f"({inputs}) => ({outputs}) {{ {body} }}", 14, classes=[3.0, 1.0, 1.0, 1.0])
    checkpoint = wb.TrainingSession(LINEAR).checkpoint.copy()
    session = wb.TrainingSession.from_artifacts(checkpoint, graph.SerializeToString())
    gelu = run(model("(float[n,2] y) => (float[n,2] g) { g = Gelu(y) }", 20), {"y": Y})[0]
    loss, h = session.train_step(X, np.zeros(5, int))
    assert loss == pytest.approx(3 * (np.log(2 * np.exp(gelu).sum(1)) - gelu[:, 0]).sum(), rel=1e-5) and h.shape == (
        5,
        2,
    )
    session.from_buffer(np.ones(6))
    assert checkpoint.parameters["w"].all()
    for call, word in [
        (session.optimizer_step, "optimizer"),
        (session.scheduler_step, "schedule"),
        (lambda: session.export(tmp_path / "m"), "eval"),
    ]:
        with pytest.raises(RuntimeError, match=word):
            call()


def test_fine_tuning_an_encoder_on_pairs(tmp_path):
    folder = tiny.sentence_folder(tmp_path / "source", **tiny.SENTENCE_FOLDERS["dense"])
    rates = {"hidden_dropout_prob": 0.001, "attention_probs_dropout_prob": 0.001}  # more would drown random weights
    tiny.write(folder / "config.json", tiny.ENCODERS["bert"] | rates | {"model_type": "bert"})
    pairs = ["cat", "dog sat", "the", "query ran"], ["a b", "c", "d e f", "g"]

    def expected(source):
        scores = 20 * wb.similarity(*map(wb.EmbeddingModel(source).encode, pairs))
        return np.mean(np.log(np.exp(scores).sum(1)) - np.diag(scores))

    session = wb.TrainingSession(folder, "info_nce", wb.AdamW(0.003), seed=0)
    before = session.eval_step(*pairs)
    assert before == pytest.approx(expected(folder), abs=1e-4)
    session.fit(pairs, epochs=60)
    assert session.eval_step(*pairs) == pytest.approx(expected(session.export(tmp_path / "tuned")), abs=1e-4)
    assert session.eval_step(*pairs) < before / 3


@pytest.mark.parametrize("kind", tiny.ENCODERS)
def test_skipping_the_padding_changes_no_gradient(tmp_path, kind):
    """An export runs on the padded batch."""
    folder = tiny.encoder_folder(tmp_path / "source", kind)
    rates = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout")
    tiny.write(folder / "config.json", tiny.ENCODERS[kind] | dict.fromkeys(rates, 0) | {"model_type": kind})
    pairs = ["cat", "dog sat the cat ran", "the", ""], ["a b", "c", "d e f g h i", "g"]
    exported = wb.EmbeddingModel(folder).export(tmp_path / "export")
    packed, padded = (wb.TrainingSession(source, "info_nce") for source in (folder, exported))
    assert packed.train_step(*pairs) == pytest.approx(padded.train_step(*pairs), rel=1e-4)
    assert packed.gradients.keys() == padded.gradients.keys()
    largest = max(np.abs(gradient).max() for gradient in padded.gradients.values())
    for name, gradient in padded.gradients.items():
        assert_allclose(packed.gradients[name], gradient, atol=1e-4 * largest, err_msg=name)
