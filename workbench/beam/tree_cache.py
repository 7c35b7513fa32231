"""One key-value cache for all of a prompt's beams, in which nothing is copied when beams fork or die.

A path is the set of slots that it may see. A slot that no live path sees is free, and the next token takes it, so the
cache stays about as long as one sequence plus the recent forks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.beam.search import Path
from workbench.models import MASKED
from workbench.runtime.options import Runtime
from workbench.runtime.session import Buffer, Session

SPARE = 0  # the slot that padding writes to and looks at
PREFILL_TOKENS = 512  # of all prompts together, in one run


def token_feeds(
    ids: np.ndarray, positions: np.ndarray, slots: np.ndarray, visible: np.ndarray, heads: int
) -> dict[str, Any]:
    """A decoder's inputs for [prompts, new] tokens. `visible` is [prompts, new, slots]."""
    places = np.empty((len(ids), heads, ids.shape[1], 3), np.int64)
    places[..., 0] = np.arange(len(ids))[:, None, None]
    places[..., 1] = np.arange(heads)[:, None]
    places[..., 2] = slots[:, None]
    return {"ids": ids, "positions": positions, "places": places, "mask": _bias(~visible[:, None])}


def _bias(hidden: np.ndarray) -> np.ndarray:
    return hidden * np.float32(MASKED)


def padded(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """An encoder's inputs."""
    mask = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = [token for row in rows for token in row]
    return {"ids": ids, "mask": mask.astype(np.int64)}


def _whole_vectors(slots: int) -> int:
    return -(-slots // 16) * 16


class TreeDecoder:
    """Several prompts in one run, each with `width` beams. `sources` is the encoder's outputs and mask, if any."""

    def __init__(
        self,
        session: Session,
        cache_shapes: list[tuple[int, int]],
        contexts: Sequence[Sequence[int]],
        width: int,
        sources: tuple[dict[str, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._session, self._binding, self._contexts, self._width = session, session.binding(), contexts, width
        self._runtime: Runtime = session.runtime
        self._heads = cache_shapes[0][0]
        self._next_position = np.array([len(context) for context in contexts])
        slots = _whole_vectors(self._next_position.max() + 4 * width + 8)
        self._slot_positions = np.tile(np.arange(slots) - 1, (len(contexts), 1))
        arrays = sources[0] if sources else {}
        self._source_mask: np.ndarray | None = sources[1] if sources else None
        self._sources = {name: Buffer(array, self._runtime) for name, array in arrays.items()}
        shapes = [(len(contexts), heads, slots, size) for heads, size in cache_shapes]
        self._caches = [Buffer(np.zeros(shape, np.float32), self._runtime) for shape in shapes]
        self._bind()

    def _bind(self) -> None:
        self._binding.feed(self._sources | {f"cache_{index}": cache for index, cache in enumerate(self._caches)})
        self._binding.write_to({f"updated_{index}": cache for index, cache in enumerate(self._caches)})

    def start(self) -> list[np.ndarray]:
        """The prompts are aligned at their ends, and run a stretch at a time. Token i takes slot i + 1."""
        count, longest = len(self._contexts), self._next_position.max()
        positions = np.arange(longest) - (longest - self._next_position)[:, None]  # negative for padding
        ids = np.zeros_like(positions)
        ids[positions >= 0] = [token for context in self._contexts for token in context]
        slots, every = np.maximum(positions + 1, SPARE), np.arange(self._slot_positions.shape[1])
        for part in np.array_split(np.arange(longest), -(-longest // max(16, PREFILL_TOKENS // count))):
            own = slots[:, part, None]
            visible = (every <= own) & ((every != SPARE) | (own == SPARE))
            lasts = np.arange(1, count + 1) * len(part) - 1
            wanted = lasts if part[-1] == longest - 1 else lasts[:1]
            log_probs = self._run(ids[:, part], np.maximum(positions[:, part], 0), slots[:, part], visible, wanted)
        self._visible = visible[:, -1:]
        return list(log_probs[:, None])

    def advance(self, paths: Sequence[Sequence[Path]]) -> list[np.ndarray]:
        if not all(paths):
            self._keep(np.array([bool(each) for each in paths]))
            paths = [each for each in paths if each]
        counts = np.array([len(each) for each in paths])
        real = np.arange(self._width) < counts[:, None]  # [prompts, width]
        ids, parents = np.zeros((2, *real.shape), np.int64)
        ids[real], parents[real] = zip(*[(path.ids[-1], path.row) for each in paths for path in each], strict=True)
        prompts = np.arange(len(paths))[:, None]
        visible = self._visible[prompts, parents] & real[..., None]
        used = visible.any(axis=1)
        used[:, SPARE] = True
        if (missing := (used.sum(axis=1) + self._width).max() - used.shape[1]) > 0:
            more = _whole_vectors(max(missing, used.shape[1] // 8, 2 * self._width))
            visible, used = _lengthened(visible, more, 2), _lengthened(used, more, 1)
            self._grow(more)
        slots = np.argsort(used, axis=1, kind="stable")[:, : self._width] * real  # the first free ones
        visible[prompts, np.arange(self._width), slots] = True
        positions = np.repeat(self._next_position[:, None], self._width, axis=1)
        self._slot_positions[prompts, slots] = positions
        self._visible, self._next_position = visible, self._next_position + 1
        return np.split(self._run(ids, positions, slots, visible, np.flatnonzero(real)), np.cumsum(counts[:-1]))

    def _run(
        self, ids: np.ndarray, positions: np.ndarray, slots: np.ndarray, visible: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        feeds = token_feeds(ids, positions, slots, visible, self._heads) | {"wanted": wanted}
        if "slot_positions" in self._session.inputs:
            feeds["slot_positions"] = self._slot_positions
        if self._source_mask is not None:
            feeds["source_mask"] = np.repeat(_bias(self._source_mask == 0)[:, None, None], ids.shape[1], axis=2)
        self._binding.feed({name: np.ascontiguousarray(array) for name, array in feeds.items()})
        return self._binding.run(["log_probs"])[0]

    def _grow(self, more: int) -> None:
        self._slot_positions = _lengthened(self._slot_positions, more, 1)
        self._replace_caches(lambda cache: _lengthened(cache, more, 2))

    def _keep(self, live: np.ndarray) -> None:
        """Finished prompts leave the batch."""
        self._visible, self._slot_positions = self._visible[live], self._slot_positions[live]
        self._next_position = self._next_position[live]
        self._source_mask = None if self._source_mask is None else self._source_mask[live]
        self._sources = {name: Buffer(source.read()[live], self._runtime) for name, source in self._sources.items()}
        self._replace_caches(lambda cache: cache[live])

    def _replace_caches(self, change: Any) -> None:
        self._binding = self._session.binding()  # lets each old cache go as its successor comes
        for index, cache in enumerate(self._caches):
            self._caches[index] = Buffer(change(cache.read()), self._runtime)
        self._bind()


def _lengthened(array: np.ndarray, more: int, axis: int) -> np.ndarray:
    shape = (*array.shape[:axis], more, *array.shape[axis + 1 :])
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis)
