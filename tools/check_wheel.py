"""Use an installed core package, with no extras, from outside the checkout. `make wheel` runs this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.course import classroom, data_path, datasets, networks

assert "site-packages" in wb.__file__, wb.__file__
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    encoder = wb.EmbeddingModel(classroom.ENCODERS[0], precision="int8")
    assert wb.similarity(*encoder.encode(["a cat", "a kitten"])) > 0.6
    assert wb.SequenceGenerator("google-t5/t5-small").generate("translate English to German: Thanks")[0].finished
    session = wb.TrainingSession(networks.dense_stack([2, 8, 8, 3]), optimizer=wb.AdamW(0.01), seed=0)
    losses = session.fit(datasets.spirals(), epochs=5).loss
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    command = Path(sys.executable).with_name("workbench")
    subprocess.run([command, "optimize", session.export("trained.onnx"), "small.onnx"], check=True)
    assert len(wb.WordVectors.train([["a", "b"]] * 500, subsample=0)) == 2
    assert data_path("help_desk.csv").exists()
    lab = subprocess.run([command, "lab", "course"], capture_output=True, text=True)
    assert "lab extra" in lab.stderr and len(list(Path("course").glob("*.ipynb"))) == 7, lab.stderr
    try:
        wb.views.explore_pooling(encoder)
    except ModuleNotFoundError as error:
        assert "lab extra" in str(error)
    else:
        raise AssertionError("a view ran without the lab extra")
print("The wheel works.")
