"""The layers that architectures share, in standard operators, over a checkpoint's weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.models import MASKED
from workbench.models.builder import Builder
from workbench.models.checkpoint import Weights

Value = ir.Value


def _gelu(g: Builder, x: Value) -> Value:
    return g.Gelu(x) if g.opset >= 20 else g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)


ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    **dict.fromkeys(("gelu", "gelu_python"), _gelu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), lambda g, x: g.Gelu(x, approximate="tanh")),
    **dict.fromkeys(("silu", "swish"), lambda g, x: g.Mul(x, g.Sigmoid(x))),
    **dict.fromkeys(("linear", "identity"), lambda g, x: x),
    "relu": lambda g, x: g.Relu(x),
    "tanh": lambda g, x: g.Tanh(x),
    "sigmoid": lambda g, x: g.Sigmoid(x),
}


class Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"The model's config.json lacks {key!r}.")


class Layers(Builder):
    """`for_training` adds dropout, and lets an encoder skip its padding."""

    def __init__(self, model: ir.Model, weights: Weights, for_training: bool = False) -> None:
        super().__init__(model)
        self.weights, self.for_training = weights, for_training

    def weight(self, name: str, view: Callable[[np.ndarray], np.ndarray] = np.asarray, alias: str = "") -> Value:
        if (alias or name) not in self.graph.initializers:
            self.constant(self.weights.tensor(name, view), alias or name)
        return self.graph.initializers[alias or name]

    def embed(self, ids: Value, name: str) -> Value:
        with self.scope(name):
            return self.Gather(self.weight(f"{name}.weight"), ids)

    def linear(self, x: Value, name: str) -> Value:
        with self.scope(name):
            y = self.MatMul(x, self.weight(f"{name}.weight", np.transpose))
            return self.Add(y, self.weight(f"{name}.bias")) if f"{name}.bias" in self.weights else y

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        with self.scope(name):
            gain, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
            return self.LayerNormalization(x, gain, bias, epsilon=float(epsilon))

    def rms_norm(self, x: Value, name: str, epsilon: float) -> Value:
        with self.scope(name):
            return self.RMSNormalization(x, self.weight(f"{name}.weight"), epsilon=float(epsilon))

    def activation(self, x: Value, name: str) -> Value:
        if name not in ACTIVATIONS:
            raise ValueError(f"The activation {name!r} is not supported. These are: {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[name](self, x)

    def dropout(self, x: Value, rate: float) -> Value:
        return self.Dropout(x, float(rate), np.True_) if self.for_training and rate else x

    def padding_bias(self, attention_mask: Value) -> Value:
        hidden = self.Equal(attention_mask, 0)
        return self.Unsqueeze(self.Where(hidden, MASKED, 0.0), [1, 2])  # [batch, 1, 1, keys]

    def split_heads(self, x: Value, heads: int, size: int) -> Value:
        """[batch, tokens, heads × size] to [batch, heads, tokens, size]."""
        return self.Transpose(self.Reshape(x, [0, 0, heads, size]), perm=[0, 2, 1, 3])

    def merge_heads(self, x: Value, width: int) -> Value:
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])

    def attention(
        self, q: Value, k: Value, v: Value, bias: Value, heads: int, width: int, dropout: float = 0, scaled: bool = True
    ) -> Value:
        """q, k, v and the result are [batch, tokens, width]."""
        size = width // heads
        q = self.split_heads(q, heads, size)
        k = self.Transpose(self.Reshape(k, [0, 0, heads, size]), perm=[0, 2, 3, 1])  # [batch, heads, size, tokens]
        v = self.split_heads(v, heads, size)
        scores = self.Mul(self.MatMul(q, k), 1 / math.sqrt(size) if scaled else 1.0)  # [batch, heads, tokens, tokens]
        shares = self.dropout(self.Softmax(self.Add(scores, bias), axis=-1), dropout)
        return self.merge_heads(self.MatMul(shares, v), width)

    def slots(self, ids: Value) -> Value:
        """0 to tokens − 1, for ids of [batch, tokens]."""
        return self.Range(0, self.Gather(self.Shape(ids), 1), 1)

    def relative_bias(self, queries: Value, keys: Value, name: str, reach: int, bidirectional: bool) -> Value:
        """T5's learned bias by the distance from a query's position to a key's: [..., heads, queries, keys]."""
        buckets = _distance_buckets(self.weights.shape(f"{name}.weight")[0], reach, bidirectional)
        distance = self.Sub(self.Unsqueeze(keys, [-2]), self.Unsqueeze(queries, [-1]))  # [batch, queries, keys]
        bucket = self.Gather(buckets, self.Add(self.Clip(distance, -reach, reach), reach))
        return self.Transpose(self.embed(bucket, name), perm=[0, 3, 1, 2])


def _distance_buckets(buckets: int, reach: int, bidirectional: bool) -> np.ndarray:
    """The bucket of each distance from −reach to reach: one each for near ones, then logarithmically wider."""
    distance = np.arange(-reach, reach + 1)
    if bidirectional:
        buckets //= 2
    size = np.abs(distance) if bidirectional else np.maximum(-distance, 0)
    exact = buckets // 2
    # float32, because the reference rounds in it and some distances lie exactly on a bucket's edge
    growth = np.log(np.maximum(size, 1).astype(np.float32) / np.float32(exact)) / np.float32(math.log(reach / exact))
    far = np.minimum(exact + (growth * np.float32(buckets - exact)).astype(np.int64), buckets - 1)
    return np.where(size < exact, size, far) + (distance > 0) * (buckets if bidirectional else 0)
