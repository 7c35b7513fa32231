"""The optimizers' updates as single passes over flat buffers. They are tested against the graphs in optimizers.py."""

from typing import Any

import numpy as np

from workbench.runtime.compiled import compiled

_TINY = np.float32(1e-30)  # a moment that decays past this would go subnormal, which is slow


@compiled
def squared_norm(values: Any) -> float:
    total = 0.0
    for index in range(len(values)):
        total += np.float64(values[index]) ** 2
    return total


@compiled
def adamw(weights: Any, gradients: Any, first: Any, second: Any, numbers: Any) -> None:
    clip, keep1, take1, keep2, take2, step, epsilon, decay = numbers
    for index in range(len(weights)):
        gradient = gradients[index] * clip
        m = keep1 * first[index] + take1 * gradient
        v = keep2 * second[index] + take2 * gradient * gradient
        first[index], second[index] = m * np.float32(abs(m) > _TINY), v * np.float32(v > _TINY)
        weights[index] = (weights[index] - step * m / (np.sqrt(v) + epsilon)) * decay


@compiled
def sgd(weights: Any, gradients: Any, numbers: Any) -> None:
    clip, _, step = numbers
    for index in range(len(weights)):
        weights[index] -= step * clip * gradients[index]


@compiled
def sgd_with_momentum(weights: Any, gradients: Any, velocity: Any, numbers: Any) -> None:
    clip, momentum, step = numbers
    for index in range(len(weights)):
        v = momentum * velocity[index] + clip * gradients[index]
        velocity[index] = v * np.float32(abs(v) > _TINY)
        weights[index] -= step * v
