"""A vocabulary that is a plain list of words."""

import os
from collections.abc import Sequence
from typing import Any

from workbench.runtime import checks
from workbench.runtime.files import read_lines


class Words:
    """With no vocabulary, each id is its own word."""

    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()

    def __init__(self, vocabulary: Any, separator: str = " ", encoding: str = "utf-8-sig") -> None:
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = read_lines(vocabulary, encoding)
        elif isinstance(vocabulary, dict | set):
            raise TypeError("vocabulary must be a list of words in the order of their ids, or a file with one a line.")
        self.words = (
            None if vocabulary is None else [checks.text(f"vocabulary[{i}]", w) for i, w in enumerate(vocabulary)]
        )
        self.separator = checks.text("separator", separator)
        self._ids = {word: index for index, word in reversed(list(enumerate(self.words or ())))}

    def token_id(self, token: str) -> int | None:
        return int(token) if self.words is None and token.isdecimal() else self._ids.get(token)

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return [str(token) if self.words is None else self.words[token] for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.separator.join(self.tokens(ids))

    def spellings(self, phrase: str) -> list[list[int]]:
        return self.encode([phrase])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._known(word) for word in self._split(text) if word] for text in texts]

    def _split(self, text: str) -> list[str]:
        if text in self._ids:
            return [text]
        return text.split(None if self.separator == " " else self.separator) if self.separator else list(text)

    def _known(self, word: str) -> int:
        index = self.token_id(word)
        if index is None:
            raise ValueError(f"{word!r} is not in the vocabulary.{checks.near_matches(word, self._ids)}")
        return index

    def check_width(self, width: int) -> None:
        if self.words is not None and len(self.words) != width:
            raise ValueError(f"The vocabulary has {len(self.words):,} words, but the model scores {width:,}.")
