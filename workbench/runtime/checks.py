"""Argument checks with messages that name the argument."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np


def near_matches(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests spellings from `known`, or nothing."""
    matches = difflib.get_close_matches(str(name), list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def known_options(given: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in given if name not in known):
        raise TypeError(f"Unknown option {name!r}.{near_matches(name, known)} The options are {', '.join(known)}.")


def one_of(argument: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def whole_number(argument: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least:,}, not {value:,}.")
    if most is not None and int(value) > most:
        raise ValueError(f"{argument} must be at most {most:,}, not {value:,}.")
    return int(value)


def real_number(argument: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, not {value}.")
    if float(value) < least:
        raise ValueError(f"{argument} must be at least {least:g}, not {value}.")
    if float(value) >= below:
        raise ValueError(f"{argument} must be below {below:g}, not {value}.")
    return float(value)


def seed(value: Any) -> np.random.Generator:
    """From None, a whole number or a NumPy Generator."""
    return np.random.default_rng(
        value if value is None or isinstance(value, np.random.Generator) else whole_number("seed", value, 0)
    )


def text(argument: str, value: Any) -> str:
    """`value`, if it is a string that UTF-8 can hold."""
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, not {value!r:.60} ({type(value).__name__}).")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{argument} has a lone surrogate at character {error.start}, so it is not valid Unicode. "
                "Read the text again with its right encoding."
            ) from None
    return value


def names(argument: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several."""
    return tuple(text(f"each of {argument}", name) for name in ([given] if isinstance(given, str) else given))


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short if there are many."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
