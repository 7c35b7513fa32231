"""Small networks with seeded weights, for the notebooks and the benchmarks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.models.builder import PORTABLE_OPSET, Builder, new_model
from workbench.models.onnx_writer import to_proto


class Network(Builder):
    """Builds a model from `x` to `y`: `net = Network(["batch", 4]); net.finish(net.Relu(net.dense(net.x, 4, 2)))`."""

    def __init__(self, shape: Sequence[int | str], dtype: Any = np.float32, seed: int = 0) -> None:
        super().__init__(new_model("network", PORTABLE_OPSET))
        self.x, self.random = self.input("x", dtype, shape), np.random.default_rng(seed)

    def normal(self, name: str, *shape: int, scale: float = 1.0, mean: float = 0.0) -> ir.Value:
        return self.constant((self.random.standard_normal(shape) * scale + mean).astype(np.float32), name)

    def dense(self, x: ir.Value, inputs: int, outputs: int, name: str = "dense") -> ir.Value:
        weight = self.normal(f"{name}.weight", inputs, outputs, scale=inputs**-0.5)
        return self.Gemm(x, weight, self.normal(f"{name}.bias", outputs, scale=0.1))

    def conv(self, x: ir.Value, inputs: int, outputs: int, size: int, name: str = "conv", **settings: Any) -> ir.Value:
        weight = self.normal(f"{name}.weight", outputs, inputs, size, size, scale=inputs**-0.5 / size)
        settings.setdefault("pads", [size // 2] * 4)
        return self.Conv(x, weight, self.normal(f"{name}.bias", outputs, scale=0.1), **settings)

    def batch_norm(self, x: ir.Value, channels: int, name: str = "norm") -> ir.Value:
        centres = {"weight": 1, "bias": 0, "mean": 0, "variance": 1}
        parts = [self.normal(f"{name}.{part}", channels, scale=0.1, mean=centre) for part, centre in centres.items()]
        return self.BatchNormalization(x, *parts)

    def finish(self, y: ir.Value) -> onnx.ModelProto:
        from workbench.optimizer.shapes import Inference

        facts = Inference(self.model).infer_all()[y]
        self.output(y, "y", facts.dtype, [size if isinstance(size, int) else None for size in facts.shape or ()])
        return to_proto(self.model)


def dense_stack(widths: Sequence[int], activation: str | None = None, seed: int = 0) -> onnx.ModelProto:
    """Dense layers named layer0, layer1 and so on, with `activation`, such as "Relu", between them."""
    net = Network(["batch", widths[0]], seed=seed)
    y = net.x
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        y = net.dense(net.op(activation, y) if index and activation else y, inputs, outputs, f"layer{index}")
    return net.finish(y)


def conv_stack(blocks: int, channels: int, size: int, branches: Sequence[int] = (3,)) -> onnx.ModelProto:
    """Each block sums a Conv and BatchNormalization for every kernel size in `branches`, then applies Relu."""
    net = Network(["batch", channels, size, size])
    y = net.x
    for _ in range(blocks):
        total, *others = [net.batch_norm(net.conv(y, channels, channels, kernel), channels) for kernel in branches]
        for other in others:
            total = net.Add(total, other)
        y = net.Relu(total)
    return net.finish(y)


def untidy_network() -> onnx.ModelProto:
    """An image classifier that gives every family of rules something to do."""
    net = Network(["batch", 3, 16, 16])
    scaled = net.Div(net.x, 255.0)
    wide = net.batch_norm(net.conv(scaled, 3, 8, 3), 8)
    features = net.Relu(net.Add(wide, net.conv(scaled, 3, 8, 1)))
    net.Softmax(net.Abs(features))  # left over from debugging
    flat = net.Dropout(net.Reshape(features, net.Concat(net.Shape(features, end=1), [-1], axis=0)))
    hidden = net.dense(net.dense(flat, 2048, 64), 64, 10)
    return net.finish(net.Mul(hidden, net.Sigmoid(hidden)))


def small_cnn(size: int = 16, classes: int = 3, channels: Sequence[int] = (8, 16)) -> onnx.ModelProto:
    """For [batch, 1, size, size]: blocks of Conv, BatchNormalization, Relu and MaxPool, then a Dense layer."""
    net = Network(["batch", 1, size, size])
    y = net.x
    for index, (inputs, outputs) in enumerate(pairwise([1, *channels])):
        y = net.Relu(net.batch_norm(net.conv(y, inputs, outputs, 3, f"conv{index}"), outputs, f"norm{index}"))
        y = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])
    return net.finish(net.dense(net.Flatten(y), channels[-1] * (size >> len(channels)) ** 2, classes, "head"))


def next_word_network(words: int, width: int = 64, expansion: int = 4) -> onnx.ModelProto:
    """From the last two words, `x` and `previous`, to a vector `y`. `latest` is the next step's `previous`.

    Two Dense layers in a row stand where one would do, as in networks that are widened for training.
    """
    net = Network(["batch"], np.int64)
    previous = net.input("previous", np.int64, ["batch"])
    looked_up = [net.Gather(net.normal(f"{ids.name}.table", words, width, scale=0.3), ids) for ids in (net.x, previous)]
    wide = net.dense(net.Concat(*looked_up, axis=1), 2 * width, expansion * width, "wide")
    net.output(net.Tanh(net.dense(wide, expansion * width, width, "narrow")), "y", np.float32, ["batch", width])
    net.output(net.x, "latest", np.int64, ["batch"])
    return to_proto(net.model)
