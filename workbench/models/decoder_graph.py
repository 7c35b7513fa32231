"""A generator's checkpoint as plain graphs: a decoder, and for some an encoder."""

from importlib import import_module
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models.builder import new_model
from workbench.models.checkpoint import Weights
from workbench.models.decoder_layers import DecoderLayers
from workbench.models.decoders import DECODERS
from workbench.models.layers import Config, Layers
from workbench.models.source import Folder


def _parts(folder: Folder, config: dict[str, Any]) -> tuple[Any, Weights]:
    architecture = DECODERS[config["model_type"]]
    return import_module(f"workbench.models.decoders.{architecture.module}"), Weights(folder, "", architecture.prefix)


def build_decoder(folder: Folder, config: dict[str, Any]) -> tuple[ir.Model, dict[str, Any]]:
    module, weights = _parts(folder, config)
    g = DecoderLayers(new_model("decoder"), weights)
    hidden, head = module.decoder(g, Config(config))
    width = weights.shape(f"{head}.weight")[0]
    g.output(g.log_probabilities(hidden, head), "log_probs", np.float32, ["wanted", width])
    return g.model, {"caches": g.cache_shapes, "width": width, "inputs": [value.name for value in g.graph.inputs]}


def build_source_encoder(folder: Folder, config: dict[str, Any]) -> ir.Model:
    module, weights = _parts(folder, config)
    g = Layers(new_model("encoder"), weights)
    ids, mask = (g.input(name, np.int64, ["prompts", "source"]) for name in ("ids", "mask"))
    for index, value in enumerate(module.encoder(g, Config(config), ids, mask)):
        g.output(value, f"source_{index}", np.float32, ["prompts", None, "source", None])
    return g.model
