"""Every way of differentiating a convolution, against the runtime's own Conv."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from graphs import model, run
from workbench.training.gradients import convolution


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def numbers(least, most, count=axes):
        return draw(st.lists(st.integers(least, most), min_size=count, max_size=count))

    (batch, inputs, outputs), kernel, strides = numbers(1, 3, 3), numbers(1, 3), numbers(1, 3)
    edges = draw(st.sampled_from(["", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if edges.startswith("SAME"):  # the runtime pads by a negative amount where a stride is wider than the kernel
        strides = np.minimum(strides, kernel).tolist()
    edges = f'auto_pad="{edges}"' if edges else f"pads={numbers(0, 2, 2 * axes)}, dilations={numbers(1, 2)}"
    shapes = {"x": [batch, groups * inputs, *numbers(5, 7)], "w": [groups * outputs, inputs, *kernel]}
    return f"y = Conv<group={groups}, strides={strides}, {edges}>(x, w, b)", shapes | {"b": [groups * outputs]}


@given(convolutions(), st.sampled_from([(0, 0), (0, 10**6), (10**6, 10**6)]))
def test_each_gradient_is_the_adjoint(case, limits):
    """y is linear in x, and in w and b together. So for each, gradient · direction = dy · y(direction)."""
    (node, shapes), random = case, np.random.default_rng(0)
    weights, other = ({name: random.standard_normal(shape, "f") for name, shape in shapes.items()} for _ in range(2))
    body = f"{node} f = Reshape(y, flat) k = Shape(f) z = Slice(dy, start, k) loss = MatMul(f, z)"
    feeds = {"dy": random.standard_normal(40_000, "f")}

    def graph(tensors):
        return model(f"(float[40000] dy) => (float loss) {{ {body} }}", flat=[-1], start=[0], **tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_SMALL_PLANES", limits)
        patch.setattr(convolution, "_SMALL_PLANES_OF_ONE_TAP", limits)
        session = wb.TrainingSession(graph(weights), loss=None, trainable=list(weights))
    assert session.train_step(feeds) == pytest.approx(run(graph(weights), feeds)[0], rel=1e-4, abs=1e-3)
    for names in (["x"], ["w", "b"]):
        moved = weights | {"b": 0 * weights["b"]} | {name: other[name] for name in names}
        found = sum(np.vdot(session.gradients[name], other[name]) for name in names)
        assert found == pytest.approx(run(graph(moved), feeds)[0], rel=1e-4, abs=1e-3)
