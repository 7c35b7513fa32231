"""Dropout and the normalizations that keep statistics, for training or for inference."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from workbench.optimizer.nodes import attribute, operand, scalar
from workbench.training.backward import Backward, Value


@dataclass
class Training:
    seed_input: str | None = None  # takes one uint32, which decides every dropout mask
    statistics: dict[str, str] = field(default_factory=dict)  # running statistic -> the output with its next value


def switch_to_inference(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type == "BatchNormalization":
            node.attributes.pop("training_mode", None)
            _drop_extra_outputs(node)
        elif node.op_type == "Dropout" and len(node.inputs) > 2:
            node.resize_inputs(2)


def _drop_extra_outputs(node: ir.Node) -> None:
    """A reader of the new running statistics gets the old ones."""
    for value, old in zip(node.outputs[1:], [*node.inputs[3:]] * 2, strict=False):
        assert old is not None
        value.replace_all_uses_with(old)
        if value.is_graph_output() and value.graph is not None:
            value.graph.outputs.remove(value)
    node.resize_outputs(1)


def switch_to_training(model: ir.Model, statistics: Collection[str]) -> Training:
    """Spell these layers out in operators that have gradients. Only the given running statistics move."""
    g, found = Backward(model), Training()
    seed = None
    for index, node in enumerate(list(model.graph)):
        if node.domain or node.op_type not in ("Dropout", "BatchNormalization", "InstanceNormalization"):
            continue
        g.float_type, g.prefix = (g.facts[node.inputs[0]].dtype or ir.DataType.FLOAT).numpy(), f"{node.name}/"
        if node.op_type != "Dropout":
            _drop_extra_outputs(node)
            results = [_normalized(g, node, statistics, found)]
        elif scalar(operand(node, 2)) is False or scalar(operand(node, 1)) == 0:
            continue
        else:
            seed = seed or g.input("dropout_seed", np.uint32, [1])
            found.seed_input = seed.name
            results = _dropped(g, node, seed, index)
        for old, new in zip(node.outputs, results, strict=False):
            new.name, old.name, new.type, new.shape = old.name or new.name, None, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
    model.graph.sort()
    return found


def _normalized(g: Backward, node: ir.Node, statistics: Collection[str], found: Training) -> Value:
    """Afterwards a BatchNormalization node always takes its own batch's statistics, which its gradient relies on."""
    x, gain, bias, *running = node.inputs
    rank, epsilon = g.rank(x), attribute(node, "epsilon", 1e-5)
    if not running:
        centred = g.Sub(x, g.channel_means(x, rank, over_batch=False))
        variance = g.channel_means(g.Mul(centred, centred), rank, over_batch=False)
    elif running[0] is None or running[0].name not in statistics:
        centred, variance = g.Sub(x, g.by_channel(running[0], rank)), g.by_channel(running[1], rank)
    else:
        return g.BatchNormalization(x, gain, bias, *_batch_statistics(g, node, found), epsilon=epsilon)
    scale = g.Div(g.by_channel(gain, rank), g.Sqrt(g.Add(variance, epsilon)))
    return g.Add(g.Mul(centred, scale), g.by_channel(bias, rank))


def _batch_statistics(g: Backward, node: ir.Node, found: Training) -> list[Value]:
    """The mean and the variance of each channel. The running ones move toward them."""
    x, _, _, *running = node.inputs
    rank, momentum = g.rank(x), attribute(node, "momentum", 0.9)
    mean = g.Reshape(g.channel_means(x, rank), [-1])
    centred = g.Sub(x, g.by_channel(mean, rank))
    batch = [mean, g.Reshape(g.channel_means(g.Mul(centred, centred), rank), [-1])]
    for old, now in zip(running, batch, strict=True):
        assert old is not None and old.name is not None
        outputs = {value.name: value for value in g.graph.outputs}
        latest = outputs.get(found.statistics.get(old.name), old)  # a layer may be used twice
        new = g.Add(g.Mul(latest, momentum), g.Mul(now, 1 - momentum))
        found.statistics[old.name] = str(g.output(new, f"{old.name}_next", old.dtype, old.shape).name)
    return batch


def _dropped(g: Backward, node: ir.Node, seed: Value, salt: int) -> list[Value]:
    """The runtime's own generator cannot be saved, so masks are a hash of the seed and each element's place.

    Every row and column gets a random word, and their product's high bits decide (multiply-shift hashing).
    """
    x, ratio, word = node.inputs[0], operand(node, 1) or g.constant(0.5), np.uint32
    rows, columns = g.Shape(g.Flatten(x, axis=-1), end=1), g.size(x, -1)
    words = g.Cast(g.Range(0, g.Squeeze(g.Add(rows, columns)), 1), to=ir.DataType.UINT32)
    words = g.Add(g.Mul(words, word(0x9E3779B9)), g.Mul(g.Add(seed, word(salt)), word(0x632BE5AB)))
    for factor in (0x7FEB352D, 0x846CA68B):
        words = g.Mul(g.BitwiseXor(words, g.BitShift(words, word(16), direction="RIGHT")), word(factor))
    words = g.BitwiseOr(g.BitwiseXor(words, g.BitShift(words, word(16), direction="RIGHT")), word(1))
    of_rows, of_columns = g.Split(words, g.join(rows, columns), outputs=2)
    threshold = g.Cast(g.Mul(g.Cast(ratio, to=ir.DataType.DOUBLE), np.float64(2**32 - 1)), to=ir.DataType.UINT32)
    keep = g.shaped_as(g.Greater(g.Mul(g.Unsqueeze(of_rows, [1]), of_columns), threshold), x)
    return [g.Mul(x, g.Mul(g.real(keep), g.Reciprocal(g.Sub(1.0, g.real(ratio))))), keep]
