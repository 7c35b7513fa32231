"""T5 and Flan-T5: no position vectors, but a bias by distance; no scale in attention."""

from workbench.models.decoder_layers import DecoderLayers, Heads
from workbench.models.layers import Config, Layers, Value

_TABLES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")


def _norm(g: Layers, config: Config, x: Value, name: str) -> Value:
    return g.rms_norm(x, name, config.get("layer_norm_epsilon", 1e-6))


def _distance_bias(g: Layers, config: Config, queries: Value, keys: Value, stack: str) -> Value:
    table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return g.relative_bias(queries, keys, table, config.get("relative_attention_max_distance", 128), stack == "encoder")


def _feed_forward(g: Layers, config: Config, x: Value, name: str) -> Value:
    kind = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    normed, name = _norm(g, config, x, f"{name}.layer_norm"), f"{name}.DenseReluDense"
    if kind.startswith("gated-"):
        wide = g.Mul(g.activation(g.linear(normed, f"{name}.wi_0"), activation), g.linear(normed, f"{name}.wi_1"))
    else:
        wide = g.activation(g.linear(normed, f"{name}.wi"), activation)
    return g.Add(x, g.linear(wide, f"{name}.wo"))


def _decoder_layers(config: Config) -> range:
    return range(config.get("num_decoder_layers") or config["num_layers"])


def encoder(g: Layers, config: Config, ids: Value, mask: Value) -> list[Value]:
    count, size, slots = config["num_heads"], config["d_kv"], g.Unsqueeze(g.slots(ids), [0])
    bias = g.Add(_distance_bias(g, config, slots, slots, "encoder"), g.padding_bias(mask))
    x = g.embed(ids, g.weights.first(*_TABLES))  # [prompts, source, width]
    for layer in range(config["num_layers"]):
        name = f"encoder.block.{layer}.layer"
        normed = _norm(g, config, x, f"{name}.0.layer_norm")
        q, k, v = (g.linear(normed, f"{name}.0.SelfAttention.{part}") for part in "qkv")
        x = g.Add(
            x, g.linear(g.attention(q, k, v, bias, count, count * size, scaled=False), f"{name}.0.SelfAttention.o")
        )
        x = _feed_forward(g, config, x, f"{name}.1")
    x = _norm(g, config, x, "encoder.final_layer_norm")
    names = [
        f"decoder.block.{layer}.layer.1.EncDecAttention.{part}" for layer in _decoder_layers(config) for part in "kv"
    ]
    return [g.split_heads(g.linear(x, name), count, size) for name in names]


def decoder(g: DecoderLayers, config: Config) -> tuple[Value, str]:
    heads, table = Heads(config["num_heads"], config["num_heads"], config["d_kv"], 1.0), g.weights.first(*_TABLES)
    bias = g.Add(_distance_bias(g, config, g.positions, g.slot_positions, "decoder"), g.mask)
    x = g.embed(g.ids, table)  # [prompts, new, width]
    for layer in _decoder_layers(config):
        name = f"decoder.block.{layer}.layer"
        normed = _norm(g, config, x, f"{name}.0.layer_norm")
        q, k, v = (g.linear(normed, f"{name}.0.SelfAttention.{part}") for part in "qkv")
        x = g.Add(x, g.linear(g.self_attention(q, k, v, heads, bias), f"{name}.0.SelfAttention.o"))
        q = g.linear(_norm(g, config, x, f"{name}.1.layer_norm"), f"{name}.1.EncDecAttention.q")
        x = g.Add(x, g.linear(g.cross_attention(q, heads), f"{name}.1.EncDecAttention.o"))
        x = _feed_forward(g, config, x, f"{name}.2")
    x = _norm(g, config, g.narrowed(x, config["d_model"]), "decoder.final_layer_norm")
    if config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)):
        x = g.Mul(x, config["d_model"] ** -0.5)
    return x, g.weights.first("lm_head", table)
