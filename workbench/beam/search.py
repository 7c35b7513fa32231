"""Beam search. It knows no model: it is given log-probabilities, and says which paths go on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from workbench.beam.constraints import Constraints, Ids
from workbench.beam.options import MAX_SCORES
from workbench.beam.results import Beams, Hypothesis, Node, Trace
from workbench.beam.selection import NotFinite, best_in_rows


class Path(NamedTuple):
    ids: Ids
    log_prob: float
    node: int  # in the trace; −1 is the root
    row: int  # of its parent, in the last log-probabilities


class Candidate(NamedTuple):
    log_prob: float
    parent: int  # among the group's live paths
    token: int
    own_log_prob: float


@dataclass
class Group:
    """A beam of its own. There is one, unless the search is for diverse results."""

    live: list[Path]
    ended: list[tuple[float, Path]] = field(default_factory=list)  # with scores, best first


class Search:
    """For one prompt. Give `advance` a row of log-probabilities for each of `paths`, until there are none."""

    def __init__(self, constraints: Constraints) -> None:
        self.constraints, self.options = constraints, constraints.options
        self.size = self.options.beam_size // self.options.groups
        self.paths = [Path((), 0.0, -1, 0)]
        self._groups = [Group(self.paths) for _ in range(self.options.groups)]
        self._nodes: list[Node] = []
        self._step = 0

    def advance(self, log_probs: np.ndarray) -> None:
        """May change `log_probs`."""
        if self._step == 0:
            self._check_width(log_probs.shape[1])
        try:
            self._choose(self.constraints.apply(log_probs, [path.ids for path in self.paths], self._step))
        except NotFinite:
            raise ValueError(f"The model gave NaN or +inf at step {self._step + 1}.") from None
        self.paths = [path for group in self._groups for path in group.live]
        self._step += 1

    def _choose(self, log_probs: np.ndarray) -> None:
        taken: Counter[int] = Counter()  # by the earlier groups, in this step
        first_row = 0
        for group in (group for group in self._groups if group.live):
            rows = log_probs[first_row : first_row + len(group.live)]
            next_row = first_row + len(rows) * (self._step > 0)  # at the start, all groups share one row
            if taken and self.constraints.forced(self._step) is None:
                rows = rows.copy()
                rows[:, list(taken)] -= self.options.diversity_penalty * np.array(list(taken.values()))
            self._extend(group, self._candidates(group.live, rows), first_row)
            taken.update(path.ids[-1] for path in group.live if len(self._groups) > 1)
            if self._is_settled(group):
                group.live = []
            first_row = next_row

    def _check_width(self, width: int) -> None:
        self.constraints.check_width(width)
        if min(self.options.beam_size, width ** min(self.constraints.limit - 1, 20)) * width > MAX_SCORES:
            raise ValueError(f"beam_size × vocabulary is over the limit of {MAX_SCORES:,}. Use a smaller beam.")

    def _candidates(self, live: list[Path], rows: np.ndarray) -> list[Candidate]:
        """Best first. Overall, there are enough for a full beam even if every path ends."""
        constraints, totals = self.constraints, np.array([path.log_prob for path in live])
        overall = self.options.candidates == "overall"
        count = self.size * max(2, 1 + len(constraints.special.eos)) if overall else self.size
        cleared: set[tuple[int, int]] = set()
        while True:
            parents, tokens = best_in_rows(rows, count, totals if overall else None)
            pairs = list(zip(parents.tolist(), tokens.tolist(), strict=True))
            if not constraints.vetoes:
                break
            if constraints.required:  # each path also offers what brings it nearer, and its own best token
                for parent, path in enumerate(live):
                    offers = {*constraints.advancing_tokens(path.ids), int(rows[parent].argmax())}
                    pairs += [(parent, token) for token in offers if rows[parent, token] > -np.inf]
                pairs = list(dict.fromkeys(pairs))
            vetoed = [
                (p, t) for p, t in pairs if (p, t) not in cleared and constraints.is_impossible((*live[p].ids, t))
            ]
            if not vetoed:
                break
            cleared.update(pairs)
            for parent, token in vetoed:
                rows[parent, token] = -np.inf
        own = rows[tuple(zip(*pairs, strict=True))].tolist() if pairs else []
        found = [Candidate(live[p].log_prob + value, p, t, value) for (p, t), value in zip(pairs, own, strict=True)]
        return sorted(found, key=lambda candidate: (-candidate.log_prob, candidate.parent, candidate.token))

    def _extend(self, group: Group, candidates: list[Candidate], first_row: int) -> None:
        constraints, live, size = self.constraints, group.live, self.size
        is_last, eos = self._step + 1 == constraints.limit, constraints.special.eos
        if constraints.required:
            candidates = self._by_turns(candidates, live)
        ends_in_top_only = self.options.candidates == "overall"
        group.live, open_count = [], 0
        for rank, (log_prob, parent, token, own) in enumerate(candidates):
            if open_count >= 2 * size and token not in eos and not self.options.stop:
                continue  # far from the beam: not worth a place in the trace
            path = Path((*live[parent].ids, token), log_prob, len(self._nodes), first_row + parent)
            finishes = constraints.forced(self._step) is None and (token in eos or constraints.stops(path.ids))
            if finishes or is_last:
                counts = rank < size if ends_in_top_only else finishes or open_count < size
                status = "pruned" if not counts else "finished" if finishes else "cut"
            else:
                status = "kept" if open_count < size else "pruned"
            open_count += not finishes
            self._nodes.append(Node(self._step + 1, live[parent].node, token, own, log_prob, status))
            if status == "kept":
                group.live.append(path)
            elif status != "pruned":
                group.ended.append((self._score(log_prob, self._step + 1), path))
        group.ended.sort(key=lambda entry: -entry[0])
        del group.ended[size:]

    def _by_turns(self, candidates: list[Candidate], live: list[Path]) -> list[Candidate]:
        """Each degree of progress with the required phrases gets its share of the beam, the furthest first."""
        turns: Counter[int] = Counter()
        keys = {}
        for candidate in candidates:
            progress = self.constraints.progress((*live[candidate.parent].ids, candidate.token))
            keys[candidate] = (turns[progress], -progress)
            turns[progress] += 1
        return sorted(candidates, key=keys.__getitem__)

    def _score(self, log_prob: float, length: int) -> float:
        return log_prob / length**self.options.length_penalty

    def _is_settled(self, group: Group) -> bool:
        options, overall = self.options, self.options.candidates == "overall"
        needed = self.size if overall else min(self.size, options.n_best or self.size)
        if not group.live or len(group.ended) < needed:
            return not group.live
        best, length = max(path.log_prob for path in group.live), self._step + 1
        if overall:  # as transformers decides it
            if options.early_stopping is True or self.size == 1:
                return True
            hopes_for_length = options.early_stopping == "never" and options.length_penalty > 0
            return self._score(best, self.constraints.limit if hopes_for_length else length) <= group.ended[-1][0]
        if options.adjust is not None:  # it may hand out bonuses, so any path could still win
            return False
        reachable = max(self._score(best, final) for final in (length + 1, self.constraints.limit))
        return reachable <= group.ended[needed - 1][0]

    def result(self) -> Beams:
        speller, eos = self.constraints.speller, self.constraints.special.eos
        trace = Trace(self._nodes, speller)
        best: dict[Ids, tuple[float, Path]] = {}
        for score, path in sorted((entry for group in self._groups for entry in group.ended), key=lambda e: -e[0]):
            best.setdefault(path.ids, (score, path))
        found = []
        for score, (ids, log_prob, node, _) in list(best.values())[: self.options.n_best]:
            text = speller.decode(ids[:-1] if ids[-1] in eos else ids)
            each = [self._nodes[index].log_prob for index in trace.lineage(node)]
            finished = self._nodes[node].status == "finished"
            found.append(Hypothesis(text, speller.tokens(ids), list(ids), score, log_prob, each, finished))
            trace.results.append(node)
        return Beams(found, trace)


class Decoder(Protocol):
    """A model at work on some prompts. Both calls give an array of [paths, vocabulary] for each prompt still live."""

    def start(self) -> Sequence[np.ndarray]: ...

    def advance(self, paths: Sequence[Sequence[Path]]) -> Sequence[np.ndarray]:
        """`paths` has an entry for each array that the last call gave, which is empty if that prompt is done."""


def steps(searches: list[Search], decoder: Decoder) -> Iterator[int]:
    """Runs the searches to their end. After each step it gives the number that took part."""
    live, log_probs = searches, decoder.start()
    while True:
        for search, rows in zip(live, log_probs, strict=True):
            search.advance(rows)
        yield len(live)
        if not any(search.paths for search in live):
            return
        del log_probs, rows  # they are the largest arrays of a step
        log_probs = decoder.advance([search.paths for search in live])
        live = [search for search in live if search.paths]
