"""What a search gives: its best sequences, and the tree of all that it considered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.beam.options import Speller


@dataclass(frozen=True)
class Hypothesis:
    """New tokens only. `score` is log_prob / len(ids) ** length_penalty."""

    text: str
    tokens: list[str]
    ids: list[int]
    score: float
    log_prob: float
    token_log_probs: list[float]
    finished: bool

    def __repr__(self) -> str:
        return f"{self.score:z8.3f}  {self.text!r}{'' if self.finished else ' …'}"


class Node(NamedTuple):
    step: int
    parent: int  # an index among the nodes; −1 is the prompt
    token: int
    log_prob: float
    total: float
    status: str  # "kept", "pruned", "finished", or "cut" by the length limit


class Trace:
    """`nodes` holds each step's leading candidates, in rank order, and `results` the nodes that were returned."""

    def __init__(self, nodes: list[Node], speller: Speller) -> None:
        self.nodes = nodes
        self.results: list[int] = []
        ids = list({node.token for node in nodes})
        self.tokens = dict(zip(ids, speller.tokens(ids), strict=True))

    @property
    def steps(self) -> int:
        return self.nodes[-1].step if self.nodes else 0

    def lineage(self, index: int) -> list[int]:
        """The nodes from the first step to this one."""
        chain = []
        while index >= 0:
            chain.append(index)
            index = self.nodes[index].parent
        return chain[::-1]

    def to_frame(self) -> Any:
        import pandas as pd

        frame = pd.DataFrame(self.nodes, columns=Node._fields).rename(columns={"token": "id"})
        return frame.assign(token=frame["id"].map(self.tokens))

    def __repr__(self) -> str:
        return f"Trace of {len(self.nodes):,} candidates in {self.steps} steps"

    def _repr_html_(self) -> str:
        from workbench import views

        return views.draw_tree(self)._repr_html_()


class Beams(Sequence[Hypothesis]):
    """The n best sequences, best first."""

    def __init__(self, hypotheses: list[Hypothesis], trace: Trace) -> None:
        self._hypotheses, self.trace = hypotheses, trace

    def __getitem__(self, index: Any) -> Any:
        return self._hypotheses[index]

    def __len__(self) -> int:
        return len(self._hypotheses)

    def rows(self) -> list[list[Any]]:
        return [[each.text, each.score, each.log_prob, len(each.ids), each.finished] for each in self]

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.rows(), columns=COLUMNS)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "No sequence is possible."

    def _repr_html_(self) -> str:
        from workbench.views.picture import html_table

        return html_table(COLUMNS, self.rows()) if self else repr(self)


COLUMNS = ["text", "score", "log_prob", "length", "finished"]
