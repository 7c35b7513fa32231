"""BERT, and RoBERTa and XLM-RoBERTa, which differ only in how they number positions."""

from dataclasses import dataclass

import numpy as np

from workbench.models.layers import Config, Layers, Value
from workbench.models.packing import Packed, Padded


@dataclass(frozen=True)
class Block:
    """The settings of an encoder block, and the names of its layers in the checkpoint."""

    heads: int
    width: int
    activation: str
    epsilon: float
    attention_dropout: float
    dropout: float
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    mix: str = "attention.output.dense"
    mix_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    down_norm: str = "output.LayerNorm"

    def stack(self, g: Layers, x: Value, mask: Value, bias: Value, name: str, layers: int) -> Value:
        """x and the result are [batch, tokens, width]."""
        tokens = Packed(g, mask, self.width) if g.for_training else Padded()
        x = tokens.pack(x)
        for layer in range(layers):
            x = self._layer(g, x, bias, f"{name}.{layer}", tokens)
        return tokens.spread(x)

    def _layer(self, g: Layers, x: Value, bias: Value, name: str, tokens: Padded) -> Value:
        with g.scope(name):
            q, k, v = (tokens.spread(g.linear(x, f"{name}.{part}")) for part in self.qkv)  # [batch, tokens, width]
            mixed = tokens.pack(g.attention(q, k, v, bias, self.heads, self.width, self.attention_dropout))
            mixed = g.dropout(g.linear(mixed, f"{name}.{self.mix}"), self.dropout)
            x = g.layer_norm(g.Add(mixed, x), f"{name}.{self.mix_norm}", self.epsilon)
            wide = g.activation(g.linear(x, f"{name}.{self.up}"), self.activation)  # [batch, tokens, 4 × width]
            narrow = g.dropout(g.linear(wide, f"{name}.{self.down}"), self.dropout)
            return g.layer_norm(g.Add(narrow, x), f"{name}.{self.down_norm}", self.epsilon)


def block_of(config: Config) -> Block:
    return Block(
        heads=config["num_attention_heads"],
        width=config["hidden_size"],
        activation=config.get("hidden_act", "gelu"),
        epsilon=config.get("layer_norm_eps", 1e-12),
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        dropout=config.get("hidden_dropout_prob", 0.1),
    )


def positions_after_padding(g: Layers, ids: Value, pad: int) -> Value:
    """RoBERTa counts the tokens that are not padding, starting from pad + 1."""
    real = g.Cast(g.Not(g.Equal(ids, pad)), to=7)
    return g.Add(g.Mul(g.CumSum(real, 1), real), pad)


def build(g: Layers, config: Config, ids: Value, mask: Value) -> Value:
    block, is_bert = block_of(config), config["model_type"] == "bert"
    x = g.embed(ids, "embeddings.word_embeddings")  # [batch, tokens, width]
    has_types = g.weights.shape("embeddings.token_type_embeddings.weight")[0] > 1
    types = g.input("token_type_ids", np.int64, ["batch", "tokens"]) if has_types else g.constant(0)
    x = g.Add(x, g.embed(types, "embeddings.token_type_embeddings"))
    positions = g.slots(ids) if is_bert else positions_after_padding(g, ids, config.get("pad_token_id", 1))
    x = g.Add(x, g.embed(positions, "embeddings.position_embeddings"))
    x = g.dropout(g.layer_norm(x, "embeddings.LayerNorm", block.epsilon), block.dropout)
    return block.stack(g, x, mask, g.padding_bias(mask), "encoder.layer", config["num_hidden_layers"])
