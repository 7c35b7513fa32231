"""Replaying a run of ONNX Runtime's own training package."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from graphs import run

FOLDER = Path(__file__).parents[3] / "shared/oracles/ort-training"
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the recorded run is not beside this checkout")
ARTIFACTS = [FOLDER / f"{name}_model.onnx" for name in ("training", "eval", "optimizer")]


def replay(session, first=0, check=True):
    record, batches = json.loads((FOLDER / "steps.json").read_text()), np.load(FOLDER / "batches.npz")
    session.register_linear_schedule(*record["schedule"].values())
    for step in record["steps"][first:]:
        losses = [
            session.train_step(batches[f"x_{call[11:]}"], batches[f"y_{call[11:]}"]) for call in step["calls"][:2]
        ]
        found = {"losses": losses, "gradients": np.concatenate([g.ravel() for g in session.gradients.values()])}
        assert session.learning_rate == pytest.approx(step["lr_used"], abs=1e-8)
        session.optimizer_step()
        session.scheduler_step()
        session.lazy_reset_grad()
        found |= {
            "eval_loss": session.eval_step(batches["x_eval"], batches["y_eval"]),
            "buffer_all": session.to_buffer(),
        }
        for name, value in (
            (found | {"buffer_trainable": session.to_buffer(only_trainable=True)}).items() if check else ()
        ):
            assert_allclose(value, step[name], rtol=0, atol=5e-6, err_msg=name)
    return record, batches


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("from_artifacts", [False, True])
def test_the_run_and_its_export(tmp_path, from_artifacts, first):
    saved = FOLDER / f"checkpoint_step{first}"
    if from_artifacts:
        session = wb.TrainingSession.from_artifacts(saved.read_bytes(), *ARTIFACTS)
        assert session.output_names() == ["onnx::loss::2"]
    else:
        session = wb.TrainingSession(
            FOLDER / "forward.onnx", frozen=["hidden.bias"], checkpoint=saved if first else None
        )
    record, batches = replay(session, first)
    assert session.input_names() == record["input_names"]
    assert_allclose(
        run(session.export(tmp_path / "m.onnx"), {"x": batches["x_eval"]})[0], record["exported_logits"], atol=5e-6
    )


def test_other_adamw_settings():
    variant = json.loads((FOLDER / "steps.json").read_text())["variant"]
    beta1, beta2, epsilon, decay = variant["adamw"].values()
    session = wb.TrainingSession(
        FOLDER / "forward.onnx", "cross_entropy", wb.AdamW(1, (beta1, beta2), epsilon, decay), frozen="hidden.bias"
    )
    replay(session, check=False)
    assert_allclose(session.to_buffer(), variant["buffer_all"], rtol=0, atol=5e-6)


def test_its_checkpoint_survives_both_formats(tmp_path):
    record = json.loads((FOLDER / "steps.json").read_text())
    expected, checkpoint = record["checkpoints"]["checkpoint_step3"], wb.Checkpoint.load(FOLDER / "checkpoint_step3")
    for format in ("safetensors", "onnxruntime"):
        checkpoint.save(tmp_path / format, format=format)
        checkpoint = wb.Checkpoint.load(tmp_path / format)
        assert dict(checkpoint.properties) == expected["properties"]
        for index, moments in enumerate(checkpoint.contents.progress().moments):
            flat = np.concatenate([moments[name].ravel() for name in record["trainable"]])
            assert_array_equal(flat, np.float32(expected["optimizer"][f"momentum{index}"]))
