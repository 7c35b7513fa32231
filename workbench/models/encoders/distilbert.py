"""DistilBERT: BERT's block under other names, with no token types."""

from workbench.models.encoders.bert import Block
from workbench.models.layers import Config, Layers, Value


def build(g: Layers, config: Config, ids: Value, mask: Value) -> Value:
    block = Block(
        heads=config["n_heads"],
        width=config["dim"],
        activation=config.get("activation", "gelu"),
        epsilon=1e-12,
        attention_dropout=config.get("attention_dropout", 0.1),
        dropout=config.get("dropout", 0.1),
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        mix="attention.out_lin",
        mix_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        down_norm="output_layer_norm",
    )
    x = g.Add(g.embed(ids, "embeddings.word_embeddings"), g.embed(g.slots(ids), "embeddings.position_embeddings"))
    x = g.dropout(g.layer_norm(x, "embeddings.LayerNorm", block.epsilon), block.dropout)
    return block.stack(g, x, mask, g.padding_bias(mask), "transformer.layer", config["n_layers"])
