import numpy as np
import pandas as pd
import pytest

from workbench import course

PAIRS = [["a, b", "one"], ["é", "two"]]


@pytest.mark.parametrize(
    "content",
    [
        'query,passage\n"a, b",one\né,two\n',
        "\ufeffMy table\r\n\r\nPassage ; QUERY;note\r\none;a, b;x\r\n;;\r\ntwo ;é",
        "query\tpassage\na, b\tone\né\ttwo\n\n",
    ],
)
def test_tables_as_users_save_them(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content.encode())
    assert course.read_pairs(tmp_path / "t.csv").values.tolist() == PAIRS


@pytest.mark.parametrize(
    "content, message",
    [(b"q,p\na,b", "header"), (b"query,passage\na,b,c", "Line 2.*quotes"), (b"query,passage\n\xe9,b", "encoding=")],
)
def test_tables_that_cannot_be_read(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        course.read_pairs(tmp_path / "t.csv")


def test_scores_by_hand():
    class ByAngle:
        def encode(self, texts):
            angles = np.radians([float(text) for text in texts])
            return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    pairs = pd.DataFrame({"query": ["1", "2", "3"], "passage": ["0", "40", "80"]})  # ranks 1, 2 and 3
    expected = {"recall@1": 1 / 3, "recall@2": 2 / 3, "MRR": (1 + 1 / 2 + 1 / 3) / 3}
    assert course.retrieval_scores(ByAngle(), pairs, k=2) == pytest.approx(expected)
