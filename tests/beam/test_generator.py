"""Checkpoints, against results recorded from transformers."""

import pickle
import threading
import time

import pytest
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from workbench.beam import tree_cache
from workbench.beam.tree_cache import TreeDecoder


def assert_found(beams, expected, tolerance=1e-4):
    assert [each.ids for each in beams] == [ids for ids, _ in expected]
    assert_allclose([each.score for each in beams], [score for _, score in expected], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", tiny.DECODERS)
def test_architectures_match_transformers_alone_and_in_lists(tmp_path, monkeypatch, name):
    generator = wb.SequenceGenerator(tiny.decoder_folder(tmp_path, name))
    monkeypatch.setattr(tree_cache, "PREFILL_TOKENS", 1)  # the long prompt takes several runs
    for options, found in zip(tiny.SEARCHES, tiny.reference("decoders")[name]["found"], strict=True):
        for prompt, in_a_list, expected in zip(
            tiny.PROMPTS, generator.generate(tiny.PROMPTS, **options), found, strict=True
        ):
            assert_found(generator.generate(prompt, **options), expected)
            assert_found(in_a_list, expected)


def test_cuda(cuda, tmp_path):
    for name in tiny.DECODERS:
        generator = wb.SequenceGenerator(tiny.decoder_folder(tmp_path / name, name), device=cuda)
        found = tiny.reference("decoders")[name]["found"][5]
        for beams, expected in zip(generator.generate(tiny.PROMPTS, **tiny.SEARCHES[5]), found, strict=True):
            assert_found(beams, expected)


def test_forced_tokens_cost_nothing_and_do_not_finish(tmp_path):
    best = wb.SequenceGenerator(tiny.decoder_folder(tmp_path, "bart")).generate(
        [3], max_new_tokens=4, min_new_tokens=4
    )[0]
    assert (best.ids[::3], best.token_log_probs[::3], best.finished) == ([0, 2], [0, 0], False)


def test_the_context_and_prompts(tmp_path):
    generator = wb.SequenceGenerator(tiny.decoder_folder(tmp_path, "gpt2"))
    long, short = generator.generate([[3] * 93, [3] * 90], banned=[2])
    assert (len(long[0].ids), len(short[0].ids)) == (3, 6)
    assert generator.generate("")[0] == generator.generate([0])[0] and generator.generate([]) == []
    assert pickle.loads(pickle.dumps(generator)).generate([5])[0] == generator.generate([5])[0]
    for prompt, message in [
        ([3] * 96, "no room"),
        ([24], "24 tokens"),
        ("text", "no tokenizer"),
        ([[3], None], r"prompt\[1\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            generator.generate(prompt)
    with pytest.raises(ValueError, match="end token 99"):
        wb.SequenceGenerator(tmp_path, eos=99)


@pytest.fixture(scope="module")
def distilgpt2():
    return wb.SequenceGenerator("distilbert/distilgpt2")


def test_distilgpt2_matches_transformers(distilgpt2):
    assert_found(
        distilgpt2.generate("The old bridge", max_new_tokens=12), tiny.reference("distilgpt2")["The old bridge"]
    )


def test_dead_branches_free_their_slots(distilgpt2, monkeypatch):
    sizes, original = [], tree_cache.token_feeds
    monkeypatch.setattr(tree_cache, "token_feeds", lambda *given: sizes.append(given[3].shape[2]) or original(*given))
    trace = distilgpt2.generate("The old bridge", 8, 90, min_new_tokens=90).trace
    ancestors = [set() for _ in range(91)]  # of each step's live paths: what a cache has to hold
    for index, node in enumerate(trace.nodes):
        ancestors[node.step].update(trace.lineage(index) if node.status == "kept" else ())
    needed = 4 + max(map(len, ancestors))
    assert needed <= max(sizes) <= needed * 9 / 8 + 16 < 8 * 90  # it grows by an eighth, in whole vectors


def test_words_as_users_give_them(distilgpt2):
    for each in distilgpt2.generate(
        "The capital of France is", max_new_tokens=10, required=["ice cream"], banned=["the", "a"]
    ):
        assert "ice cream" in each.text and not {"the", "a"} & set(each.text.split())
    best = distilgpt2.generate("One, two, three,", 1, stop="ou")[0]
    assert (best.text, best.finished) == (" four", True)
    pieces = distilgpt2.generate("", beam_size=1, max_new_tokens=3, required=[[269, 265]], banned="cat")  # " c", "at"
    assert len(pieces) == 0


def test_int8_does_not_depend_on_the_other_prompts():
    generator = wb.SequenceGenerator("google-t5/t5-small", precision="int8")
    prompts = [
        f"translate English to German: {text}" for text in ("Good morning.", "The train to the coast is late again.")
    ]
    together = generator.generate(prompts)
    assert together[0][0].text == "Guten Morgen."
    for prompt, beams in zip(prompts, together, strict=True):
        assert_found(generator.generate(prompt), [(each.ids, each.score) for each in beams])


@pytest.mark.parametrize("name", tiny.DECODERS)
def test_float16_on_cuda_stays_close(cuda, tmp_path, name):
    folder = tiny.decoder_folder(tmp_path, name)
    half, exact = (wb.SequenceGenerator(folder, device=cuda, precision=each) for each in ("float16", "float32"))
    found, expected = (generator.generate(tiny.PROMPTS[0], 4, 3)[0].score for generator in (half, exact))
    assert found == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_batches_side_by_side_give_the_same_and_stop_together(tmp_path, monkeypatch, name):
    folder, prompts = tiny.decoder_folder(tmp_path, name), [[3 + index, 4, 5] for index in range(16)]
    two, one = (wb.SequenceGenerator(folder, precision="int8", threads=count) for count in (2, 1))
    expected, advance, calls = one.generate(prompts, 4, 8), TreeDecoder.advance, []

    def interrupted(decoder, paths):
        calls.append(threading.current_thread())
        if calls[-1] is not threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.02)
        return advance(decoder, paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TreeDecoder, "advance", interrupted)
        two.generate(prompts, 4, 80, min_new_tokens=80)
    assert len(calls) < 70
    assert [beams[0].ids for beams in two.generate(prompts, 4, 8)] == [beams[0].ids for beams in expected]
