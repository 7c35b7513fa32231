"""Damaged files either load or get an error that names them. Word vectors and checkpoints have their own tests."""

import json
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
import workbench as wb
from graphs import model
from workbench import course
from workbench.models.source import open_source
from workbench.models.tokenizer import find_tokenizer
from workbench.runtime.files import read_arrays, read_json

READERS = {
    "plain.npz": read_arrays,
    "packed.npz": read_arrays,
    "pairs.csv": course.read_pairs,
    "large.onnx": lambda path: wb.optimize(path).model,
    "external.onnx": lambda path: wb.optimize(path).model,
    "encoder/vocab.txt": lambda path: find_tokenizer(open_source(path.parent)).encode(["the cat é"]),
    "export/tokenizer.json": lambda path: find_tokenizer(open_source(path.parent)).encode(["the cat é"]),
    "encoder/model.safetensors": lambda path: wb.EmbeddingModel(path.parent, optimization="none"),
}
SETTINGS = {
    "config.json": [*tiny.ENCODERS["bert"], "model_type"],
    "tokenizer_config.json": ["do_lower_case", "pad_token", "unk_token", "model_max_length", "truncation_side"],
    "sentence_bert_config.json": ["max_seq_length", "modality_config", "processing_kwargs", "tokenizer_args"],
    "config_sentence_transformers.json": ["prompts", "default_prompt_name", "truncate_dim"],
    "1_Pooling/config.json": ["pooling_mode", "include_prompt"],
    "2_Dense/config.json": ["activation_function"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    np.savez(folder / "plain.npz", x=np.arange(9))
    np.savez_compressed(folder / "packed.npz", x=np.arange(9))
    (folder / "pairs.csv").write_text('query,passage\n"a, b",one\nc,two\n')
    graph = model("(float[1100] x) => (float[1100] y) { y = Add(x, w) }", w=np.arange(1100, dtype="f"))
    onnx.save(graph, folder / "large.onnx")
    onnx.save(graph, folder / "external.onnx", save_as_external_data=True, location="weights")
    wb.EmbeddingModel(tiny.sentence_folder(folder / "encoder", after=[("Dense", tiny._DENSE)])).export(
        folder / "export"
    )
    return folder


@contextmanager
def holding(path, content):
    whole = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(whole)


@pytest.mark.parametrize("name", READERS)
@given(st.integers(-150, 400), st.binary(max_size=2), st.sampled_from([None, None, 0, 1, 10**9]))
def test_damaged_bytes(folder, name, position, inserted, removed):
    path = folder / name
    whole = path.read_bytes()
    position %= len(whole)  # formats keep their structure at the ends
    rest = whole[position + (len(inserted) if removed is None else removed) :]
    with holding(path, whole[:position] + inserted + rest):
        try:
            READERS[name](path)
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error) and len(str(error)) < 600


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_of_the_wrong_kind(folder, name):
    path = folder / "encoder" / name
    for key in SETTINGS[name]:
        for value in (None, "x", 0, 10**12, [1], {"x": 1}):
            with holding(path, json.dumps(read_json(path) | {key: value}).encode()):
                try:
                    assert wb.EmbeddingModel(path.parents[name.count("/")]).encode("the cat").ndim == 1
                except ValueError as error:
                    assert str(folder) in str(error) or key.removeprefix("default_") in str(error)


def test_json_that_is_nested_without_end(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        wb.EmbeddingModel(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda value: value.t.dims.append(2**40),
        lambda value: setattr(value.t, "data_type", onnx.TensorProto.UINT8),
        lambda value: setattr(value, "type", value.GRAPH),
    ],
)
def test_a_damaged_constant(damage):
    graph = model("(float[1] x) => (float[n] y) { w = Constant<value = float[1] {1}>() y = Add(x, w) }")
    damage(graph.graph.node[0].attribute[0])
    with pytest.raises(ValueError, match="not a valid ONNX model"):
        wb.optimize(graph)


def test_a_damaged_name_in_a_function():
    function = '<domain: "local", opset_import: ["": 18]> F(a) => (b) { inner = Sin(a) b = Sin(inner) }'
    content = model("(float[1] x) => (float[1] y) { y = local.F(x) }", 18, function).SerializeToString()
    with pytest.raises(ValueError, match="not UTF-8"):
        wb.optimize(content.replace(b"inner", b"\xffnner", 1))


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"format": "1"}', '{"format": 1, "head": [3]}'])
def test_an_export_with_damaged_metadata(folder, text):
    exported = onnx.load(folder / "export/model.onnx")
    exported.metadata_props[0].value = text
    with pytest.raises(ValueError, match=r"workbench\.embedding.*damaged"):
        wb.EmbeddingModel(exported)


def test_settings_that_lack_a_part(tmp_path):
    llama = tiny.decoder_folder(tmp_path / "llama", "llama3")
    tiny.write(llama / "config.json", tiny.DECODERS["llama3"] | {"rope_scaling": {"rope_type": "linear"}})
    with pytest.raises(ValueError, match="lacks 'factor'"):
        wb.SequenceGenerator(llama)
    (llama / "model.safetensors").unlink()
    tiny.write(llama / "model.safetensors.index.json", {"weight_map": {"norm.weight": None}})
    with pytest.raises(ValueError, match="weight_map"):
        wb.SequenceGenerator(llama)
    encoder = tiny.sentence_folder(tmp_path / "encoder", after=[("Dense", tiny._DENSE)])
    tiny.write(encoder / "2_Dense/config.json", tiny._DENSE | {"use_residual": True})
    with pytest.raises(ValueError, match=r"residual\.weight"):
        wb.EmbeddingModel(encoder)
