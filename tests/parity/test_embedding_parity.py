import shutil

import pytest
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from peers import ask
from workbench.models.source import open_source

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:.*were cut")]
ENCODE = """
from sentence_transformers import SentenceTransformer
answer = SentenceTransformer(name, device="cpu").encode(texts, normalize_embeddings=True).tolist()
"""


@pytest.mark.parametrize(
    "name",
    [
        tiny.MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_hub_models(name):
    expected = ask(ENCODE, name=name, texts=tiny.REAL_TEXTS)
    assert_allclose(wb.EmbeddingModel(name).encode(tiny.REAL_TEXTS, normalize=True), expected, atol=1e-5)


def test_an_exported_file_gives_the_same_vectors():
    vectors = wb.EmbeddingModel("Xenova/all-MiniLM-L6-v2", max_length=256).encode(tiny.REAL_TEXTS, normalize=True)
    assert_allclose(vectors, tiny.reference("sentences")["MiniLM"], atol=1e-5)


def test_a_folder_saved_by_the_current_release(tmp_path):
    script = """
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
model = SentenceTransformer(name, prompts={"query": "q: "}, default_prompt_name="query", truncate_dim=64)
model.max_seq_length = 100
model.append(Dense(384, 128))
model.save(folder)
answer = model.encode(texts).tolist()
"""
    expected = ask(script, name=tiny.MINILM, folder=str(tmp_path), texts=tiny.REAL_TEXTS)
    assert_allclose(wb.EmbeddingModel(tmp_path).encode(tiny.REAL_TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    "name, files", [("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]), (tiny.MINILM, ["vocab.txt"])]
)
def test_tokenizers_from_before_tokenizer_json(tmp_path, name, files):
    for file in files:
        shutil.copy(open_source(name).folder.fetch(file), tmp_path)
    old, new = (wb.EmbeddingModel(name, tokenizer=tokenizer) for tokenizer in (tmp_path, None))
    assert_allclose(old.encode(tiny.REAL_TEXTS), new.encode(tiny.REAL_TEXTS))
