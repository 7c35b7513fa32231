"""Arithmetic on sizes that may be unknown until run time.

A size is an int, or a product of symbols written as a string: "s0", "12*s0*s1". Equal strings are equal sizes.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

Size = int | str
Shape = tuple[Size, ...]


def _factors(size: Size) -> tuple[int, list[str]]:
    if isinstance(size, int):
        return size, []
    parts = size.split("*")
    return (int(parts[0]), parts[1:]) if parts[0].isdigit() else (1, parts)


def _joined(number: int, symbols: list[str]) -> Size:
    if not symbols or number == 0:
        return number
    return "*".join(([] if number == 1 else [str(number)]) + sorted(symbols))


def product(sizes: Iterable[Size]) -> Size:
    """Of sizes that are not negative."""
    factored = [_factors(size) for size in sizes]
    return _joined(math.prod(number for number, _ in factored), [s for _, symbols in factored for s in symbols])


def quotient(total: Size, part: Size) -> Size | None:
    """total / part, if that is exact whatever the symbols are."""
    (number, symbols), (divisor, removed) = _factors(total), _factors(part)
    if divisor <= 0 or number % divisor or any(removed.count(s) > symbols.count(s) for s in removed):
        return None
    for symbol in removed:
        symbols.remove(symbol)
    return _joined(number // divisor, symbols)


def smallest_count(shape: Iterable[Size]) -> int:
    """The number of elements when every symbol is 1."""
    return math.prod(_factors(size)[0] for size in shape)


def is_static(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


class Symbols:
    """Names unknown sizes. The same key always gets the same name."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._absorbs: dict[Size, set[Size]] = {}  # size -> sizes that it stays itself when broadcast with

    def __getitem__(self, key: Hashable) -> str:
        return self._names.setdefault(key, f"s{len(self._names)}")

    def capped(self, size: str, limit: int) -> str:
        """min(size, limit), as when a table of positions is sliced to a text's length."""
        name = self["min", size, limit]
        if limit > 1:
            self._absorbs.setdefault(size, set()).add(name)
        return name

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes))
        result: list[Size] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                if size != 1 and size != result[axis]:
                    result[axis] = size if result[axis] == 1 else self._broadcast_pair(result[axis], size)
        return tuple(result)

    def _broadcast_pair(self, first: Size, second: Size) -> Size:
        for one, other in ((first, second), (second, first)):
            if isinstance(one, int) or other in self._absorbs.get(one, ()):
                return one
        name = self["broadcast", frozenset((first, second))]
        self._absorbs.setdefault(name, set()).update((first, second))
        return name
