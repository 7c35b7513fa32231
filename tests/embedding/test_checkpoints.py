"""Hub checkpoints and sentence-transformers folders, against values recorded from the reference libraries."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import tiny
import workbench as wb
from graphs import run

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut")


@pytest.mark.parametrize("optimization", ["none", "all"])
@pytest.mark.parametrize("model_type", tiny.ENCODERS)
def test_architectures_match_transformers(tmp_path, model_type, optimization):
    expected = tiny.reference("encoders")[model_type]
    model = wb.EmbeddingModel(tiny.encoder_folder(tmp_path, model_type), optimization=optimization)
    assert model.supports_token_types == (model_type == "bert")
    assert_allclose(model.forward(*tiny.padded_batch(expected["pad"])), expected["mean"], atol=1e-5)


@pytest.mark.parametrize("name", tiny.SENTENCE_FOLDERS)
def test_folders_and_their_exports_match_sentence_transformers(tmp_path, name):
    model = wb.EmbeddingModel(tiny.sentence_folder(tmp_path / "source", **tiny.SENTENCE_FOLDERS[name]))
    expected = np.array(tiny.reference("sentences")[name])
    assert model.dimension == expected.shape[1]
    assert_allclose(model.encode(tiny.TEXTS), expected, atol=1e-5)
    exported = wb.EmbeddingModel(model.export(tmp_path / "export"))
    assert_allclose(exported.encode(tiny.TEXTS), expected, atol=1e-5)
    again = wb.EmbeddingModel(exported.export(tmp_path / "again") / "model.onnx")
    assert_allclose(again.encode(tiny.TEXTS), expected, atol=1e-5)
    if not model.prompts:
        assert_allclose(run(tmp_path / "export/model.onnx", model.tokenize(tiny.TEXTS))[0], expected, atol=1e-5)


def test_minilm_matches_sentence_transformers(minilm):
    assert minilm.max_length == 256
    assert_allclose(minilm.encode(tiny.REAL_TEXTS), tiny.reference("sentences")["MiniLM"], atol=1e-5)


def test_int8_is_close_and_independent_of_the_batch(minilm):
    texts = [*tiny.REAL_TEXTS, *(f"Sentence number {n} is about {'very ' * (n % 4)}small things." for n in range(30))]
    rounded = wb.EmbeddingModel(tiny.MINILM, precision="int8")
    together = rounded.encode(texts)
    cosines = np.diag(wb.similarity(together, minilm.encode(texts)))
    assert 0.999 < cosines.mean() < 0.99999 and cosines.min() > 0.985
    assert_allclose(together, [rounded.encode(text) for text in texts], atol=1e-6)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-5), ("float16", 5e-3)])
def test_cuda(cuda, precision, tolerance):
    model = wb.EmbeddingModel(tiny.MINILM, device=cuda, precision=precision)
    assert model.device == cuda
    assert_allclose(model.encode(tiny.REAL_TEXTS), tiny.reference("sentences")["MiniLM"], atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sharded_half_precision_weights_under_old_names(tmp_path, dtype):
    whole, sharded = tiny.encoder_folder(tmp_path / "whole"), tiny.encoder_folder(tmp_path / "sharded")
    weights = {name: array.astype(dtype) for name, array in load_file(whole / "model.safetensors").items()}
    save_file({name: array.astype(np.float32) for name, array in weights.items()}, whole / "model.safetensors")
    (sharded / "model.safetensors").unlink()
    old = {
        "bert." + n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w
        for n, w in weights.items()
    }
    places = {name: f"part{index % 2}.safetensors" for index, name in enumerate(old)}
    for shard in set(places.values()):
        save_file({name: old[name] for name in old if places[name] == shard}, sharded / shard)
    tiny.write(sharded / "model.safetensors.index.json", {"weight_map": places})
    assert_allclose(wb.EmbeddingModel(sharded).encode(tiny.TEXTS), wb.EmbeddingModel(whole).encode(tiny.TEXTS))


def test_changed_weights_are_not_served_from_the_cache(tmp_path):
    folder = tiny.encoder_folder(tmp_path)
    model = wb.EmbeddingModel(folder)
    weights = load_file(folder / "model.safetensors")
    weights["encoder.layer.1.output.LayerNorm.bias"] += 1
    save_file(weights, folder / "model.safetensors")
    assert_allclose(wb.EmbeddingModel(folder).encode("cat"), model.encode("cat") + 1, atol=1e-5)
    with pytest.raises(RuntimeError, match="has changed"):
        model.export(tmp_path / "out")


def edit_json(path, **changes):
    tiny.write(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: edit_json(f / "config.json", model_type="mamba"), "architecture 'mamba'.*distilbert.*optimum-cli"),
        (lambda f: edit_json(f / "config.json", position_embedding_type="relative_key"), "relative_key"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "lacks the weight"),
        (lambda f: edit_json(f / "1_Pooling/config.json", pooling_mode="median"), "median"),
        (lambda f: edit_json(f / "sentence_bert_config.json", transformer_task="fill-mask"), "fill-mask"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\xff" * 64), "damaged"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "not a usable tokenizer"),
        (lambda f: tiny.sentence_folder(f, after=[("LSTM", None)]), "LSTM.*not supported"),
    ],
)
def test_what_cannot_be_loaded_says_why(tmp_path, damage, message):
    damage(tiny.sentence_folder(tmp_path))
    with pytest.raises(ValueError, match=message):
        wb.EmbeddingModel(tmp_path)


def test_export_leaves_another_model_alone(tmp_path):
    with pytest.raises(FileExistsError, match="another model"):
        wb.EmbeddingModel(tiny.encoder_folder(tmp_path)).export(tmp_path)


def test_a_cached_model_needs_no_network_and_no_heavy_imports(minilm):
    script = f"""
import socket, sys
socket.socket.connect = None
import workbench as wb
assert "numpy" not in sys.modules
wb.EmbeddingModel({tiny.MINILM!r}, device="cpu").encode("hello")
assert not {{"onnx", "huggingface_hub", "pandas", "numba", "matplotlib"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_offline_and_not_cached_says_what_to_do(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    script = f"import workbench as wb; wb.EmbeddingModel({tiny.MINILM!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "ConnectionError" in done.stderr and "pass the folder of a copy" in done.stderr
