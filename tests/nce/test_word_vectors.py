from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from workbench.nce import corpus, skipgram_kernel
from workbench.nce.loss import OBJECTIVES

RANDOM = np.random.default_rng(0)
TOPICS = [[f"{topic}{word}" for word in range(30)] for topic in "abçd"]
SENTENCES = [RANDOM.choice(TOPICS[index % 4], 8).tolist() for index in range(3000)]
SMALL = {"dimension": 16, "epochs": 3, "seed": 0, "subsample": 0}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_words_of_one_topic_become_neighbours(objective, threads):
    vectors = wb.WordVectors.train(iter(SENTENCES), objective=objective, threads=threads, **SMALL)
    assert all(other[0] == word[0] for word in vectors for other, _ in vectors.most_similar(word, 5))
    assert vectors.history[-1] < 0.9 * vectors.history[0]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_one_step_of_the_kernel_is_a_step_down_nce_loss(objective):
    vectors, targets = (RANDOM.normal(0, 0.1, (4, 128)).astype("f") for _ in range(2))
    bias, sampler = np.float32([-1, -2, 0, 0.5]), wb.AliasSampler([1, 2, 3, 4])
    out = wb.nce_loss(vectors[[0, 2]], [1, 1], targets, bias, sampler, negatives=[3], objective=objective)
    expected = vectors[[0, 2]] - 0.1 * out.gradients().inputs, targets - 0.1 * out.gradients().weight
    log_noise = np.log(sampler.probability(np.arange(4))) * (objective != "negative_sampling")
    tables = np.uint32([[3, 0]] * 4), np.float32([bias, log_noise]).T.copy()
    settings = 1, 1, OBJECTIVES.index(objective), 0.1, 0.1
    loss, pairs = skipgram_kernel.train(np.int32([0, 1, 2]), 1, 2, vectors, targets, *tables, settings, np.uint64(1))
    assert (loss, pairs) == (pytest.approx(out.cost.sum(), abs=0.02), 2)
    assert_allclose(vectors[[0, 2]], expected[0], atol=1e-4)
    assert_allclose(targets, expected[1], atol=1e-4)


def test_a_file_as_users_save_it_equals_the_lists(tmp_path):
    path, expected = tmp_path / "é x.txt", wb.WordVectors.train(SENTENCES, threads=1, **SMALL)
    text = " \r\n\r\n".join(map("\t ".join, SENTENCES))
    path.write_bytes(text.encode("utf-8-sig"))
    found = wb.WordVectors.train(path, threads=1, **SMALL)
    assert found.words == expected.words
    assert_array_equal(found.vectors, expected.vectors)
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match="encoding="):
        wb.WordVectors.train(path)


def test_the_end_of_one_long_line_is_trained(tmp_path):
    (tmp_path / "line").write_text(" ".join(word for topic in TOPICS for word in RANDOM.choice(topic, 30_000)))
    vectors = wb.WordVectors.train(tmp_path / "line", threads=1, **SMALL)
    assert {word[0] for word, _ in vectors.most_similar("d0")} == {"d"}


@given(st.text("ab é\n\t\x01\xa0", max_size=200))
def test_counting_across_blocks(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("corpus") / "text"
    path.write_text(text, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "BLOCK", max([7, *map(len, text.encode().split())]))
        counted = corpus.Corpus(path, "utf-8-sig")
    words = counted.words(range(1, len(counted.counts)))
    assert dict(zip(words, counted.counts[1:], strict=True)) == Counter(word.decode() for word in text.encode().split())
    counted.close()


@pytest.mark.parametrize(
    "sentences, message",
    [
        ([], "no words"),
        ([["a", "b"]], "min_count=5"),
        ([["a"]] * 9, "two words"),
        (["a b"], "list of words"),
        ([[1, 2]], "string"),
    ],
)
def test_what_cannot_be_trained_says_why(sentences, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.WordVectors.train(sentences)


ROYAL = wb.WordVectors(
    ["man", "woman", "king", "quéen", "x\xa0y"], [[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 1, 1], [-1 / 3, 0, 0]]
)


def test_neighbours_and_analogies():
    assert ROYAL.analogy("man", "woman", "king")[0][0] == "quéen"
    assert ROYAL.most_similar("quéen", 99)[2:] == [
        ("man", pytest.approx(3**-0.5)),
        ("x\xa0y", pytest.approx(-(3**-0.5))),
    ]
    with pytest.raises(KeyError, match="Did you mean 'king'"):
        ROYAL["kng"]


@pytest.mark.parametrize("binary", [False, True])
def test_files(tmp_path, binary):
    ROYAL.save(path := tmp_path / "v", binary)
    assert path.read_bytes().startswith(b"5 3\nman \0\0\x80?" if binary else b"5 3\nman 1 0 0\n")
    with pytest.raises(ValueError, match=f"binary={binary}"):
        wb.WordVectors.load(path, not binary)
    if not binary:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())
    loaded = wb.WordVectors.load(path, binary)
    assert loaded.words == ROYAL.words
    assert_array_equal(loaded.vectors, ROYAL.vectors)
    path.write_bytes(b"99999999999 300\nword 1")
    with pytest.raises(ValueError, match="claims"):
        wb.WordVectors.load(path, binary)


@given(st.booleans(), st.integers(0, 80), st.binary(max_size=3), st.integers(0, 99))
def test_damaged_files_load_or_get_a_clear_error(tmp_path_factory, binary, position, inserted, removed):
    ROYAL.save(path := tmp_path_factory.mktemp("vectors") / "v", binary)
    path.write_bytes(path.read_bytes()[:position] + inserted + path.read_bytes()[position + removed :])
    try:
        assert np.isfinite(wb.WordVectors.load(path, binary).vectors).all()
    except ValueError as error:
        assert str(path) in str(error)
