import onnx
import pytest

import workbench as wb
from graphs import model
from sweeping import HOSTILE, drawn_text, sweep
from workbench.course.networks import conv_stack, dense_stack, untidy_network


def renamed(proto):
    """As another tool might leave it."""
    ports = {value.name for value in (*proto.graph.input, *proto.graph.output)}
    for tensor in proto.graph.initializer:
        tensor.name = f"other/{tensor.name}"
    for node in proto.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in ports else f"other/{name}" for name in names]
    return proto


def described(diff):
    return [
        (change.kind, [n.op_type for n in change.before], [n.op_type for n in change.after]) for change in diff.changes
    ]


@pytest.mark.parametrize("rename", [renamed, lambda proto: proto])
def test_changes_are_found_with_or_without_names(rename):
    original = conv_stack(3, 4, 8)
    assert not wb.diff(original, rename(conv_stack(3, 4, 8))).changes
    diff = wb.diff(original, rename(wb.optimize(original).model))
    assert described(diff) == [("fused", ["Conv", "BatchNormalization"], ["Conv"])] * 3
    assert diff.to_frame().loc["multiply-adds"].tolist() == [3 * 256 * 37, 3 * 256 * 36, -3 * 256]


def test_removed_and_added():
    before, after = (
        model(f"(float[1] x) => (float[1] y) {{ {body} y = Sin(x) }}") for body in ("a = Cos(x)", "b = Abs(x)")
    )
    assert sorted(described(wb.diff(before, after))) == [("added", [], ["Abs"]), ("removed", ["Cos"], [])]


def test_large_graphs_stay_small_on_the_page(tmp_path):
    original = conv_stack(60, 2, 4)
    picture = wb.views.draw_diff(wb.diff(original, wb.optimize(original)))
    assert drawn_text(picture).count("BatchNormalization") == 1 and "× 60" in drawn_text(picture)
    longer = dense_stack([2] * 100, "Relu")
    edited = onnx.ModelProto.FromString(longer.SerializeToString())
    edited.graph.node[101].op_type = "Tanh"
    wb.diff(longer, edited).save(tmp_path / "d.svg")
    assert "99 unchanged nodes" in (tmp_path / "d.svg").read_text()
    assert "157 more nodes" in drawn_text(wb.views.draw_graph(longer))


def test_names_stay_text():
    proto = model("(float[1] x) => (float[1] y) { y = local.Op(x) }")
    proto.graph.node[0].op_type = HOSTILE
    assert "<s> <script>" in drawn_text(wb.views.draw_diff(wb.diff(proto, proto)))


def test_the_rewrites_widget():
    explorer = wb.views.explore_rewrites(untidy_network())
    sweep(explorer)
    explorer.controls["step"].value = 1
    assert explorer.picture.text.startswith("Step 1 of")
