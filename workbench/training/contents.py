"""What a checkpoint holds, whatever its format."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from workbench.training.optimizers import OPTIMIZERS, LinearSchedule, Optimizer

Arrays = dict[str, np.ndarray]


@dataclass
class Progress:
    """What a run needs, besides its parameters, to go on exactly as it would have."""

    settings: dict[str, Any]  # step and learning_rate; if known, optimizer, schedule and random
    moments: list[Arrays] = field(default_factory=list)
    gradients: Arrays = field(default_factory=dict)  # summed, but not yet applied

    def optimizer(self) -> Optimizer | None:
        if "optimizer" not in self.settings:
            return None
        kind, settings = self.settings["optimizer"]
        return OPTIMIZERS[kind](**settings)

    def schedule(self) -> LinearSchedule | None:
        return LinearSchedule.checked(*self.settings["schedule"]) if self.settings.get("schedule") else None

    def restore_random(self, random: np.random.Generator) -> None:
        random.bit_generator.state = self.settings.get("random") or random.bit_generator.state


class Contents(Protocol):
    """Where a checkpoint's arrays live: in a file's copy, or in a session's buffers."""

    trainable: list[str]

    def read(self) -> Arrays: ...
    def write(self, arrays: Arrays) -> None: ...
    def progress(self) -> Progress | None: ...


@dataclass
class Stored:
    arrays: Arrays
    trainable: list[str]
    saved_progress: Progress | None = None

    def read(self) -> Arrays:
        return self.arrays

    def write(self, arrays: Arrays) -> None:
        self.arrays |= arrays

    def progress(self) -> Progress | None:
        return self.saved_progress
