import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb


def test_similarity_by_hand():
    assert wb.similarity([3, 4], [4, 3]) == pytest.approx(24 / 25)
    assert wb.similarity([3, 4], [4, 3], "dot") == 24
    assert_allclose(wb.similarity([[1, 0], [0, 0]], [2, 0]), [1, 0])
    assert wb.similarity(np.ones((2, 3)), np.ones((5, 3))).shape == (2, 5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_cosine_ignores_scale(size):
    assert wb.similarity(np.float32([3, 4]) * np.float32(size), np.float32([4, 3])) == pytest.approx(0.96)


@given(st.integers(0, 99), st.sampled_from([0, 1, 7, 9000]), st.sampled_from([1, 3, 5000]))
def test_nearest_is_a_stable_sort(seed, count, k):
    random = np.random.default_rng(seed)
    queries, corpus = random.integers(-3, 4, (4, 3)), random.integers(-3, 4, (count, 3))
    scores, rows = wb.nearest(queries, corpus, k, "dot")
    assert_array_equal(rows, np.argsort(-(queries @ corpus.T), kind="stable")[:, :k])
    assert_array_equal(scores, np.take_along_axis(queries @ corpus.T, rows, 1))


def test_nearest_by_cosine_in_bounded_memory():
    random = np.random.default_rng(0)
    queries, corpus = random.standard_normal((3000, 8), np.float32), random.standard_normal((30_000, 8), np.float32)
    tracemalloc.start()
    scores, _ = wb.nearest(queries, corpus, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(queries) * len(corpus) * 4 / 5
    cosines = corpus @ queries[-1] / np.linalg.norm(corpus, axis=1) / np.linalg.norm(queries[-1])
    assert_allclose(scores[-1], np.sort(cosines)[:-4:-1], atol=1e-6)
    assert wb.nearest(queries[0], corpus).rows.shape == (10,)


@pytest.mark.parametrize(
    "queries, corpus, message",
    [
        ([1, 2], [[1, 2, 3]], "dimensions"),
        ([1], [[1], [np.nan]], "row 1"),
        ([np.inf], [[1]], "queries"),
        ("a", [[1]], "encode"),
    ],
)
def test_nearest_names_the_mistake(queries, corpus, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.nearest(queries, corpus)
