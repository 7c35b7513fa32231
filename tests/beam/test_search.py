"""The search on toy models, against brute force and naive versions."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import workbench as wb
from workbench.beam.selection import best_in_rows

EOS = 1
RULES = st.sampled_from(["overall", "per_path"])
PENALTIES = st.sampled_from([0.0, 1.0, 2.0, -0.5])
SEEDS = st.integers(0, 10**6)


class Toy:
    """The next token depends on the whole history, which is the state."""

    def __init__(self, seed, width=4):
        self.seed, self.width = seed, width

    def after(self, ids):
        random = np.random.default_rng([self.seed, zlib.crc32(bytes(map(int, ids)))])
        return np.log(random.dirichlet(np.ones(self.width)))

    def step(self, tokens, state):
        history = np.hstack([state["history"][0], tokens[:, None]])
        return np.array([self.after(row[1:]) for row in history]), {"history": (history,), "nothing": None}

    def search(self, **options):
        return wb.beam_search(self.step, {"history": (np.zeros((1, 0), int),)}, **options)

    def everything(self, limit, penalty):
        found = []
        for length in range(1, limit + 1):
            for ids in itertools.product(range(self.width), repeat=length):
                if EOS not in ids[:-1] and (ids[-1] == EOS or length == limit):
                    found.append((sum(self.after(ids[:i])[ids[i]] for i in range(length)) / length**penalty, list(ids)))
        return sorted(found, reverse=True)


def assert_found(beams, expected):
    assert [each.ids for each in beams] == [ids for _, ids in expected]
    assert_allclose([each.score for each in beams], [score for score, _ in expected], atol=1e-9)
    for each in beams:
        assert sum(each.token_log_probs) == pytest.approx(each.log_prob)
        assert each.finished == (each.ids[-1] == EOS)


def holds(ids, phrase):
    return any(ids[start : start + len(phrase)] == phrase for start in range(len(ids)))


PHRASES = st.lists(st.lists(st.sampled_from([0, 2, 3]), min_size=1, max_size=3), max_size=2)


@given(SEEDS, RULES, PENALTIES, PHRASES, PHRASES, st.sampled_from([0, 0, 2]), st.integers(0, 2))
def test_a_wide_beam_is_brute_force(seed, rule, penalty, required, banned, ngram, least):
    def is_allowed(ids):
        pairs = list(itertools.pairwise([0, *ids]))
        is_barred = any(holds([0, *ids], phrase) if phrase[1:] else phrase[0] in ids for phrase in banned)
        is_barred |= (ngram and len(set(pairs)) < len(pairs)) or EOS in ids[:least]
        return all(holds(ids, phrase) for phrase in required) and not is_barred

    toy = Toy(seed)
    options = {"required": required, "banned": banned, "no_repeat_ngram_size": ngram, "min_new_tokens": least}
    beams = toy.search(beam_size=256, n_best=6, max_new_tokens=4, length_penalty=penalty, candidates=rule, **options)
    assert_found(beams, [entry for entry in toy.everything(4, penalty) if is_allowed(entry[1])][:6])


def naive(toy, rule, size, limit, penalty, groups=1, diversity=0.0):
    """Never stops early, except that a group of one under the overall rule is greedy."""
    beams, ended = [[(0.0, [])] for _ in range(groups)], [[] for _ in range(groups)]
    for length in range(1, limit + 1):
        taken = []
        for group in range(groups):
            offers = []
            for total, ids in beams[group]:
                row = [(total + p - diversity * taken.count(t), [*ids, t]) for t, p in enumerate(toy.after(ids))]
                offers += sorted(row, reverse=True)[: size if rule == "per_path" else None]
            offers.sort(reverse=True)
            going = [offer for offer in offers if offer[1][-1] != EOS][:size]
            if rule == "overall":
                done = [offer for offer in offers[:size] if offer[1][-1] == EOS or length == limit]
            else:
                done = [offer for offer in offers if offer[1][-1] == EOS] + going * (length == limit)
            ended[group] += [(total / length**penalty, ids) for total, ids in done]
            taken += [ids[-1] for _, ids in going if length < limit]
            beams[group] = [] if size == 1 and done else going
    merged = sorted((entry for entries in ended for entry in sorted(entries, reverse=True)[:size]), reverse=True)
    return [entry for index, entry in enumerate(merged) if entry[1] not in [ids for _, ids in merged[:index]]]


@given(SEEDS, RULES, st.integers(1, 4), PENALTIES)
def test_narrow_beams_equal_the_naive_search(seed, rule, size, penalty):
    toy = Toy(seed, 6)
    beams = toy.search(
        beam_size=size, max_new_tokens=7, length_penalty=penalty, candidates=rule, early_stopping="never"
    )
    assert_found(beams, naive(toy, rule, size, 7, penalty))


@given(SEEDS, RULES, st.integers(1, 3), st.integers(2, 3))
def test_groups_equal_the_naive_search(seed, rule, size, groups):
    toy = Toy(seed, 6)
    options = {"groups": groups, "diversity_penalty": 0.7, "candidates": rule, "early_stopping": "never"}
    beams = toy.search(beam_size=size * groups, max_new_tokens=5, **options)
    assert_found(beams, naive(toy, rule, size, 5, 1.0, groups, 0.7))


@given(SEEDS, RULES, st.integers(1, 4))
def test_a_narrow_beam_still_finds_its_required_phrases(seed, rule, size):
    beams = Toy(seed, 9).search(beam_size=size, max_new_tokens=7, candidates=rule, required=[[5, 6], [5, 7], 8])
    assert beams and all(holds(each.ids, phrase) for each in beams for phrase in ([5, 6], [5, 7], [8]))


@given(SEEDS, st.sampled_from([3, 700, 5003, 8192]), st.integers(1, 40), st.booleans())
def test_selection_equals_sorting(seed, width, count, overall):
    random = np.random.default_rng(seed)
    values = np.where(random.random((3, width)) < random.random(), -np.inf, -random.integers(0, 900, (3, width)) / 7)
    values, offsets = values.astype(np.float32), -random.random(3) * 99
    rows, columns = best_in_rows(values, count, offsets if overall else None)
    flat = np.argsort(-(values + offsets[:, None]).reshape(1 if overall else 3, -1), kind="stable")[:, :count]
    expected = (flat + np.arange(len(flat))[:, None] * width).ravel()
    assert sorted(rows * width + columns) == sorted(expected[values.ravel()[expected] > -np.inf])


@given(st.integers(0, 5002), st.sampled_from([np.nan, np.inf]), st.sampled_from([None, lambda scores: scores]))
def test_one_bad_score_anywhere_is_the_model_s_fault(place, bad, adjust):
    row = np.where(np.arange(5003) == place, bad, -9.0)
    with pytest.raises(ValueError, match=r"The model gave NaN or \+inf at step 1"):
        wb.beam_search(lambda tokens, state: (row[None], state), adjust=adjust)


WORDS = ["<s>", "</s>", "a", "b"]
TABLE = np.log([[1e-9, 0.1, 0.6, 0.3]] * 4)


def constant(tokens, state):
    return TABLE[tokens], state


def test_options_count_in_the_log_probabilities():
    (best,) = wb.beam_search(constant, vocabulary=WORDS, beam_size=1, max_new_tokens=3, repetition_penalty=3.0)
    assert (best.text, best.finished) == ("a b a", False)
    assert_allclose(best.token_log_probs, np.log([0.6, 0.3, 0.6**3]))
    for adjust in (
        lambda scores: scores + np.array([0, 0, 0, 1]),
        lambda scores, ids: np.add(scores, [0, 0, 0, 1], scores),
    ):
        (best,) = wb.beam_search(constant, beam_size=1, max_new_tokens=2, adjust=adjust)
        assert best.log_prob == pytest.approx(2 * (np.log(0.3) + 1))
    assert TABLE[0, 3] == np.log(0.3)


def test_stop_strings_and_several_end_tokens():
    best = wb.beam_search(constant, vocabulary=WORDS, stop="a b", length_penalty=0, min_new_tokens=9)[0]
    assert (best.text, best.finished) == ("a b", True)
    best = wb.beam_search(constant, vocabulary=WORDS, eos=["</s>", "b"], length_penalty=0)[0]
    assert (best.text, best.tokens) == ("", ["b"])


def test_nothing_impossible_is_returned():
    assert len(wb.beam_search(constant, beam_size=9, max_new_tokens=1, banned=[0])) == 3
    assert len(wb.beam_search(constant, banned=range(4))) == 0
    assert len(wb.beam_search(constant, beam_size=2).trace.to_frame().query("step == 1 and status == 'kept'")) == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_best": 5}, "n_best"),
        ({"eos": 4}, "end token 4 is outside"),
        ({"beam_size": 10**6}, "at most"),
        ({"groups": 3}, "multiple"),
        ({"beams": 3}, "Unknown option"),
        ({"vocabulary": ["a"]}, "1 words"),
        ({"vocabulary": WORDS, "required": "aa"}, "Did you mean 'a'"),
        ({"state": np.zeros(5)}, "row for each live path"),
        ({"adjust": lambda scores: scores * np.nan}, "adjust gave NaN"),
        ({"step": lambda tokens, state: (TABLE[tokens] * np.nan, state)}, "NaN"),
        ({"step": lambda tokens, state: (TABLE[0], state)}, "shape"),
        ({"step": lambda tokens, state: TABLE[tokens]}, "pair"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.beam_search(**{"step": constant} | options)
