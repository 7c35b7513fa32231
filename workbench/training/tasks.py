"""What there is to train: a user's ONNX file, a hub encoder, or ONNX Runtime's artifacts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.embedding.batching import Layout
from workbench.embedding.fitting import fit_texts
from workbench.embedding.graphs import export_encoder
from workbench.embedding.inputs import as_texts
from workbench.models import token_graph
from workbench.models.builder import PORTABLE_OPSET
from workbench.models.encoder_graph import build_encoder
from workbench.models.encoder_source import EncoderSource
from workbench.models.onnx_reader import OnnxFile
from workbench.models.onnx_writer import write_onnx
from workbench.models.safetensors_files import weight_files
from workbench.models.source import Source
from workbench.models.tokenizer import find_tokenizer
from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.optimizer.nodes import attribute
from workbench.runtime import checks
from workbench.training.contents import Arrays
from workbench.training.exporting import for_inference, with_weights
from workbench.training.losses import SIDES
from workbench.training.modes import switch_to_inference
from workbench.training.network import Network, in_current_opset, stored_weights
from workbench.training.optimizers import SGD, AdamW, Optimizer


class FileTask:
    def __init__(self, file: OnnxFile, wanted: Collection[str], has_loss: bool) -> None:
        self._file, self._has_loss = file, has_loss
        self.network = Network.of(file.load(), wanted)

    def graph(self, training: bool) -> ir.Model:
        return self.network.model.clone()

    def export(
        self, path: Path, arrays: Arrays, outputs: Sequence[str] | None, finish: Callable[..., Any] | None
    ) -> None:
        model = self._file.load()
        stored_weights(model)
        write_onnx(
            for_inference(in_current_opset(model, 13) if finish else model, arrays, outputs, self._has_loss, finish),
            path,
        )


class EncoderTask:
    """Its one output is the sentence's vector, pooled in the model's own way."""

    def __init__(self, source: Source) -> None:
        self._located = located = EncoderSource.locate(source)
        encoder = build_encoder(located, PORTABLE_OPSET, for_training=True)
        g, self._spec = encoder.g, encoder.spec
        g.output(
            encoder.sentence(self._spec.pooling),
            "sentence_embedding",
            np.float32,
            [None, encoder.dimension(self._spec.pooling)],
        )
        rewrite(g.model, Settings(frozenset({"unused"})))
        self._tokenizer = find_tokenizer(source, None, located.spec.subfolder, located.spec.lower_case)
        self._layout = Layout({role: token_graph.describe(value) for role, value in encoder.inputs.items()})
        positions = token_graph.table_sizes(g.graph, encoder.inputs).get("position_ids")
        self._max_length = located.max_length(self._spec, self._tokenizer and self._tokenizer.max_length, positions)
        self.network = Network.of(g.model)

    def graph(self, training: bool) -> ir.Model:
        model = self.network.model.clone()
        model.meta["token_inputs"] = {name for name, _ in self._layout.inputs.values()}
        return model

    def tokenized(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """Queries and passages, cut and prompted as `encode` would."""
        if self._tokenizer is None:
            raise ValueError("The info_nce loss needs the model's tokenizer, and there is none among its files.")
        prompt = self._spec.prompts.get(self._spec.default_prompt_name or "", "")
        feeds: dict[str, np.ndarray] = {}
        texts = {name: list(as_texts(column, name)) for name, column in given.items()}
        if len({len(column) for column in texts.values()}) > 1 or not all(texts.values()):
            raise ValueError(
                f"queries and passages must pair up, but there are {' and '.join(str(len(c)) for c in texts.values())}."
            )
        for side, column in zip(SIDES, texts.values(), strict=True):
            rows = fit_texts(self._tokenizer, column, (), prompt, "truncate", self._max_length, 1).rows
            feeds |= {f"{side}_{name}": array for name, array in self._layout.feeds(rows, range(len(column))).items()}
        return feeds

    def export(
        self, path: Path, arrays: Arrays, outputs: Sequence[str] | None, finish: Callable[..., Any] | None
    ) -> None:
        encoder = build_encoder(self._located, PORTABLE_OPSET)
        encoder.spec = replace(encoder.spec, max_length=self._max_length)
        with_weights(encoder.g.model, arrays)
        if path.suffix.lower() == ".onnx":
            write_onnx(for_inference(encoder.finish_for_export(), {}, outputs, False, finish), path)
        elif outputs is not None or finish is not None:
            raise ValueError("To export other outputs than the sentence's vector, give a path that ends in .onnx.")
        else:
            export_encoder(encoder, self._tokenizer, path)


def is_checkpoint(source: Source) -> bool:
    folder = source.folder
    return folder is not None and not source.file and (folder.has("modules.json") or bool(weight_files(folder)))


class ArtifactTask:
    """The training graph is cut at its own outputs, and differentiated anew: stock builds lack its gradients."""

    _BUFFER = "_grad.accumulation.buffer"

    def __init__(self, arrays: Arrays, training_model: Any, eval_model: Any) -> None:
        model = OnnxFile.of(training_model).load()
        graph = model.graph
        inputs: dict[str, Any] = {value.name or "": value for value in graph.inputs}
        self.trainable = [name.removesuffix(self._BUFFER) for name in inputs if name.endswith(self._BUFFER)]
        if not self.trainable:
            raise ValueError("training_model has no gradient inputs, so generate_artifacts did not write it.")
        for value in [value for value in graph.outputs if str(value.name).endswith("_grad.accumulation.out")]:
            graph.outputs.remove(value)
        statistics = {
            str(value.name)
            for node in graph
            if node.op_type == "BatchNormInternal" or (node.op_type == "BatchNormalization" and len(node.outputs) > 1)
            for value in node.inputs[3:]
            if value is not None
        }
        rewrite(model, Settings(frozenset({"unused"})))
        for name in (name for name in inputs if name.endswith(self._BUFFER) or name == "lazy_reset_grad"):
            graph.inputs.remove(inputs[name])
        # The data come first, then every parameter.
        first = next(index for index, name in enumerate(inputs) if name in arrays or name in self.trainable)
        shapes: Any = {
            v.name: v.shape for v in list(graph.inputs)[first:] if v.shape is not None and v.shape.is_static()
        }
        weights = {
            name: np.broadcast_to(np.zeros((), inputs[name].dtype.numpy()), shape.numpy())
            for name, shape in shapes.items()
        }
        self.network = Network(self._usable(model), weights, statistics & weights.keys())
        self._eval_file = None if eval_model is None else OnnxFile.of(eval_model)

    @staticmethod
    def _usable(model: ir.Model) -> ir.Model:
        stored_weights(model)
        return in_current_opset(model)

    def _eval_model(self, purpose: str) -> ir.Model:
        if self._eval_file is None:
            raise RuntimeError(f"{purpose} needs the eval model. Pass eval_model= to from_artifacts.")
        model = self._eval_file.load()
        switch_to_inference(model)  # it may list a BatchNormalization's training outputs, which nothing can load
        return model

    def graph(self, training: bool) -> ir.Model:
        return self.network.model.clone() if training else self._usable(self._eval_model("Evaluating"))

    def export(
        self, path: Path, arrays: Arrays, outputs: Sequence[str] | None, finish: Callable[..., Any] | None
    ) -> None:
        write_onnx(for_inference(self._eval_model("Exporting"), arrays, outputs, True), path)


def artifact_optimizer(source: Any) -> Optimizer:
    for node in OnnxFile.of(source).load().graph:
        if node.op_type.startswith("SGDOptimizer"):
            return SGD()
        if node.op_type == "AdamWOptimizer":
            checks.one_of("optimizer_model's adam_mode", attribute(node, "adam_mode", 0), [1])
            checks.one_of("optimizer_model's correct_bias", attribute(node, "correct_bias", 1), [1])
            defaults = {"alpha": 0.9, "beta": 0.999, "epsilon": 1e-8, "weight_decay": 1e-2}
            alpha, beta, *others = (
                float(str(np.float32(attribute(node, name, usual)))) for name, usual in defaults.items()
            )
            return AdamW(1e-3, (alpha, beta), *others)
    raise ValueError("optimizer_model holds neither AdamW nor SGD, so generate_artifacts did not write it.")
