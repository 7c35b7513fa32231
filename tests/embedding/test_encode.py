import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from workbench.embedding.batching import plan_batches

TEXTS = ["the cat sat", "dog", "", "the dog ran the cat"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    settings = {"prompts": {"query": "query: "}}
    return wb.EmbeddingModel(tiny.sentence_folder(tmp_path_factory.mktemp("m"), length=8, settings=settings), threads=2)


@pytest.mark.parametrize(
    "container", [list, tuple, iter, np.array, lambda texts: pd.Series(texts, index=[9, 2, 2, "x"])]
)
def test_containers_keep_their_order(model, container):
    vectors = model.encode(container(TEXTS))
    assert vectors.dtype == np.float32
    assert_allclose(vectors, [model.encode(text) for text in TEXTS], atol=1e-5)


def test_no_texts_and_more_than_a_window(model):
    assert model.encode([]).shape == (0, 32) and model.forward(**model.tokenize([])).shape == (0, 32)
    assert_allclose(
        model.encode(TEXTS[i % 4] for i in range(20_000)), np.tile(model.encode(TEXTS), (5000, 1)), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:.*were cut")
@given(st.lists(st.text(max_size=12), min_size=1, max_size=30))
def test_a_vector_does_not_depend_on_the_batch(model, texts):
    assert_allclose(model.encode(texts), [model.encode(text) for text in texts], atol=1e-5)


@pytest.mark.parametrize(
    "bad, error", [(None, TypeError), (np.nan, TypeError), (3, TypeError), ("a\ud800", ValueError)]
)
def test_a_bad_text_is_named_by_position(model, bad, error):
    with pytest.raises(error, match=r"texts\[2\]"):
        model.encode(["a", "b", bad])


@pytest.mark.parametrize("bad", [None, 3, b"text", {"a", "b"}, {"a": 1}, pd.DataFrame({"text": ["a"]})])
def test_what_is_no_sequence_of_texts(model, bad):
    with pytest.raises(TypeError, match="sequence of strings"):
        model.encode(bad)


def test_long_texts_are_cut_with_one_warning(model):
    with pytest.warns(UserWarning, match="2 of 3 texts") as caught:
        vectors = model.encode(["cat " * 7, "cat " * 6, "cat " * 1_300_000])
    assert len(caught) == 1
    assert_allclose(vectors[[0, 2]], vectors[[1, 1]], atol=1e-5)
    with pytest.raises(ValueError, match=r"texts\[1\].*8 tokens"):
        model.encode(["cat " * 6, "cat " * 7], long_texts="error")


@pytest.mark.parametrize("prompt, first, second", [("", 6, 2), ("query: ", 4, 3)])
def test_chunks_are_weighted_by_length(model, prompt, first, second):
    one, other, short = model.encode(["cat " * first, "dog " * second, "sat"], prompt=prompt)
    vectors = model.encode(["cat " * first + "dog " * second, "sat"], prompt=prompt, long_texts="chunk")
    assert_allclose(vectors, [(first * one + second * other) / (first + second), short], atol=1e-5)


def test_prompts_and_normalizing(model):
    assert_allclose(model.encode("cat", prompt_name="query"), model.encode("query: cat"))
    assert np.linalg.norm(model.encode("cat", normalize=True)) == pytest.approx(1)
    with pytest.raises(ValueError, match="'query'"):
        model.encode("cat", prompt_name="passage")


def test_the_pieces_agree_with_the_whole(model):
    assert_allclose(model.forward(**model.tokenize(TEXTS)), model.encode(TEXTS), atol=1e-5)
    tokens, vectors = model.token_vectors("the cats")
    assert tokens == ["[CLS]", "the", "cat", "##s", "[SEP]"]
    assert_allclose(vectors.mean(0), model.encode("the cats"), atol=1e-5)


def test_threads_and_pickles(model):
    expected = model.encode(TEXTS * 40)
    with ThreadPoolExecutor(4) as pool:
        for vectors in pool.map(model.encode, [TEXTS * 40] * 8):
            assert_allclose(vectors, expected, atol=1e-5)
    recipe = pickle.dumps(model)
    assert len(recipe) < 20_000
    assert_allclose(pickle.loads(recipe).encode(TEXTS), expected[:4], atol=1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pooling": "cls"}, "'first'"),
        ({"max_length": 41}, "at most 40"),
        ({"max_length": 2}, "at least 3"),
        ({"precison": "int8"}, "Did you mean 'precision'"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cpu", "precision": "float16"}, "needs a CUDA"),
        ({"threads": 0}, "threads"),
        ({"revision": "main"}, "does not apply"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.EmbeddingModel(tiny.encoder_folder(tmp_path), **options)


@given(st.lists(st.integers(0, 40)), st.integers(0, 9))
def test_batches_hold_every_row_once_within_their_budgets(lengths, padding):
    batches = plan_batches(lengths, 32, padding, None)
    assert sorted(index for batch in batches for index in batch) == [i for i, length in enumerate(lengths) if length]
    for sizes in ([lengths[index] for index in batch] for batch in batches):
        assert len(sizes) == 1 or len(sizes) * max(sizes) <= min(32, sum(sizes) + padding)
