"""BART: BERT's encoder block, and a decoder that normalizes after each part in the same way."""

from workbench.models.decoder_layers import DecoderLayers, Heads
from workbench.models.encoders.bert import Block
from workbench.models.layers import Config, Layers, Value

_TABLES = ("shared", "decoder.embed_tokens", "encoder.embed_tokens")
_EPSILON = 1e-5


def _embed(g: Layers, config: Config, ids: Value, positions: Value, stack: str) -> Value:
    words = g.embed(ids, g.weights.first(f"{stack}.embed_tokens", *_TABLES))
    words = g.Mul(words, config["d_model"] ** 0.5) if config.get("scale_embedding") else words
    places = g.embed(g.Add(positions, 2), f"{stack}.embed_positions")  # the table's first two rows are unused
    return g.layer_norm(g.Add(words, places), f"{stack}.layernorm_embedding", _EPSILON)


def _decoder_heads(config: Config) -> Heads:
    count = config["decoder_attention_heads"]
    return Heads(count, count, config["d_model"] // count, (config["d_model"] // count) ** -0.5)


def encoder(g: Layers, config: Config, ids: Value, mask: Value) -> list[Value]:
    block = Block(
        heads=config["encoder_attention_heads"],
        width=config["d_model"],
        activation=config.get("activation_function", "gelu"),
        epsilon=_EPSILON,
        attention_dropout=0,
        dropout=0,
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        mix="self_attn.out_proj",
        mix_norm="self_attn_layer_norm",
        up="fc1",
        down="fc2",
        down_norm="final_layer_norm",
    )
    x = _embed(g, config, ids, g.slots(ids), "encoder")
    x = block.stack(g, x, mask, g.padding_bias(mask), "encoder.layers", config["encoder_layers"])
    heads, layers = _decoder_heads(config), range(config["decoder_layers"])
    names = [f"decoder.layers.{layer}.encoder_attn.{part}_proj" for layer in layers for part in "kv"]
    return [g.split_heads(g.linear(x, name), heads.keys, heads.size) for name in names]


def decoder(g: DecoderLayers, config: Config) -> tuple[Value, str]:
    heads, x = _decoder_heads(config), _embed(g, config, g.ids, g.positions, "decoder")  # [prompts, new, width]
    for layer in range(config["decoder_layers"]):
        name = f"decoder.layers.{layer}"
        q, k, v = (g.linear(x, f"{name}.self_attn.{part}_proj") for part in "qkv")
        mixed = g.linear(g.self_attention(q, k, v, heads), f"{name}.self_attn.out_proj")
        x = g.layer_norm(g.Add(x, mixed), f"{name}.self_attn_layer_norm", _EPSILON)
        mixed = g.cross_attention(g.linear(x, f"{name}.encoder_attn.q_proj"), heads)
        mixed = g.linear(mixed, f"{name}.encoder_attn.out_proj")
        x = g.layer_norm(g.Add(x, mixed), f"{name}.encoder_attn_layer_norm", _EPSILON)
        wide = g.activation(g.linear(x, f"{name}.fc1"), config.get("activation_function", "gelu"))
        x = g.layer_norm(g.Add(x, g.linear(wide, f"{name}.fc2")), f"{name}.final_layer_norm", _EPSILON)
    return g.narrowed(x, config["d_model"]), g.weights.first("lm_head", *_TABLES)
