"""A progress bar for work that turns out to take more than a second."""

import os
import threading
import time
from typing import Any, Self

QUIET_SECONDS = 1.0


class Progress:
    """Quick jobs never import tqdm. The bar goes when the work ends."""

    def __init__(self, unit: str, total: int | None = None) -> None:
        self._unit, self._total, self._done = unit, total, 0
        self._started = time.monotonic()
        self._bar: Any = None
        self._lock = threading.Lock()

    def advance(self, count: int = 1, **figures: str) -> None:
        with self._lock:
            self._advance(count, figures)

    def _advance(self, count: int, figures: dict[str, str]) -> None:
        self._done += count
        if self._bar is not None:
            if figures:
                self._bar.set_postfix(figures, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._started > QUIET_SECONDS:
            from tqdm.auto import tqdm

            is_off = bool(os.environ.get("TQDM_DISABLE"))  # tqdm's notebook bar does not look at this itself
            self._bar = tqdm(total=self._total, initial=self._done, unit=f" {self._unit}", leave=False, disable=is_off)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
