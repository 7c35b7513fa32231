"""wb.NCE: a loss for TrainingSession whose step costs the same for any number of classes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.nce.loss import OBJECTIVES, class_gradients, log_noise, with_negatives
from workbench.nce.samplers import MAX_CLASSES, check_sampler
from workbench.runtime import checks
from workbench.training.backward import Backward, Value
from workbench.training.contents import Arrays
from workbench.training.losses import IGNORED_LABEL, cross_entropy, labels_input, mean_over_labels
from workbench.training.network import Network, common_type
from workbench.training.programs import Step
from workbench.training.state import State

WEIGHT, BIAS = "nce.weight", "nce.bias"
MAX_WEIGHTS = 2**31


@dataclass(frozen=True)
class NCE:
    """The model's first output is a vector for each label. The session adds nce.weight and nce.bias."""

    classes: int
    sampler: Any = None
    num_negatives: int = 10
    objective: str = "nce"

    def __post_init__(self) -> None:
        checks.whole_number("classes", self.classes, most=MAX_CLASSES)
        checks.whole_number("num_negatives", self.num_negatives)
        checks.one_of("objective", self.objective, OBJECTIVES)
        object.__setattr__(self, "sampler", check_sampler(self.sampler, self.classes))

    def attach(self, network: Network, random: np.random.Generator) -> "OutputLayer":
        return OutputLayer(self, network, random)


class OutputLayer:
    """The graph sees only the sampled classes' rows. Their gradients are summed on the host."""

    def __init__(self, loss: NCE, network: Network, random: np.random.Generator) -> None:
        shape = (
            Backward(network.model).facts[network.model.graph.outputs[0]].shape or network.model.graph.outputs[0].shape
        )
        if shape is None or len(shape) < 2 or not isinstance(width := shape[-1], int):
            raise ValueError("For wb.NCE, the model's first output must be [batch, ..., width], with a fixed width.")
        if loss.classes * width > MAX_WEIGHTS:
            raise ValueError(f"classes × width is over the limit of {MAX_WEIGHTS:,} weights.")
        if WEIGHT in network.weights:
            raise ValueError(
                f"The model already has the output layer {WEIGHT!r}. Train the original, from a checkpoint."
            )
        self._loss, self._width, dtype = loss, width, common_type(network.weights)
        self.names, self.ranges = [WEIGHT, BIAS], {"labels": (loss.classes, IGNORED_LABEL)}
        self.drawn, self.wanted = ["nce.rows", "nce.biases", "nce.log_noise"], ["nce.biases"]
        network.weights[WEIGHT] = random.standard_normal((loss.classes, width), dtype) * (0.1 / math.sqrt(width))
        # With this bias the model starts normalized, which NCE's objective asks of it.
        start = 0 if loss.objective == "negative_sampling" else -math.log(loss.classes)
        network.weights[BIAS] = np.full(loss.classes, start, dtype)

    def _log_odds(self, g: Backward, z: Value) -> Value:
        return g.Neg(g.Softplus(g.Neg(z))) if self._loss.objective == "paddle" else z

    def sampled_loss(self, g: Backward, hidden: Value) -> list[Value]:
        """The loss, and the hidden vectors that the rows' gradients are made from."""
        labels, scored = g.Reshape(labels_input(g, np.int64, hidden, -1), [-1]), 1 + self._loss.num_negatives
        shapes = [["rows", scored, self._width], ["rows", scored], ["rows", scored]]
        rows, biases, noise = (
            g.input(name, g.float_type, shape) for name, shape in zip(self.drawn, shapes, strict=True)
        )
        hidden = g.Reshape(hidden, g.join(g.Shape(labels), [self._width]))
        z = g.Add(g.Squeeze(g.MatMul(rows, g.Unsqueeze(hidden, [2])), [2]), biases)
        signs = np.array([-1] + [1] * (scored - 1), g.float_type)
        costs = g.total(g.Softplus(g.Mul(g.Sub(self._log_odds(g, z), noise), signs)), [1], keep=False)
        counted = g.real(g.Not(g.Equal(labels, IGNORED_LABEL)))
        return [mean_over_labels(g, g.total(g.Mul(costs, counted), None, keep=False), labels), hidden]

    def full_loss(self, g: Backward, hidden: Value) -> list[Value]:
        labels, classes = labels_input(g, np.int64, hidden, -1), self._loss.classes
        weight, bias = g.input(WEIGHT, g.float_type, [classes, self._width]), g.input(BIAS, g.float_type, [classes])
        logits = self._log_odds(g, g.Gemm(g.Flatten(hidden, axis=-1), weight, bias, transB=1))
        return [cross_entropy(g, logits, g.Reshape(labels, [-1]), 2, 1)]

    def add_logits(self, g: Backward, arrays: Arrays) -> None:
        """For export: the scores of all classes become the first output."""
        hidden, g.float_type = g.graph.outputs.pop(0), arrays[BIAS].dtype
        if hidden.name == "logits":
            g.free_name(hidden)
        z = g.Add(g.MatMul(hidden, g.constant(arrays[WEIGHT].T, WEIGHT)), g.constant(arrays[BIAS], BIAS))
        shape = None if hidden.shape is None else [*hidden.shape[:-1], self._loss.classes]
        g.output(self._log_odds(g, z), "logits", g.float_type, shape)
        g.graph.outputs.insert(0, g.graph.outputs.pop())

    def step(self, step: Step, state: State, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        loss, labels = self._loss, feeds["labels"].reshape(-1, 1)
        ids = with_negatives(np.maximum(labels, 0), None, loss.sampler, loss.num_negatives, loss.classes, state.random)
        noise = np.maximum(log_noise(loss.objective, loss.sampler, ids, 1, state.dtype), -1e4)
        layer = state.rows.weights.read()
        layer = layer if len(layer) == 2 else state.read()  # part of it is frozen
        drawn = dict(zip(self.drawn, (layer[WEIGHT].take(ids, axis=0), layer[BIAS][ids], noise), strict=True))
        *results, hidden, d_logits = step.run(feeds | drawn)
        counted = labels[:, 0] != IGNORED_LABEL
        rows, weight, bias = class_gradients(d_logits[counted], ids[counted], hidden[counted])
        state.rows.add(rows, {WEIGHT: weight, BIAS: bias})
        return results
