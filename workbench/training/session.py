"""TrainingSession: the calls of ONNX Runtime's training package, on stock ONNX Runtime."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from workbench.models.onnx_reader import OnnxFile
from workbench.models.onnx_writer import to_proto
from workbench.models.source import open_source
from workbench.runtime import checks
from workbench.runtime.files import PathLike
from workbench.runtime.options import Runtime
from workbench.training import fitting
from workbench.training.checkpoint import Checkpoint, checked_numbers
from workbench.training.feeds import arranged
from workbench.training.losses import add_loss
from workbench.training.optimizers import AdamW, LinearSchedule, Optimizer
from workbench.training.programs import Evaluation, Step
from workbench.training.state import State
from workbench.training.tasks import ArtifactTask, EncoderTask, FileTask, artifact_optimizer, is_checkpoint

_TEXT_INPUTS = ["queries", "passages"]


class TrainingSession:
    """Trains an ONNX model, or a hub encoder, with no offline step.

    `loss` is "cross_entropy", "mse", "l1", "bce_with_logits", "info_nce", a wb.NCE, an ONNX graph, or None if the
    model's first output is the loss. `optimizer` defaults to the checkpoint's, or else AdamW(1e-3). `outputs` names
    values that each step returns after the loss. `runtime`: device, optimization and threads.
    """

    def __init__(
        self,
        source: Any,
        loss: Any = "cross_entropy",
        optimizer: Optimizer | None = None,
        trainable: Iterable[str] | None = None,
        frozen: Iterable[str] = (),
        outputs: Iterable[str] = (),
        checkpoint: Any = None,
        max_grad_norm: float | None = None,
        seed: Any = None,
        *,
        revision: str | None = None,
        file: str | None = None,
        **runtime: Any,
    ) -> None:
        saved = None if checkpoint is None else _as_checkpoint(checkpoint)
        trainable = None if trainable is None else checks.names("trainable", trainable)
        frozen, found = checks.names("frozen", frozen), open_source(source, revision, file)
        self._takes_texts = isinstance(loss, str) and loss == "info_nce"
        if self._takes_texts or is_checkpoint(found):
            self._task: Any = EncoderTask(found)
        else:
            self._task = FileTask(OnnxFile.within(found), (*(trainable or ()), *frozen), has_loss=loss is None)
        self._loss = loss
        self._outputs: Any = checks.names("outputs", outputs)  # None: all of the model's own
        self._max_grad_norm = (
            None if max_grad_norm is None else checks.real_number("max_grad_norm", max_grad_norm, 1e-30)
        )
        self._start(trainable, frozen, optimizer or _saved_optimizer(saved), saved, seed, runtime)
        self.checkpoint = Checkpoint(self._state, saved.properties if saved else None)

    @classmethod
    def from_artifacts(
        cls,
        checkpoint: Any,
        training_model: Any,
        eval_model: Any = None,
        optimizer_model: Any = None,
        seed: Any = None,
        **runtime: Any,
    ) -> Self:
        """From what ONNX Runtime's generate_artifacts wrote. A wb.Checkpoint that is passed in follows the training."""
        self, saved = object.__new__(cls), _as_checkpoint(checkpoint)
        self._task = task = ArtifactTask(saved.contents.read(), training_model, eval_model)
        self._takes_texts, self._loss, self._outputs, self._max_grad_norm = False, None, None, None
        optimizer = None if optimizer_model is None else artifact_optimizer(optimizer_model)
        self._start(tuple(task.trainable), (), optimizer, saved, seed, runtime)
        self.checkpoint, saved.contents = saved, self._state
        return self

    def _start(
        self, trainable: Any, frozen: Any, optimizer: Any, saved: Checkpoint | None, seed: Any, runtime: Any
    ) -> None:
        checks.one_of("precision, in training,", runtime.get("precision", "float32"), ["float32"])
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a wb.AdamW or a wb.SGD, not {optimizer!r}.")
        self._runtime, network, random = Runtime.choose(**runtime), self._task.network, checks.seed(seed)
        self._head: Any = self._loss.attach(network, random) if hasattr(self._loss, "attach") else None
        names = network.trainable(trainable, frozen)
        if not names:
            raise ValueError("No weight is left to train: the model has no float initializers, or all are frozen.")
        moving, by_rows = network.statistics - set(frozen), self._head.names if self._head else []
        self._state = State(network.weights, names, moving, by_rows, optimizer, self._runtime, random)
        network.weights.clear()
        if saved is not None:
            self._state.restore(saved.contents)
        self._class_axis: int | None = None
        self._step = self._build_step()

    def _graph(self, training: bool) -> Any:
        model = self._task.graph(training)
        outputs = [str(value.name) for value in model.graph.outputs[1:]] if self._outputs is None else self._outputs
        loss = self._loss if self._head is None else self._head.sampled_loss if training else self._head.full_loss
        return add_loss(model, loss, outputs, self._class_axis)

    def _build_step(self) -> Step:
        drawn = (self._head.drawn, self._head.wanted) if self._head else ()
        step = Step(self._graph(True), self._state, self._runtime, *drawn)
        step.signature.ranges |= self._head.ranges if self._head else {}
        return step

    @cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self._graph(False), self._state, self._runtime)

    def _feeds(self, training: bool, positional: Any, named: Any) -> dict[str, np.ndarray]:
        signature = (self._step if training else self._evaluation).signature
        if self._takes_texts:
            return signature.checked(self._task.tokenized(arranged(_TEXT_INPUTS, positional, named)))
        given = arranged(signature.names, positional, named)
        try:
            return signature.checked(given)
        except ValueError:
            if self._class_axis is not None or not self._try_other_class_axis(given):
                raise
        return self._feeds(training, positional, named)

    def _try_other_class_axis(self, given: dict[str, Any]) -> bool:
        """Scores of [batch, 10, 20] have 20 classes or 10. The labels' shape tells which."""
        shape = self._step.signature.shapes.get("labels")
        if (
            not (isinstance(self._loss, str) and self._loss == "cross_entropy")
            or self._state.step
            or len(shape or ()) < 2
        ):
            return False
        for axis in (1, -1):
            self._class_axis = axis
            step = self._build_step()
            try:
                step.signature.checked(given)
            except ValueError:
                continue
            self._step = step
            vars(self).pop("_evaluation", None)
            return True
        self._class_axis = None
        return False

    def train_step(self, /, *positional: Any, **named: Any) -> Any:
        """Add a batch's gradients to those so far. Returns the loss, or a tuple of it and `outputs`."""
        feeds = self._feeds(True, positional, named)
        if self._head is None:
            return _returned(self._step.run(feeds))
        return _returned(self._head.step(self._step, self._state, feeds))

    def eval_step(self, /, *positional: Any, **named: Any) -> Any:
        """As train_step, with no dropout and with the running statistics. It changes nothing."""
        feeds = self._feeds(False, positional, named)
        return _returned(self._evaluation.run(feeds))

    def optimizer_step(self) -> None:
        self._require_optimizer("optimizer_step")
        if self._state.has_gradients:
            self._state.apply_gradients(self._max_grad_norm)
        else:
            warnings.warn("optimizer_step did nothing: there has been no train_step since the reset.", stacklevel=2)

    def lazy_reset_grad(self) -> None:
        self._state.reset_gradients()

    def register_linear_schedule(self, warmup_steps: int, total_steps: int, initial_learning_rate: float) -> None:
        """From 0 up to the given rate over `warmup_steps` optimizer steps, then down to 0 at `total_steps`."""
        self._require_optimizer("A schedule")
        self._state.schedule = LinearSchedule.checked(warmup_steps, total_steps, initial_learning_rate)
        self.scheduler_step()

    def scheduler_step(self) -> None:
        if self._state.schedule is None:
            raise RuntimeError("scheduler_step needs a schedule. Call register_linear_schedule first.")
        self._state.learning_rate = self._state.schedule.rate(self._state.step)

    @property
    def learning_rate(self) -> float:
        self._require_optimizer("learning_rate")
        return self._state.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._require_optimizer("learning_rate")
        self._state.learning_rate = checks.real_number("learning_rate", rate, 0)

    def _require_optimizer(self, purpose: str) -> None:
        if self._state.optimizer is None:
            raise RuntimeError(f"{purpose} needs the optimizer model. Pass optimizer_model= to from_artifacts.")

    def input_names(self, training: bool = True) -> list[str]:
        return list(
            _TEXT_INPUTS if self._takes_texts else (self._step if training else self._evaluation).signature.names
        )

    def output_names(self, training: bool = True) -> list[str]:
        names = (self._step if training else self._evaluation).outputs
        return names[:-1] if training and self._head else list(names)  # a sampled loss reads the last one itself

    @property
    def device(self) -> str:
        return self._runtime.device

    @property
    def gradients(self) -> Mapping[str, np.ndarray]:
        """Copies, by the name of each weight that trains. Zeros after a reset."""
        return _Gradients(self._state)

    @property
    def gradient_graph(self) -> onnx.ModelProto:
        """What a train_step runs: from the data and the weights to the loss and each weight's gradient."""
        return to_proto(self._step.model)

    def to_buffer(self, only_trainable: bool = False) -> np.ndarray:
        """The parameters end to end, in the model's order."""
        arrays = self._state.read()
        return np.concatenate([arrays[name].ravel() for name in (self._state.trainable if only_trainable else arrays)])

    def from_buffer(self, buffer: Any) -> None:
        """Its length tells whether it holds all parameters or the trainable ones."""
        state = self._state
        choices = {
            sum(math.prod(state.shapes[name]) for name in names): names
            for names in (state.trainable, list(state.shapes))
        }
        if np.size(buffer) not in choices:
            raise ValueError(
                f"buffer has {np.size(buffer):,} numbers, but the model has {max(choices):,}, "
                f"of which {min(choices):,} train."
            )
        names, values = choices[np.size(buffer)], checked_numbers("buffer", buffer, state.dtype, (np.size(buffer),))
        ends = np.cumsum([math.prod(state.shapes[name]) for name in names])
        state.write(dict(zip(names, np.split(values, ends[:-1]), strict=True)))

    def restore(self, checkpoint: Any) -> None:
        """Go back to a wb.Checkpoint, or to its file or bytes, with nothing built again. The optimizer stays."""
        saved = _as_checkpoint(checkpoint)
        if saved is self.checkpoint:
            raise ValueError("session.checkpoint follows the training. Keep session.checkpoint.copy() to go back to.")
        self._state.restore(saved.contents)
        self.checkpoint.properties.clear()
        self.checkpoint.properties.update(saved.properties)

    def export(self, path: PathLike, outputs: Iterable[str] | None = None) -> Path:
        """A plain model for inference. A hub encoder goes to a folder, unless the path ends in .onnx."""
        arrays, names = self._state.read(), None if outputs is None else checks.names("outputs", outputs)
        finish = (lambda g: self._head.add_logits(g, arrays)) if self._head else None
        self._task.export(Path(path).expanduser(), arrays, names, finish)
        return Path(path)

    def fit(self, data: Any, epochs: int = 1, batch_size: int = 32, validation: Any = None) -> fitting.History:
        """Train on a tuple or dict of arrays, shuffled each epoch, or on an iterable of batches."""
        return fitting.fit(self, self._state, data, epochs, batch_size, validation)

    def __repr__(self) -> str:
        count = sum(math.prod(self._state.shapes[name]) for name in self._state.trainable)
        return f"TrainingSession({count:,} trainable weights, step {self._state.step:,})"


class _Gradients(Mapping[str, np.ndarray]):
    def __init__(self, state: State) -> None:
        self._state = state

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._state.trainable:
            raise KeyError(f"{name!r} is not a weight that trains.{checks.near_matches(name, self._state.trainable)}")
        return self._state.gradients([name])[name].copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.trainable)

    def __len__(self) -> int:
        return len(self._state.trainable)


def _returned(results: list[np.ndarray]) -> Any:
    return float(results[0]) if len(results) == 1 else (float(results[0]), *results[1:])


def _as_checkpoint(given: Any) -> Checkpoint:
    return given if isinstance(given, Checkpoint) else Checkpoint.load(given)


def _saved_optimizer(saved: Checkpoint | None) -> Optimizer:
    progress = saved.contents.progress() if saved else None
    return (progress.optimizer() if progress else None) or AdamW()
