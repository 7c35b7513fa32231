"""Scoring a model on a table of queries and the passages that answer them."""

import csv
from typing import Any

import numpy as np

from workbench.embedding.similarity import nearest
from workbench.runtime import checks
from workbench.runtime.files import PathLike, open_text

_COLUMNS = ("query", "passage")
MRR_DEPTH = 10


def read_pairs(path: PathLike, encoding: str = "utf-8-sig") -> Any:
    """A DataFrame from a file with `query` and `passage` columns, split by commas, semicolons, tabs or bars.

    A row with no query adds a passage that answers nothing.
    """
    import pandas as pd

    with open_text(path, encoding) as file:
        lines = list(file)
    start, delimiter, header = _find_header(lines, path)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    pairs = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            query, passage = (cells[header.index(name)] for name in _COLUMNS)
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header; put quotes around text that holds {delimiter!r}")
            if query and not passage:
                raise csv.Error("its query has no passage")
            if passage and (query.lower(), passage.lower()) != _COLUMNS:
                pairs.append((query, passage))
    except csv.Error as error:
        raise ValueError(f"Line {start + 1 + reader.line_num} of {path} cannot be read: {error}.") from None
    return pd.DataFrame(pairs, columns=list(_COLUMNS))


def _find_header(lines: list[str], path: PathLike) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            header = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
            if set(_COLUMNS) <= set(header):
                return index, delimiter, header
    raise ValueError(f"{path} needs a header row with the columns 'query' and 'passage'.")


def retrieval_scores(model: Any, pairs: Any, k: int = 3) -> dict[str, float]:
    """Recall at 1 and k, and the mean reciprocal rank within the first 10, searching all the table's passages."""
    checks.whole_number("k", k)
    passages = {passage: row for row, passage in enumerate(dict.fromkeys(pairs["passage"]))}
    answers: dict[str, set[int]] = {}
    for query, passage in zip(pairs["query"], pairs["passage"], strict=True):
        if query:
            answers.setdefault(query, set()).add(passages[passage])
    if not answers:
        raise ValueError("The table has no queries.")
    found = nearest(model.encode(list(answers)), model.encode(list(passages)), max(k, MRR_DEPTH)).rows
    hits = np.array([np.isin(rows, list(right)) for rows, right in zip(found, answers.values(), strict=True)])
    counts = np.array([len(right) for right in answers.values()])
    scores = {f"recall@{depth}": float((hits[:, :depth].sum(axis=1) / counts).mean()) for depth in (1, k)}
    first = hits[:, :MRR_DEPTH]
    return scores | {"MRR": float((first.any(axis=1) / (first.argmax(axis=1) + 1)).mean())}
