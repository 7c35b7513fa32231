"""Files that a released version wrote. They must open in every later one, so they are never written again."""

import numpy as np
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from workbench.course.networks import dense_stack

STORED = tiny.REFERENCES / "stored"


def test_checkpoint_version_1():
    """Saved after one AdamW step at rate 0.5 from zero weights, with every gradient negative."""
    session = wb.TrainingSession(dense_stack([2, 1]), "mse", checkpoint=STORED / "checkpoint-1")
    assert_allclose(session.to_buffer(), [0.5] * 3, atol=1e-4)
    assert dict(session.checkpoint.properties) == {"epoch": 1, "note": "café"}
    assert_allclose(session.checkpoint.contents.progress().moments[0]["layer0.bias"], [0.1 * -2], atol=1e-6)
    session.scheduler_step()
    assert session.learning_rate == 0.25


def test_embedding_export_format_1():
    vectors = wb.EmbeddingModel(STORED / "embedding-1").encode(tiny.TEXTS[:3])
    assert_allclose(vectors, np.array(tiny.reference("sentences")["dense"])[:3], atol=1e-5)
