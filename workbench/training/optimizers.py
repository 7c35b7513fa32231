"""AdamW, SGD and the learning rate's schedule."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from workbench.runtime import checks


@dataclass(frozen=True)
class AdamW:
    """As in ONNX Runtime's training package: ε is added to the uncorrected √v, and decay follows the update."""

    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-6
    weight_decay: float = 0.0
    moments = 2
    kernel = "adamw"

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay"):
            object.__setattr__(self, name, checks.real_number(name, getattr(self, name), 0))
        object.__setattr__(self, "epsilon", checks.real_number("epsilon", self.epsilon, 1e-30))
        object.__setattr__(self, "betas", tuple(checks.real_number("each of betas", beta, 0, 1) for beta in self.betas))
        if len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas}.")

    def numbers(self, rate: float, step: int, clip: float) -> list[float]:
        b1, b2 = self.betas
        corrected = rate * math.sqrt(1 - b2**step) / (1 - b1**step)
        return [clip, b1, 1 - b1, b2, 1 - b2, corrected, self.epsilon, 1 - rate * self.weight_decay]

    def update(self, g: Any, numbers: list[Any], weights: Any, gradients: Any, *moments: Any) -> list[Any]:
        """The next weights and moments, as graph nodes."""
        clip, keep1, take1, keep2, take2, step, epsilon, decay = numbers
        gradients = g.Mul(gradients, clip)
        m = g.Add(g.Mul(moments[0], keep1), g.Mul(gradients, take1))
        v = g.Add(g.Mul(moments[1], keep2), g.Mul(g.Mul(gradients, gradients), take2))
        return [g.Mul(g.Sub(weights, g.Div(g.Mul(m, step), g.Add(g.Sqrt(v), epsilon))), decay), m, v]


@dataclass(frozen=True)
class SGD:
    """As in PyTorch: v = momentum · v + gradient, then a step along v."""

    learning_rate: float = 1e-3
    momentum: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "learning_rate", checks.real_number("learning_rate", self.learning_rate, 0))
        object.__setattr__(self, "momentum", checks.real_number("momentum", self.momentum, 0, 1))

    @property
    def moments(self) -> int:
        return int(self.momentum > 0)

    @property
    def kernel(self) -> str:
        return "sgd_with_momentum" if self.momentum else "sgd"

    def numbers(self, rate: float, step: int, clip: float) -> list[float]:
        return [clip, self.momentum, rate]

    def update(self, g: Any, numbers: list[Any], weights: Any, gradients: Any, *moments: Any) -> list[Any]:
        clip, momentum, step = numbers
        velocity = g.Mul(gradients, clip)
        velocity = g.Add(g.Mul(moments[0], momentum), velocity) if moments else velocity
        return [g.Sub(weights, g.Mul(velocity, step)), *[velocity] * len(moments)]


Optimizer = AdamW | SGD
OPTIMIZERS: dict[str, Any] = {"AdamW": AdamW, "SGD": SGD}


class LinearSchedule(NamedTuple):
    warmup_steps: int
    total_steps: int
    initial_learning_rate: float

    @classmethod
    def checked(cls, warmup_steps: Any, total_steps: Any, initial_learning_rate: Any) -> Self:
        warmup = checks.whole_number("warmup_steps", warmup_steps, 0)
        total = checks.whole_number("total_steps", total_steps, max(warmup, 1))
        return cls(warmup, total, checks.real_number("initial_learning_rate", initial_learning_rate, 0))

    def rate(self, step: int) -> float:
        warmup, total, peak = self
        return peak * (step / warmup if step < warmup else max(0, (total - step) / max(1, total - warmup)))
