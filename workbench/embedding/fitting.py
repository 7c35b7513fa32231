"""Fitting texts into a model's length: by cutting them, by splitting them into pieces, or not at all."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.embedding.batching import Rows
from workbench.models.tokenizer import Tokenizer


class Fitted(NamedTuple):
    rows: Rows
    pieces: list[list[int]]  # when chunking: for each text, the weight of each of its rows
    cut: int


def fit_texts(
    tokenizer: Tokenizer,
    texts: list[str],
    positions: Sequence[int],
    prompt: str,
    long_texts: str,
    max_length: int,
    threads: int,
) -> Fitted:
    """`positions` are those of the texts among all of the caller's, for errors."""
    room = max_length - len(tokenizer.prefix) - len(tokenizer.suffix)
    prompted = [prompt + text for text in texts] if prompt else texts
    contents = tokenizer.encode(prompted, room + 1, parallel=threads > 1)  # one more shows which texts are too long
    too_long = [index for index, content in enumerate(contents) if len(content) > room]
    pieces: list[list[int]] = []
    if too_long and long_texts == "error":
        raise ValueError(
            f"texts[{positions[too_long[0]]}] has more than the {max_length} tokens that max_length allows. "
            "Use long_texts='truncate' or 'chunk'."
        )
    if too_long and long_texts == "chunk":
        contents, pieces = _chunked(tokenizer, texts, prompt, contents, room)
        too_long = []
    for index in too_long:
        contents[index] = contents[index][-room:] if tokenizer.cuts_left else contents[index][:room]
    ids = [tokenizer.prefix + content + tokenizer.suffix for content in contents]
    return Fitted(Rows(ids, pad_id=tokenizer.pad_id), pieces, len(too_long))


def _chunked(
    tokenizer: Tokenizer, texts: list[str], prompt: str, contents: list[list[int]], room: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Every piece starts with the prompt, and weighs as much as it has tokens of the text."""
    lead = tokenizer.encode([prompt.rstrip(" ")])[0]
    if len(lead) >= room:
        raise ValueError(f"The prompt has {len(lead)} tokens, which leaves no room for the text within max_length.")
    rows, pieces = [], []
    for text, content in zip(texts, contents, strict=True):
        if len(content) <= room:
            rows.append(content)
            pieces.append([1])
            continue
        whole = tokenizer.encode([prompt + text])[0]
        body = whole[len(lead) :] if whole[: len(lead)] == lead else tokenizer.encode([text])[0]
        parts = [body[start : start + room - len(lead)] for start in range(0, len(body), room - len(lead))]
        rows += [lead + part for part in parts]
        pieces.append([len(part) for part in parts])
    return rows, pieces
