import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from graphs import run
from workbench.course.nce_toy import Toy
from workbench.course.networks import dense_stack

OBJECTIVES = ["nce", "paddle", "negative_sampling"]
ORACLE = Path(__file__).parents[3] / "shared/oracles/paddle-nce.json"


@pytest.mark.parametrize(
    "case", json.loads(ORACLE.read_text())["cases"] if ORACLE.exists() else [], ids=lambda c: c["name"]
)
def test_paddles_operator(case):
    arrays = [
        case[name] and np.array(case[name], case["dtype"]) for name in ("input", "weight", "bias", "sample_weight")
    ]
    labels, tolerance = np.array(case["label"]), 2e-6 if case["dtype"] == "float32" else 5e-7
    sampler = SimpleNamespace(sample=None, probability=np.array(case["q"]).__getitem__)
    negatives = np.array(case["sample_labels"])[:, labels.shape[1] :]
    out = wb.nce_loss(
        arrays[0], labels, *arrays[1:3], sampler, negatives=negatives, sample_weight=arrays[3], objective="paddle"
    )
    gradients = out.gradients()
    found = {"cost": out.cost, "sample_logits": 1 / (1 + np.exp(-out.logits)), "grad_input": gradients.inputs}
    for name, array in (found | {"grad_weight": gradients.weight, "grad_bias": gradients.bias}).items():
        if case[name] is not None:
            assert array.dtype == case["dtype"]
            assert_allclose(array, case[name], tolerance, tolerance, err_msg=name)


@given(st.integers(0, 999), st.sampled_from(OBJECTIVES), st.integers(1, 2))
def test_the_formula_and_its_gradients(seed, objective, true):
    random, sampler = np.random.default_rng(seed), wb.LogUniformSampler(6)
    arrays = {"inputs": random.normal(size=(3, 2)), "weight": random.normal(size=(6, 2)), "bias": random.normal(size=6)}
    options = {"labels": random.integers(6, size=(3, true)), "sampler": sampler, "num_negatives": 4, "seed": seed}
    options |= {"sample_weight": random.random(3), "objective": objective}
    out = wb.nce_loss(**arrays, **options)
    z = np.take_along_axis(arrays["inputs"] @ arrays["weight"].T + arrays["bias"], out.labels, 1)
    o = 1 / (1 + np.exp(-z)) if objective == "paddle" else np.exp(z)
    b = 1 if objective == "negative_sampling" else 4 * np.log((out.labels + 2) / (out.labels + 1)) / np.log(7)
    assert_allclose(
        out.cost, -np.log(np.where(np.arange(true + 4) < true, o, b) / (o + b)).sum(1) * options["sample_weight"]
    )
    dense, sparse = out.gradients(), out.gradients(sparse=True)
    for name, array in arrays.items():
        direction = random.normal(size=array.shape)
        up, down = (
            wb.nce_loss(**arrays | {name: array + step * direction}, **options).cost.sum() for step in (1e-6, -1e-6)
        )
        assert (getattr(dense, name) * direction).sum() == pytest.approx((up - down) / 2e-6, abs=1e-6)
    assert_array_equal(sparse.rows, np.unique(out.labels))
    assert_array_equal(sparse.weight, dense.weight[sparse.rows])
    assert_array_equal(sparse.bias, dense.bias[sparse.rows])


def test_a_batch_large_enough_for_threads():
    random = np.random.default_rng(0)
    inputs, weight = random.normal(size=(999, 130)), random.normal(size=(500, 130)) / 9
    out = wb.nce_loss(inputs, np.arange(999) % 500, weight, num_negatives=20, objective="negative_sampling")
    slopes = np.zeros((999, 500))
    np.add.at(slopes, (np.arange(999)[:, None], out.labels), 1 / (1 + np.exp(-out.logits)) - (np.arange(21) == 0))
    assert_allclose(out.logits, np.take_along_axis(inputs @ weight.T, out.labels, 1), atol=1e-9)
    assert_allclose(out.gradients().inputs, slopes @ weight, atol=1e-9)
    assert_allclose(out.gradients().weight, slopes.T @ inputs, atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_extremes(objective):
    out = wb.nce_loss(
        np.float32([[1], [-1]]), [0, 0], np.float32([[-1000], [1000]]), negatives=[1], objective=objective
    )
    assert np.isfinite(out.cost).all() and out.cost[0] > 999 and np.isfinite(out.gradients().weight).all()
    never_noise = wb.nce_loss([[1.0]], [0], [[1.0], [2.0]], sampler=wb.AliasSampler([0, 1]), objective=objective)
    assert np.isfinite(never_noise.gradients().weight).all()
    assert wb.nce_loss(np.zeros((0, 2)), [], np.ones((3, 2))).gradients(sparse=True).weight.shape == (0, 2)


@pytest.mark.parametrize(
    "sampler",
    [
        wb.UniformSampler(49),
        wb.LogUniformSampler(49),
        wb.AliasSampler([1 / 49] * 49),
        wb.AliasSampler(np.arange(1.0, 50) ** 2),
    ],
)
def test_draws_match_probabilities(sampler):
    expected, counts = sampler.probability(np.arange(49)), np.bincount(sampler.sample(10**6, np.random.default_rng(0)))
    assert expected.sum() == pytest.approx(1)
    assert ((counts - 10**6 * expected) ** 2 / (10**6 * expected)).sum() < 84  # chi-square, 48 degrees, p = 0.001


@given(st.lists(st.sampled_from([0, 0, 1e-300, 0.1, 1, 3, 1e300]), min_size=1, max_size=30).filter(any))
def test_the_alias_table_is_exact_and_never_gives_a_zero(weights):
    sampler, weights = wb.AliasSampler(weights), np.array(weights)
    keep = np.minimum(sampler.keep, 1)
    mass = (keep + np.bincount(sampler.alias, 1 - keep, len(keep))) / len(keep)
    assert_allclose(mass, weights / weights.sum(), atol=1e-12)
    assert not mass[weights == 0].any()


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [0, 0], [], [[1]]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        wb.AliasSampler(weights)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"labels": [3]}, "labels holds 3"),
        ({"labels": [0, 1]}, "labels must have"),
        ({"labels": [0.5]}, "integers"),
        ({"negatives": [-1]}, "negatives holds -1"),
        ({"negatives": [[0], [1]]}, "negatives must have"),
        ({"inputs": [[1.0]]}, "dim"),
        ({"bias": [0.0]}, "bias"),
        ({"sampler": wb.UniformSampler(4)}, "4 classes"),
        ({"sampler": SimpleNamespace(sample=lambda shape, rng: np.full(shape, 7), probability=None)}, "draw holds 7"),
        ({"num_negatives": 10**9}, "limit"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.nce_loss(**{"inputs": np.ones((1, 2)), "labels": [0], "weight": np.ones((3, 2))} | change)


def test_nce_recovers_the_probabilities_and_negative_sampling_does_not():
    toy = Toy(2, 10)
    assert_allclose(np.exp(toy.train(10, "log-uniform", steps=1500, batch=256).scores), toy.truth, atol=0.02)
    ratio = toy.truth / (10 * toy.samplers["log-uniform"].probability(np.arange(10)))
    assert_allclose(np.exp(toy.train(10, "log-uniform", "negative_sampling", 1500, 256).scores), ratio, atol=0.02)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_as_a_sessions_loss(tmp_path, objective):
    fixed = SimpleNamespace(
        sample=lambda shape, rng: np.broadcast_to([3, 9, 3], shape), probability=wb.LogUniformSampler(50).probability
    )
    model, x, labels = (
        dense_stack([4, 5]),
        np.float32(np.random.default_rng(0).normal(size=(4, 4))),
        np.array([7, -100, 9, 7]),
    )
    session = wb.TrainingSession(model, wb.NCE(50, fixed, 3, objective), wb.AdamW(0.1, weight_decay=0.1), seed=0)
    parameters, counted = session.checkpoint.parameters, labels >= 0
    weight, hidden = parameters["nce.weight"], run(model, {"x": x})[0]
    out = wb.nce_loss(hidden[counted], labels[counted], weight, parameters["nce.bias"], fixed, 3, objective=objective)
    assert session.train_step(x, labels) == pytest.approx(out.cost.mean(), rel=1e-5)
    assert_allclose(session.gradients["nce.weight"], out.gradients().weight / 3, atol=1e-6)
    assert_allclose(session.gradients["layer0.weight"], x[counted].T @ out.gradients().inputs / 3, atol=1e-6)
    session.optimizer_step()
    after = parameters["nce.weight"]
    assert np.flatnonzero((after != weight).any(axis=1)).tolist() == [3, 7, 9]
    session.fit([(x, np.full(4, 20))])
    assert np.flatnonzero((parameters["nce.weight"] != after).any(axis=1)).tolist() == [3, 9, 20]
    logits = run(session.export(tmp_path / "m.onnx"), {"x": x})[0][counted]
    softmax_loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(3), labels[counted]])
    assert session.eval_step(x, labels) == pytest.approx(softmax_loss, rel=1e-5)
    assert (session.input_names(), session.output_names()) == (["x", "labels"], ["loss"])


def test_a_session_draws_afresh_and_resumes_exactly():
    data = np.ones((8, 4), "f"), np.arange(8)
    session = wb.TrainingSession(dense_stack([4, 5]), wb.NCE(1000), seed=0)
    assert session.train_step(*data) != session.train_step(*data)
    resumed = wb.TrainingSession(dense_stack([4, 5]), wb.NCE(1000), checkpoint=session.checkpoint.copy())
    for each in (session, resumed):
        each.optimizer_step()
        each.fit(data, 3, 4)
    assert_array_equal(session.to_buffer(), resumed.to_buffer())
