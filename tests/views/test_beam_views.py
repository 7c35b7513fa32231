import xml.etree.ElementTree as ElementTree

import numpy as np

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
