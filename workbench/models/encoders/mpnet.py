"""MPNet: RoBERTa's positions, and one bias by distance that all layers share."""

from dataclasses import replace

from workbench.models.encoders.bert import block_of, positions_after_padding
from workbench.models.layers import Config, Layers, Value


def build(g: Layers, config: Config, ids: Value, mask: Value) -> Value:
    block = replace(
        block_of(config),
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        mix="attention.attn.o",
        mix_norm="attention.LayerNorm",
    )
    positions = positions_after_padding(g, ids, pad=1)
    x = g.Add(g.embed(ids, "embeddings.word_embeddings"), g.embed(positions, "embeddings.position_embeddings"))
    x = g.dropout(g.layer_norm(x, "embeddings.LayerNorm", block.epsilon), block.dropout)
    slots = g.Unsqueeze(g.slots(ids), [0])
    bias = g.relative_bias(slots, slots, "encoder.relative_attention_bias", reach=128, bidirectional=True)
    bias = g.Add(bias, g.padding_bias(mask))  # [batch, heads, tokens, tokens]
    return block.stack(g, x, mask, bias, "encoder.layer", config["num_hidden_layers"])
