import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from graphs import assert_same, feeds_for, model, normal, run
from workbench.cli import main
from workbench.course.networks import dense_stack, untidy_network
from workbench.models import onnx_writer
from workbench.optimizer.editor import rule
from workbench.optimizer.rules import noops

STACK = dense_stack([40, 40, 40, 40], "Tanh")
SMALL = dense_stack([3, 4, 3]).SerializeToString()


def saved(folder, proto=STACK, **options):
    onnx.save(onnx.ModelProto.FromString(proto.SerializeToString()), folder / "in é.onnx", **options)
    return folder / "in é.onnx"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("limit", [onnx_writer.PROTOBUF_LIMIT, 100])
def test_saving_over_the_source(tmp_path, monkeypatch, external, limit):
    monkeypatch.setattr(onnx_writer, "PROTOBUF_LIMIT", limit)
    path, feeds = saved(tmp_path, save_as_external_data=external, location="in é.onnx.data"), feeds_for(STACK)
    result = wb.optimize(path, "onnxruntime")
    result.save(path)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run(path, feeds), run(STACK, feeds))
    assert result.verify()


def test_a_source_that_is_overwritten_in_use(tmp_path):
    result = wb.optimize(saved(tmp_path))
    os.utime(saved(tmp_path, dense_stack([40, 40, 40, 40], "Tanh", seed=1)), (1, 1))
    with pytest.raises(RuntimeError, match="overwritten"):
        result.save(tmp_path / "out.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["in é.onnx"]


@pytest.mark.parametrize(
    "location, length, message",
    [
        ("gone", 6400, "missing"),
        ("../w", 6400, "outside"),
        ("/w", 6400, "outside"),
        ("link", 6400, "outside"),
        ("w", 10**12, "claims"),
    ],
)
def test_bad_external_data(tmp_path, location, length, message):
    (folder := tmp_path / "model").mkdir()
    path = saved(folder, save_as_external_data=True, location="w")
    (tmp_path / "w").write_bytes((folder / "w").read_bytes())
    (folder / "link").symlink_to(tmp_path / "w")
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = {"location": location, "length": str(length)}.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        wb.optimize(path)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not a valid ONNX model"),
        (SMALL[:-40], "ends early"),
        (model("(float[1] x) => (float[1] y) { a = Add(x, y) y = Sin(a) }"), "cycle"),
        (model("(float[1] x) => (float[1] y) { y = Add(x, ghost) }"), "nothing produces the value 'ghost'"),
        (model("(float[1] x) => (float[1] y) { y = Add(x) }"), "input size 1"),
    ],
    ids=range(6),
)
def test_what_is_no_model(content, message):
    with pytest.raises(ValueError, match=message):
        wb.optimize(content)


@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_load_or_get_a_clear_error(damage):
    content = bytearray(SMALL)
    for position, byte in damage:
        content[position] = byte
    try:
        assert wb.optimize(content).model.graph
    except ValueError as error:
        assert "not a valid ONNX model" in str(error)


def test_sparse_weights():
    proto = model("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(wb.optimize(proto).model, {"x": np.zeros((2, 2), "f")})[0].tolist() == [[0, 0], [5, 0]]


@pytest.fixture
def faulty_rule(monkeypatch):
    @rule("noops", "Relu")
    def drop_relu(node, edit):
        return node.inputs[0]

    monkeypatch.setattr(noops, "drop_relu", drop_relu, raising=False)


def test_a_mismatch_names_its_step_and_writes_nothing(faulty_rule, tmp_path, capsys):
    result = wb.optimize(untidy_network())
    verification = result.verify()
    assert not verification and verification.rewrite.rule == "drop relu"
    assert result.rewrites[verification.step - 1] is verification.rewrite
    assert main(["optimize", str(saved(tmp_path, untidy_network())), str(tmp_path / "out.onnx")]) == 1
    assert "drop relu" in capsys.readouterr().err and not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    "proto, options, word",
    [
        (STACK, ["--target", "functions"], "verified: all"),
        (STACK, ["--precision", "int8"], "lossy: int8"),
        (model("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"), [], "unverified: the model is random"),
    ],
    ids=range(3),
)
def test_the_command_line(tmp_path, capsys, proto, options, word):
    arguments = [str(saved(tmp_path, proto)), str(tmp_path / "out.onnx"), "--diff", str(tmp_path / "d.html"), *options]
    assert main(["optimize", *arguments]) == 0
    assert word in capsys.readouterr().out and "<svg" in (tmp_path / "d.html").read_text()
    onnx.checker.check_model(tmp_path / "out.onnx")


def test_the_command_line_reports_mistakes(tmp_path, capsys):
    np.savez(tmp_path / "feed.npz", x=normal(2, 5))
    assert (
        main(["optimize", str(saved(tmp_path)), str(tmp_path / "o.onnx"), "--inputs", str(tmp_path / "feed.npz")]) == 1
    )
    assert main(["optimize", str(tmp_path / "absent.onnx"), str(tmp_path / "o.onnx")]) == 1
    errors = capsys.readouterr().err
    assert "invalid dimensions" in errors and "no file or folder" in errors and "Traceback" not in errors
