import numpy as np

import workbench as wb
from sweeping import HOSTILE, drawn_text, sweep
from workbench.course.nce_toy import Toy


def test_the_training_widget_starts_afresh_each_time():
    explorer = wb.views.explore_training(steps=20)
    first = explorer.pane.value
    sweep(explorer)
    assert explorer.pane.value == first


def test_the_nce_widget():
    sweep(wb.views.explore_nce(Toy(2, 20)))


def test_words_on_the_map_stay_text():
    vectors = wb.WordVectors([HOSTILE, "$a$", "b"], np.eye(3))
    assert "<s> <script>" in drawn_text(wb.views.draw_word_map(vectors, ["$a$"]))
