"""The two graphs made from an encoder: the one that runs here, and the one that is exported."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.embedding.batching import Layout, Rows
from workbench.models import token_graph
from workbench.models.builder import PORTABLE_OPSET
from workbench.models.encoder_graph import EncoderGraph, build_encoder
from workbench.models.encoder_source import EncoderSource
from workbench.models.onnx_writer import write_onnx
from workbench.models.sentence_spec import POOLINGS
from workbench.models.tokenizer import Tokenizer
from workbench.optimizer.calibration import sample_texts
from workbench.optimizer.editor import Settings
from workbench.optimizer.loop import rewrite
from workbench.optimizer.tuning import Plain

# These take one scale from the whole batch, so a text's vector would depend on its neighbours.
_MIX_THE_BATCH = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


def inference_graph(located: EncoderSource, tokenizer: Tokenizer | None) -> Plain:
    """Every pooling is an output of its own, so that changing it loads nothing."""
    encoder = build_encoder(located)
    g, ids = encoder.g, encoder.inputs["input_ids"]
    inputs = {role: token_graph.describe(value) for role, value in encoder.inputs.items()}
    outputs = {}
    if encoder.is_pooled:
        outputs["pooled"] = [g.output(encoder.vectors, "pooled", np.float32, None).name, encoder.width]
    else:
        mask = g.input("pooling_mask", np.float32, None if ids.shape is None else ids.shape.dims)
        inputs["pooling_mask"] = token_graph.describe(mask)
        for pooling in dict.fromkeys((encoder.spec.pooling, *POOLINGS)):
            if dimension := encoder.dimension(pooling):
                outputs[pooling] = [
                    g.output(encoder.sentence(pooling, mask), pooling, np.float32, None).name,
                    dimension,
                ]
        outputs["tokens"] = [g.output(encoder.vectors, "tokens", np.float32, None).name, encoder.width]
    one_by_one = any(node.op_type in _MIX_THE_BATCH for node in g.graph.all_nodes())
    layout = Layout(inputs, token_graph.fixed_size(ids, 0), token_graph.fixed_size(ids, 1), one_by_one)
    limits = token_graph.table_sizes(g.graph, encoder.inputs)
    notes = {"layout": asdict(layout), "outputs": outputs, "limits": limits, "spec": asdict(encoder.spec)}
    longest = min(layout.tokens or 128, limits.get("position_ids", 128))
    return Plain(g.model, notes, lambda: _calibration(layout, tokenizer, longest, limits.get("input_ids")))


def _calibration(layout: Layout, tokenizer: Tokenizer | None, longest: int, vocabulary: int | None) -> list[Any]:
    if tokenizer is None:
        return []
    contents = tokenizer.encode(sample_texts(), max(1, longest - len(tokenizer.prefix + tokenizer.suffix)))
    rows = Rows([tokenizer.prefix + content + tokenizer.suffix for content in contents], pad_id=tokenizer.pad_id)
    usable = [index for index, ids in enumerate(rows.ids) if ids and max(ids) < (vocabulary or 2**63)]
    return [layout.feeds(rows, [index]) for index in usable]


def export_encoder(encoder: EncoderGraph, tokenizer: Tokenizer | None, folder: Path) -> None:
    clashes = [name for name in ("model.safetensors", "modules.json", "config.json") if (folder / name).exists()]
    if clashes:
        raise FileExistsError(f"{folder} holds another model ({clashes[0]}). Export to a folder of its own.")
    model = encoder.finish_for_export()
    rewrite(model, Settings(frozenset({"unused"})))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:  # a full disk then leaves the old files whole
        if tokenizer is not None:
            tokenizer.save(Path(staging), encoder.spec.max_length)
        write_onnx(model, folder / "model.onnx")
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


def encoder_for_export(located: EncoderSource, **changes: Any) -> EncoderGraph:
    encoder = build_encoder(located, PORTABLE_OPSET)
    encoder.spec = replace(encoder.spec, **changes)
    return encoder
