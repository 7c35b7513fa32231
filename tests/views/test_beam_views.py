import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import workbench as wb
from sweeping import HOSTILE, drawn_text, sweep

TABLE = np.log(np.random.default_rng(0).dirichlet(np.ones(40), 40))


def step(tokens, state):
    return TABLE[tokens], state


def test_the_beams_widget():
    explorer = wb.views.explore_beams(wb.SequenceGenerator("distilbert/distilgpt2"), "The old bridge", max_new_tokens=3)
    sweep(explorer)
    explorer.controls["prompt"].value = "word " * 2000
    assert "no room" in explorer.pane.value
    sweep(wb.views.explore_beams(step))


def test_a_large_tree_fits_the_page_and_tokens_stay_text():
    words = ["<|endoftext|>", "</s>", HOSTILE, *(f"<b>{index}" for index in range(37))]
    beams = wb.beam_search(step, vocabulary=words, beam_size=16, min_new_tokens=32)
    picture = wb.views.draw_tree(beams)
    assert int(ElementTree.fromstring(picture.svg).get("width")) < 1000 and "<b>" in drawn_text(picture)
    assert "<b>" not in beams._repr_html_()


@pytest.mark.parametrize(
    "words, shown",
    [
        (["Ġcaf", "Ã©", "âĢ", "Ċ"], {"␣caf", "é", "\\xe2\\x80", "↵"}),  # GPT-2's bytes
        (["▁café", "Ġ", "Ã©", "日本"], {"␣café", "Ġ", "Ã©", "日本"}),
    ],
)
def test_tokens_are_spelled_as_they_read(words, shown):
    def even(tokens, state):
        return np.log(np.full((len(tokens), 4), 0.25)), state

    beams = wb.beam_search(even, vocabulary=words, max_new_tokens=1)
    assert shown <= set(drawn_text(wb.views.draw_tree(beams)).split())


def test_a_path_that_dies_out_is_blue_until_it_does():
    table = np.log([[1e-9, 1e-9, 0.6, 0.4], [0.25] * 4, [0.5, 1e-9, 1e-9, 0.5], [0.25] * 4])
    beams = wb.beam_search(lambda tokens, state: (table[tokens], state), beam_size=2, max_new_tokens=2)

    def fills(step):
        boxes = ElementTree.fromstring(wb.views.draw_tree(beams, step).svg).findall("{*}rect")
        key = dict(zip((box.get("fill") for box in boxes[-5:]), ("best", "kept", "died", "pruned", "end"), strict=True))
        return [key[box.get("fill")] for box in boxes[1:-5]]

    assert "kept" in fills(1) and "died" not in fills(1)
    assert fills(2).count("died") == 1
