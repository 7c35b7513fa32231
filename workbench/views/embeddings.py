"""Seeing what pooling does, and trying a search."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np

from workbench.embedding.model import EmbeddingModel
from workbench.embedding.similarity import similarity
from workbench.models.sentence_spec import POOLINGS
from workbench.views.canvas import Canvas, text_width
from workbench.views.charts import draw_lines
from workbench.views.explorer import Explorer, buttons, slider, text_box
from workbench.views.picture import BLUE, GREY, INK, ORANGE, Picture, show_table, tint, visible

MAX_SENTENCES, MAX_TOKENS_SHOWN = 16, 32
SENTENCES = (
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun.",
    "Interest rates rose again in March.",
    "The central bank made borrowing dearer.",
    "We had a picnic on the river bank.",
)
_CELL, _WIDTH = 40, 880


def token_shares(vectors: np.ndarray, pooling: str) -> np.ndarray:
    """Each token's part of the pooled vector, measured along that vector. The shares add up to 1."""
    rows = np.arange(len(vectors))[:, None]
    chosen = {"max": vectors.argmax(axis=0), "first": 0, "last": len(vectors) - 1}
    parts = vectors / len(vectors) if pooling == "mean" else vectors * (rows == chosen[pooling])
    pooled = parts.sum(axis=0)
    return parts @ pooled / max(float(pooled @ pooled), 1e-30)


def _heatmap(
    canvas: Canvas, texts: Sequence[str], scores: np.ndarray, title: str, marked: int | None = None
) -> tuple[float, int]:
    """Returns the right and bottom edges."""
    names = [f"{row}. {visible(text, 42)}" for row, text in enumerate(texts, 1)]
    left = 20 + max((text_width(name, 12) for name in names), default=0)  # with room for bold type
    canvas.label(10, 16, title, font_weight="bold")
    for row, name in enumerate(names):
        y = 48 + row * 28
        canvas.label(left + (row + 0.5) * _CELL, 38, row + 1, "middle", GREY)
        canvas.label(10, y + 14, name, font_weight="bold" if row == marked else "normal", font_size=11)
        for column, score in enumerate(scores[row]):
            x = left + column * _CELL
            canvas.box(x, y, _CELL - 2, 26, tint(BLUE if score >= 0 else ORANGE, abs(float(score))))
            canvas.label(
                x + _CELL / 2 - 1, y + 13, f"{score:z.2f}", "middle", "white" if score > 0.72 else INK, font_size=11
            )
    return max(left + _CELL * len(texts) + 10, 140), 56 + 28 * len(texts)


def _share_bars(canvas: Canvas, top: int, tokens: Sequence[str], shares: np.ndarray, title: str) -> tuple[float, int]:
    """Returns the right and bottom edges."""
    more = f" (the first {MAX_TOKENS_SHOWN} of {len(tokens)} tokens)" if len(tokens) > MAX_TOKENS_SHOWN else ""
    canvas.label(10, top + 14, title + more, font_weight="bold")
    x, base, tallest = 10.0, top + 118, max(float(shares.max()), 0.25)
    for token, share in zip(tokens[:MAX_TOKENS_SHOWN], shares, strict=False):
        name = visible(token, 14)
        width, height = max(36, text_width(name, 11) + 10), 72 * max(float(share), 0) / tallest
        canvas.box(x + width / 2 - 14, base - height, 28, height + 1, ORANGE)
        canvas.label(x + width / 2, base - height - 8, f"{share:z.0%}", "middle", GREY, font_size=10)
        canvas.label(x + width / 2, base + 12, name, "middle", font_size=11)
        x += width
    return x + 10, base + 28


def _closest_pair(scores: np.ndarray) -> str:
    if len(scores) < 2:
        return ""
    first, second = np.triu_indices(len(scores), 1)
    best = scores[first, second].argmax()
    return f"; the closest are {first[best] + 1} and {second[best] + 1}"


def draw_similarity(texts: Sequence[str], vectors: Any) -> Picture:
    """The cosine of every text's vector with every other's."""
    canvas, scores = Canvas(), similarity(vectors, vectors)
    size = _heatmap(canvas, texts, scores, "Cosine similarity")
    return Picture(f"Similarity of {len(texts)} texts{_closest_pair(scores)}", canvas.svg(*size))


def draw_padding(model: EmbeddingModel, text: str, most: int = 120) -> Picture:
    """How far a text's mean vector drifts as padding is added, with and without the mask."""
    model = copy.copy(model)
    model.pooling = "mean"
    ids = model.tokenize(text)["input_ids"]
    pad = model.tokenize(["", "a " * 4])["input_ids"][0, -1]
    counts = np.linspace(0, min(most, model.max_length - ids.shape[1]), 13).astype(int)
    padded = [np.pad(ids, [(0, 0), (0, count)], constant_values=pad) for count in counts]
    masks = [np.pad(np.ones_like(ids), [(0, 0), (0, count)]) for count in counts]
    clean = model.forward(ids)[0]
    series = {
        "with the mask": [
            similarity(clean, model.forward(row, mask)[0]) for row, mask in zip(padded, masks, strict=True)
        ],
        "without the mask": [similarity(clean, model.forward(row)[0]) for row in padded],
    }
    return draw_lines(
        counts.tolist(), series, "What padding does to a mean", "padding tokens", "cosine to the unpadded vector"
    )


def explore_pooling(model: EmbeddingModel, sentences: Sequence[str] = SENTENCES) -> Explorer:
    """Edit the sentences and switch the pooling. The model that is passed in keeps its own."""
    if model.pooling is None:
        raise ValueError("This model's only output is already pooled, so there is no pooling to explore.")
    model = copy.copy(model)
    token_vectors = functools.lru_cache(64)(model.token_vectors)

    def draw(text: str, pooling: str, sentence: int) -> Picture:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if not 1 <= len(lines) <= MAX_SENTENCES:
            raise ValueError(f"Type 1 to {MAX_SENTENCES} sentences, one on each line. There are {len(lines)}.")
        chooser.max = len(lines)
        model.pooling, shown = pooling, min(sentence, len(lines))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* were cut")
            vectors, (tokens, unpooled) = model.encode(lines, prompt=""), token_vectors(lines[shown - 1])
        canvas, scores = Canvas(), similarity(vectors, vectors)
        edge, top = _heatmap(canvas, lines, scores, f"Cosine similarity with {pooling} pooling", shown - 1)
        shares = token_shares(unpooled, pooling) if tokens else np.zeros(1)
        right, bottom = _share_bars(canvas, top, tokens, shares, f"Each token's share of sentence {shown}'s vector")
        width = max(right, edge, 560)
        summary = f"{pooling} pooling of {len(lines)} sentences{_closest_pair(scores)}"
        return Picture(summary, canvas.svg(width, bottom), scrolls=width > _WIDTH)

    chooser = slider("show the tokens of sentence", 1, 1, MAX_SENTENCES)
    listed = sentences if isinstance(sentences, str) else "\n".join(sentences)
    return Explorer(
        draw,
        text=widgets.Textarea(listed, rows=listed.count("\n") + 2, layout={"width": "96%"}),
        pooling=buttons("pooling", POOLINGS, model.pooling if model.pooling in POOLINGS else "mean"),
        sentence=chooser,
    )


def explore_search(search: Callable[[str], Any], text: str) -> Explorer:
    """A search box. `search` gives a DataFrame for what was typed."""

    def draw(text: str) -> Picture:
        if not text.strip():
            raise ValueError("Type a few words, and press Enter.")
        return show_table(search(text), f"Results for “{visible(text, 80)}”")

    return Explorer(draw, text=text_box("search", text))
