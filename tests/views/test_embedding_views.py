import numpy as np
import pandas as pd
import pytest

import workbench as wb
from sweeping import HOSTILE, drawn_text, sweep
from workbench.views.embeddings import token_shares


def test_the_pooling_widget(minilm):
    explorer = wb.views.explore_pooling(minilm)
    sweep(explorer)
    explorer.controls["pooling"].value = "max"
    assert minilm.pooling == "mean"
    explorer.controls["text"].value = " \n"
    assert "Type 1 to 16 sentences" in explorer.pane.value
    assert {"text/html", "text/plain"} < explorer._repr_mimebundle_().keys()


@pytest.mark.parametrize(
    "pooling, shares", [("mean", [0.1, 0.9]), ("max", [0.1, 0.9]), ("first", [1, 0]), ("last", [0, 1])]
)
def test_token_shares_by_hand(pooling, shares):
    assert token_shares(np.array([[1.0, 0], [0, 3]]), pooling) == pytest.approx(shares)


def test_users_text_stays_text(tmp_path):
    pictures = [
        wb.views.draw_similarity([HOSTILE, "b"], np.eye(2)),
        wb.views.draw_lines([0, 1], {HOSTILE: [1, 2], "_b": [2, 1]}, HOSTILE, "x", "y"),
        wb.views.draw_bars({HOSTILE: 1.0}, "title", "unit"),
    ]
    for picture in pictures:
        assert "<s> <script>alert(1)</script>" in drawn_text(picture)
        picture.save(tmp_path / "page.html")
        assert "<script" not in (tmp_path / "page.html").read_text()
    assert "$x^$" in drawn_text(pictures[1])
    assert "<script" not in wb.views.show_table(pd.DataFrame({HOSTILE: [HOSTILE]}), HOSTILE)._repr_html_()


def test_the_search_box():
    explorer = wb.views.explore_search(lambda typed: pd.DataFrame({"page": [typed.upper()]}), "sort")
    assert "SORT" in drawn_text(explorer.picture)
    sweep(explorer)
    explorer.controls["text"].value = " "
    assert "Type a few words" in explorer.pane.value
