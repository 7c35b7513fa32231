"""The options of a search, and what a search needs to know about the model's special tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Protocol, Self

from workbench.runtime import checks

MAX_BEAM_SIZE, MAX_NEW_TOKENS = 100_000, 100_000
MAX_SCORES = 1 << 28  # paths × vocabulary in one step


class Speller(Protocol):
    """Between ids and text: a tokenizer, or a list of words."""

    def decode(self, ids: Sequence[int]) -> str: ...
    def tokens(self, ids: Sequence[int]) -> list[str]: ...
    def spellings(self, phrase: str) -> list[list[int]]: ...
    def token_id(self, token: str) -> int | None: ...


@dataclass(frozen=True)
class Special:
    bos: int | None
    eos: tuple[int, ...]
    forced_first: int | None = None
    forced_last: int | None = None


@dataclass(frozen=True)
class Options:
    beam_size: int = 4
    max_new_tokens: int = 32
    n_best: int | None = None
    min_new_tokens: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    candidates: str = "overall"
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    banned: Any = ()
    required: Any = ()
    stop: Any = ()
    groups: int = 1
    diversity_penalty: float = 1.0
    adjust: Callable[..., Any] | None = None

    @classmethod
    def checked(cls, **given: Any) -> Self:
        checks.known_options(given, [field.name for field in fields(cls)])
        phrases: dict[str, Any] = {name: _phrases(name, given.get(name)) for name in ("banned", "required", "stop")}
        self = cls(**given | phrases)
        checks.whole_number("beam_size", self.beam_size, most=MAX_BEAM_SIZE)
        checks.whole_number("max_new_tokens", self.max_new_tokens, most=MAX_NEW_TOKENS)
        checks.whole_number("min_new_tokens", self.min_new_tokens, least=0)
        checks.whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, least=0)
        checks.real_number("length_penalty", self.length_penalty, -20, 20)
        checks.real_number("repetition_penalty", self.repetition_penalty, 1e-6)
        checks.real_number("diversity_penalty", self.diversity_penalty, 0)
        checks.one_of("early_stopping", self.early_stopping, (False, True, "never"))
        checks.one_of("candidates", self.candidates, ("overall", "per_path"))
        if self.n_best is not None and checks.whole_number("n_best", self.n_best) > self.beam_size:
            raise ValueError(f"n_best ({self.n_best}) cannot be more than beam_size ({self.beam_size}).")
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is more than max_new_tokens ({self.max_new_tokens})."
            )
        if self.beam_size % checks.whole_number("groups", self.groups):
            raise ValueError(f"beam_size ({self.beam_size}) must be a multiple of groups ({self.groups}).")
        if self.adjust is not None and not callable(self.adjust):
            raise TypeError("adjust must be a function: adjust(log_probs) or adjust(log_probs, ids).")
        for text in self.stop:
            checks.text("each of stop", text)
        return self


def _phrases(argument: str, given: Any) -> tuple[str | tuple[int, ...], ...]:
    """Each is text, or a tuple of ids."""
    entries = [] if given is None else [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    phrases: list[Any] = []
    for entry in entries:
        ids = entry if isinstance(entry, Iterable) else [entry]
        phrases.append(
            entry if isinstance(entry, str) else tuple(checks.whole_number(f"an id in {argument}", i, 0) for i in ids)
        )
        if not phrases[-1] or (argument != "stop" and isinstance(entry, str) and entry.isspace()):
            raise ValueError(f"{argument} holds an empty entry.")
    return tuple(phrases)


def token_ids(argument: str, given: Any, speller: Speller) -> tuple[int, ...]:
    """Of one token or several, each an id or its text."""
    found = []
    for token in [] if given is None else [given] if isinstance(given, str | Integral) else given:
        known = speller.token_id(token) if isinstance(token, str) else checks.whole_number(argument, token, 0)
        if known is None:
            raise ValueError(f"{argument}={token!r} is not in the vocabulary.")
        found.append(known)
    return tuple(dict.fromkeys(found))
