"""What the optimizer did, and what it chose not to do."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class NodeLabel(NamedTuple):
    name: str
    op_type: str


def operators(nodes: Iterable[NodeLabel]) -> str:
    """Such as "Conv + 2 Add"."""
    counts = Counter(node.op_type for node in nodes)
    return " + ".join(op if count == 1 else f"{count} {op}" for op, count in counts.items()) or "nothing"


@dataclass(frozen=True)
class Rewrite:
    rule: str
    family: str
    before: tuple[NodeLabel, ...]
    after: tuple[NodeLabel, ...]
    multiply_adds_saved: int

    def __repr__(self) -> str:
        return f"{self.rule}: {operators(self.before)} → {operators(self.after)}"


@dataclass(frozen=True)
class Declined:
    rule: str
    nodes: tuple[NodeLabel, ...]
    reason: str

    def __repr__(self) -> str:
        return f"{operators(self.nodes)} stays: {self.reason}"
