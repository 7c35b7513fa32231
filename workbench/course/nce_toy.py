"""A distribution small enough to know exactly, and a model of it that trains in a blink."""

from typing import Any, NamedTuple

import numpy as np

from workbench.beam.selection import log_softmax
from workbench.nce.loss import nce_loss
from workbench.nce.samplers import AliasSampler, LogUniformSampler, UniformSampler

SAMPLERS = ("uniform", "log-uniform", "the data's")


class Run(NamedTuple):
    steps: list[int]
    sampled_loss: list[float]
    softmax_loss: list[float]
    scores: np.ndarray  # [contexts, classes]: the raw z


class Toy:
    """`truth` is P(class | context): Zipf's law, which each context bends in its own way."""

    def __init__(self, contexts: int = 4, classes: int = 1000, seed: int = 0) -> None:
        weights = (
            np.exp(np.random.default_rng(seed).standard_normal((contexts, classes))) / np.arange(1, classes + 1) ** 1.2
        )
        self.truth = weights / weights.sum(axis=1, keepdims=True)
        self.frequencies = self.truth.mean(axis=0)
        self.entropy = self.loss(np.log(self.truth))
        built = UniformSampler(classes), LogUniformSampler(classes), AliasSampler(self.frequencies)
        self.samplers: dict[str, Any] = dict(zip(SAMPLERS, built, strict=True))

    def loss(self, scores: np.ndarray) -> float:
        """The expected softmax loss, which needs no sample."""
        return float(-(self.truth * log_softmax(scores)).sum(axis=1).mean())

    def train(
        self, k: int, sampler: str = "uniform", objective: str = "nce", steps: int = 160, batch: int = 128
    ) -> Run:
        """With AdaGrad, on one-hot contexts: so the weights are a table of scores."""
        random, (contexts, classes) = np.random.default_rng(0), self.truth.shape
        # NCE starts with too little probability. From an even share, its main work would be to push rare classes down.
        weight = np.full((classes, contexts), 0.0 if objective == "negative_sampling" else -np.log(classes) - 2)
        seen, labels = np.divmod(AliasSampler(self.truth.ravel()).sample((steps, batch), random), classes)
        squares, costs, run = np.ones_like(weight), [], Run([], [], [], weight.T)
        for step in range(steps):
            out = nce_loss(
                np.eye(contexts)[seen[step]],
                labels[step],
                weight,
                None,
                self.samplers[sampler],
                k,
                objective=objective,
                seed=random,
            )
            costs.append(out.cost.mean())
            if step % 4 == 0:
                run.steps.append(step)
                run.sampled_loss.append(float(np.mean(costs[-4:])))
                run.softmax_loss.append(self.loss(-np.logaddexp(0, -weight.T) if objective == "paddle" else weight.T))
            gradient = out.gradients().weight
            squares += gradient**2
            weight -= 0.7 * gradient / np.sqrt(squares)
        return run
