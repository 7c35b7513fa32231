import xml.etree.ElementTree as ElementTree

import numpy as np

import workbench as wb
from sweeping import HOSTILE, drawn_text, sweep
from workbench.course.nce_toy import Toy
from workbench.views.canvas import text_width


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


def test_the_toy_shows_what_the_notebook_says_of_it():
    toy = Toy()

    def gap(*settings):
        return toy.train(*settings).softmax_loss[-1] - toy.entropy

    assert max(gap(1, "log-uniform"), gap(1, "the data's"), gap(50, "uniform")) < gap(1, "uniform") / 2
    assert gap(1, "uniform", "negative_sampling") < gap(1, "the data's", "negative_sampling") / 5


def test_labels_on_the_map_cover_no_point():
    random = np.random.default_rng(0)
    clusters = np.repeat(np.eye(3), 6, axis=0) + random.normal(0, 0.02, (18, 3))
    words = [f"word{index}" for index in range(18)]
    drawing = ElementTree.fromstring(wb.views.draw_word_map(wb.WordVectors(words, clusters), words[::6]).svg)
    points = np.array([[float(point.get(name)) for name in ("cx", "cy")] for point in drawing.findall("{*}circle")])
    labels = [label for label in drawing.findall("{*}text") if label.text in words]
    assert len(labels) == len(points) == 18
    for label in labels:
        half = text_width(label.text, float(label.get("font-size"))) / 2
        middle = float(label.get("x")) + (half if label.get("text-anchor") == "start" else -half), float(label.get("y"))
        assert not (abs(points - middle) < (half, 8)).all(axis=1).any()
