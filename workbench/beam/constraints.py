"""The options that change a step's log-probabilities, or judge a path by its text."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.beam.options import Options, Special, Speller
from workbench.beam.selection import check_finite
from workbench.beam.words import Words

Ids = tuple[int, ...]


class Constraints:
    """For one prompt. `context` is the ids before the new ones, and `limit` the most new ones."""

    def __init__(
        self, options: Options, special: Special, speller: Speller, context: Sequence[int], limit: int
    ) -> None:
        self.options, self.special, self.speller = options, special, speller
        self.context, self.limit = tuple(context), limit
        self.banned = [ids for phrase in options.banned for ids in self._spellings(phrase)]
        self.required = list(dict.fromkeys(self._spellings(phrase)[0] for phrase in options.required))
        words = [re.escape(phrase.strip()) for phrase in options.banned if isinstance(phrase, str)]
        self._banned_text = re.compile(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)") if words else None
        self.vetoes = bool(words or self.required)
        self._adjust_takes_ids = options.adjust is not None and _takes_two(options.adjust)
        if any(len(phrase) > limit for phrase in self.required):
            raise ValueError(f"A required phrase has more tokens than the {limit} that can be generated.")

    def _spellings(self, phrase: str | Ids) -> list[Ids]:
        found = [tuple(ids) for ids in self.speller.spellings(phrase) if ids] if isinstance(phrase, str) else [phrase]
        if not found:
            raise ValueError(f"The phrase {phrase!r} has no tokens.")
        return found

    def check_width(self, width: int) -> None:
        if isinstance(self.speller, Words):
            self.speller.check_width(width)
        special = self.special
        forced = [token for token in (special.forced_first, special.forced_last) if token is not None]
        groups: dict[str, Any] = {
            "end": [special.eos],
            "forced": [forced],
            "banned": self.banned,
            "required": self.required,
        }
        for kind, phrases in groups.items():
            for token in (token for phrase in phrases for token in phrase if token >= width):
                raise ValueError(f"The {kind} token {token} is outside the model's vocabulary of 0 to {width - 1}.")

    def forced(self, step: int) -> int | None:
        if step == self.limit - 1 and self.special.forced_last is not None:
            return self.special.forced_last
        return self.special.forced_first if step == 0 else None

    def apply(self, log_probs: np.ndarray, paths: Sequence[Ids], step: int) -> np.ndarray:
        """Changes `log_probs`, which has a row for each path."""
        options = self.options
        if (forced := self.forced(step)) is not None:
            log_probs[:] = -np.inf
            log_probs[:, forced] = 0
            return log_probs
        if options.adjust is not None:
            log_probs = self._adjusted(log_probs, paths, step)
        if step < options.min_new_tokens:
            log_probs[:, self.special.eos] = -np.inf
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size or self.banned:
            for row, path in zip(log_probs, paths, strict=True):
                self._apply_history(row, self.context + path)
        if self.required:
            for row, path in zip(log_probs, paths, strict=True):
                self._apply_deadline(row, path)
        return log_probs

    def _adjusted(self, log_probs: np.ndarray, paths: Sequence[Ids], step: int) -> np.ndarray:
        check_finite(log_probs)  # or else `adjust` would get the blame
        adjust: Any = self.options.adjust
        ids = [np.array(paths, np.int64).reshape(len(paths), step)] * self._adjust_takes_ids
        changed = adjust(log_probs, *ids)
        result = log_probs if changed is None else np.array(changed, log_probs.dtype)
        if result.shape != log_probs.shape:
            raise ValueError(f"adjust was given the shape {list(log_probs.shape)}, but gave {list(result.shape)}.")
        if not (result < np.inf).all():
            raise ValueError(f"adjust gave NaN or +inf at step {step + 1}.")
        return result

    def _apply_history(self, row: np.ndarray, history: Ids) -> None:
        penalty, size = self.options.repetition_penalty, self.options.no_repeat_ngram_size
        if penalty != 1:
            seen = [token for token in set(history) if token < len(row)]
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        if size and len(history) >= size:
            tokens = np.array(history)
            repeats = np.ones(len(tokens) - size + 1, bool)
            for offset in range(size - 1):
                repeats &= tokens[offset : offset + len(repeats)] == tokens[offset - size + 1]
            followers = tokens[size - 1 :][repeats]
            row[followers[followers < len(row)]] = -np.inf
        for *lead, last in self.banned:
            if not lead or history[-len(lead) :] == tuple(lead):
                row[last] = -np.inf

    def _apply_deadline(self, row: np.ndarray, path: Ids) -> None:
        """Near the length limit only a required phrase's own tokens can still complete it."""
        room = self.limit - len(path) - 1 - (self.special.forced_last is not None)
        for phrase in self.required:
            if len(phrase) > room and _matched(path, phrase) < len(phrase):
                kept = row[list(phrase)]
                row[:] = -np.inf
                row[list(phrase)] = kept

    def is_impossible(self, ids: Ids) -> bool:
        """A banned word that other tokens spell, or a path that can no longer hold every required phrase."""
        if self._banned_text is not None and self._banned_text.search(self.speller.decode(ids)):
            return True
        missing = max((len(phrase) - _matched(ids, phrase) for phrase in self.required), default=0)
        room = self.limit - len(ids) - (self.special.forced_last is not None)
        return missing > 0 and (missing > room or ids[-1] in self.special.eos or self.stops(ids))

    def stops(self, ids: Ids) -> bool:
        if not self.options.stop:
            return False
        text = self.speller.decode(ids)
        return any(stop in text for stop in self.options.stop)

    def progress(self, ids: Ids) -> int:
        """The tokens of the required phrases that are complete, and of the one that is furthest along."""
        counts = [(_matched(ids, phrase), len(phrase)) for phrase in self.required]
        return sum(done for done, size in counts if done == size) + max(
            (d for d, size in counts if d < size), default=0
        )

    def advancing_tokens(self, ids: Ids) -> set[int]:
        return {phrase[done] for phrase in self.required if (done := _matched(ids, phrase)) < len(phrase)}


def _matched(ids: Ids, phrase: Ids) -> int:
    """All of `phrase` if it occurs in `ids`, else how much of its start `ids` ends with."""
    if phrase[0] not in ids:
        return 0
    size = len(phrase)
    if any(token == phrase[0] and ids[start : start + size] == phrase for start, token in enumerate(ids)):
        return size
    return next((length for length in range(size - 1, 0, -1) if ids[-length:] == phrase[:length]), 0)


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False
