"""An encoder as a plain graph, whether it is built from a checkpoint or read from an ONNX file."""

import json
import re
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models import token_graph
from workbench.models.builder import OPSET, Builder, new_model
from workbench.models.checkpoint import Weights
from workbench.models.encoder_source import EncoderSource
from workbench.models.encoders import ENCODERS
from workbench.models.layers import Config, Layers
from workbench.models.onnx_reader import OnnxFile
from workbench.models.onnx_writer import load_session
from workbench.models.pooling import DENSE_WEIGHTS, apply_head, pool, unit_length
from workbench.models.sentence_spec import SentenceSpec
from workbench.runtime.checks import listing
from workbench.runtime.options import Runtime

EXPORT_KEY, EXPORT_FORMAT = "workbench.embedding", 1  # an export carries its SentenceSpec in the model's metadata


@dataclass
class EncoderGraph:
    """A graph with no outputs yet. `vectors` is float32: [batch, tokens, width], or [batch, width] if pooled."""

    g: Builder
    inputs: dict[str, ir.Value]
    vectors: ir.Value
    width: int
    is_pooled: bool
    spec: SentenceSpec

    def float_mask(self) -> ir.Value:
        g = self.g
        if "attention_mask" in self.inputs:
            return g.Cast(self.inputs["attention_mask"], to=ir.DataType.FLOAT)
        return g.ConstantOfShape(g.Shape(self.inputs["input_ids"]), value=ir.tensor(np.ones(1, np.float32)))

    def sentence(self, pooling: str, mask: ir.Value | None = None) -> ir.Value:
        """[batch, dimension], before the final Normalize. `mask` picks the tokens, if not the attention mask."""
        if self.is_pooled:
            return self.vectors
        with self.g.scope("pooling"):
            attended = self.float_mask()
            pooled = pool(self.g, self.vectors, mask or attended, attended, pooling)
            return apply_head(self.g, pooled, self.spec.head)

    def dimension(self, pooling: str) -> int | None:
        """Before `truncate_dim`. None if the head was made for another number of poolings."""
        width = self.width * (1 if self.is_pooled else len(pooling.split("+")))
        for step in self.spec.head:
            if step["kind"] == "Dense":
                tensor: Any = self.g.graph.initializers[step["folder"] + DENSE_WEIGHTS[0]].const_value
                if tensor.shape[1] != width:
                    return None
                width = tensor.shape[0]
        return width

    def finish_for_export(self) -> ir.Model:
        g, spec = self.g, self.spec
        sentence, dimension = self.sentence(spec.pooling), self.dimension(spec.pooling) or 0
        sentence = unit_length(g, sentence) if spec.normalize else sentence
        if spec.truncate_dim and spec.truncate_dim < dimension:
            sentence, dimension = g.Slice(sentence, [0], [spec.truncate_dim], [1]), spec.truncate_dim
        ids_shape = self.inputs["input_ids"].shape
        batch, tokens = (None, None) if ids_shape is None else ids_shape.dims
        g.output(sentence, "sentence_embedding", np.float32, [batch, dimension])
        if not self.is_pooled:
            g.output(self.vectors, "token_embeddings", np.float32, [batch, tokens, self.width])
        stored = asdict(spec) | {"subfolder": "", "lower_case": False, "format": EXPORT_FORMAT}  # both are settled
        g.model.metadata_props[EXPORT_KEY] = json.dumps(stored)
        return g.model


def build_encoder(located: EncoderSource, opset: int = OPSET, for_training: bool = False) -> EncoderGraph:
    encoder = _from_checkpoint(located, opset, for_training) if located.from_checkpoint else _from_onnx(located)
    for step in encoder.spec.head:
        if step["kind"] == "Dense" and step["folder"] + DENSE_WEIGHTS[0] not in encoder.g.graph.initializers:
            assert located.source.folder is not None
            weights = Weights(located.source.folder, step["folder"])
            projects = step["residual"] and len(set(weights.shape(DENSE_WEIGHTS[0]))) > 1
            for name in DENSE_WEIGHTS:
                if name in weights or name == DENSE_WEIGHTS[0] or (name == DENSE_WEIGHTS[2] and projects):
                    encoder.g.constant(weights.tensor(name), step["folder"] + name)
    if encoder.dimension(encoder.spec.pooling) is None:
        raise ValueError(f"The Dense module of {located.source.label} does not fit the width of what comes before it.")
    return encoder


def _from_checkpoint(located: EncoderSource, opset: int, for_training: bool) -> EncoderGraph:
    assert located.source.folder is not None
    module, prefix = ENCODERS[located.config["model_type"]]
    g = Layers(
        new_model("encoder", opset), Weights(located.source.folder, located.spec.subfolder, prefix), for_training
    )
    ids, mask = (g.input(name, np.int64, ["batch", "tokens"]) for name in ("input_ids", "attention_mask"))
    tokens = import_module(f"workbench.models.encoders.{module}").build(g, Config(located.config), ids, mask)
    width = g.weights.shape("embeddings.word_embeddings.weight")[1]
    return EncoderGraph(g, {str(value.name): value for value in g.graph.inputs}, tokens, width, False, located.spec)


def _from_onnx(located: EncoderSource) -> EncoderGraph:
    label = located.source.label
    model = token_graph.made_editable(OnnxFile(located.source, located.onnx_name).load())
    inputs = token_graph.input_roles(model.graph, label)
    vectors, example = _find_vectors(model, inputs, label)
    spec = _exported_spec(model, label) or located.spec
    if example.ndim == 2:
        spec = replace(spec, head=[], include_prompt=True)  # the graph has done all that
    g = Builder(model)
    g.clear_outputs()
    encoder = EncoderGraph(g, inputs, g.Cast(vectors, to=ir.DataType.FLOAT), example.shape[-1], example.ndim == 2, spec)
    if not encoder.is_pooled and "attention_mask" in inputs:  # some graphs leave NaN where the padding is
        real = g.with_axes("Unsqueeze", g.Cast(inputs["attention_mask"], to=ir.DataType.BOOL), [2])
        encoder.vectors = g.Where(real, encoder.vectors, 0.0)
    return encoder


def _exported_spec(model: ir.Model, label: str) -> SentenceSpec | None:
    if EXPORT_KEY not in model.metadata_props:
        return None
    try:
        stored = json.loads(model.metadata_props[EXPORT_KEY])
        spec = None if stored.pop("format") > EXPORT_FORMAT else SentenceSpec(**stored)
        dense = [step["folder"] + DENSE_WEIGHTS[0] for step in (spec.head if spec else ()) if step["kind"] == "Dense"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"The entry {EXPORT_KEY!r} of {label} is damaged ({error}). Export it again.") from None
    if spec is None:
        raise ValueError(f"{label} was exported by a newer release of Workbench. Upgrade to open it.")
    if not model.graph.initializers.keys() >= set(dense):
        raise ValueError(f"{label} was rewritten after its export, and has lost its Dense weights. Export it again.")
    return spec


def _find_vectors(model: ir.Model, inputs: dict[str, ir.Value], label: str) -> tuple[ir.Value, np.ndarray]:
    """The per-token output, or failing that the pooled one. Declared shapes are often missing, so the model is run."""
    ids = inputs["input_ids"]
    if ids.shape is not None and len(ids.shape) != 2:
        raise ValueError(f"The input {ids.name!r} of {label} must be [batch, tokens], not {ids.shape}.")
    shape = (token_graph.fixed_size(ids, 0) or 2, token_graph.fixed_size(ids, 1) or 3)
    feeds = {}
    for role, value in inputs.items():
        name, dtype = token_graph.describe(value)
        feeds[name] = np.full(shape, role == "attention_mask", dtype)
    results = load_session(model, Runtime(optimization="none")).run(feeds)
    floats = [
        (value, array)
        for value, array in zip(model.graph.outputs, results, strict=True)
        if isinstance(array, np.ndarray) and array.dtype.kind == "f"
    ]
    per_token = [pair for pair in floats if pair[1].shape[:-1] == shape]
    candidates = per_token or [pair for pair in floats if pair[1].shape[:-1] == shape[:1]]
    if not candidates:
        names = listing(value.name for value in model.graph.outputs)
        raise ValueError(f"No output of {label} ({names}) is [batch, tokens, width] or [batch, width].")
    return max(candidates, key=lambda pair: _preference(str(pair[0].name)))


def _preference(name: str) -> tuple[bool, bool, int]:
    """The usual names; then anything but logits; then the last of numbered hidden states; else the first output."""
    layer = re.fullmatch(r"hidden_states?[._]?(\d+)", name)
    usual = name in ("last_hidden_state", "token_embeddings", "sentence_embedding")
    return usual, "logits" not in name, int(layer[1]) if layer else 0
