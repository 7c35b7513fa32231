"""Llama and SmolLM: rotary positions, fewer key heads than query heads, and a gated feed-forward block."""

import numpy as np

from workbench.models.decoder_layers import DecoderLayers, Heads
from workbench.models.layers import Config, Value


def _frequencies(config: Config, size: int) -> np.ndarray:
    rope = Config({"rope_theta": config.get("rope_theta", 10_000)} | (config.get("rope_scaling") or {}))
    rope |= config.get("rope_parameters") or {}
    plain = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in ("default", "linear"):
        return plain / rope["factor"] if kind == "linear" else plain
    if kind != "llama3":
        raise ValueError(f"Rotary positions of the type {kind!r} are not supported. Export the model with Optimum.")
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)  # slow ones are stretched, fast ones not
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return plain * (kept + (1 - kept) / rope["factor"])


def decoder(g: DecoderLayers, config: Config) -> tuple[Value, str]:
    width, count, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    size, epsilon = config.get("head_dim") or width // count, config.get("rms_norm_eps", 1e-6)
    heads = Heads(count, config.get("num_key_value_heads") or count, size, size**-0.5)
    angles = g.Mul(g.Unsqueeze(g.Cast(g.positions, to=1), [2]), _frequencies(config, size))  # [prompts, new, size / 2]
    cos, sin, table = g.Cos(angles), g.Sin(angles), g.weights.first("embed_tokens", "lm_head")
    x = g.embed(g.ids, table)  # [prompts, new, width]
    for layer in range(layers):
        name = f"layers.{layer}"
        normed = g.rms_norm(x, f"{name}.input_layernorm", epsilon)
        q, k, v = (g.linear(normed, f"{name}.self_attn.{part}_proj") for part in "qkv")
        q, k = (g.RotaryEmbedding(each, cos, sin, num_heads=n) for each, n in ((q, heads.queries), (k, heads.keys)))
        mixed = g.self_attention(q, k, v, heads)
        if layer == layers - 1:
            x, mixed = g.narrowed(x, width), g.narrowed(mixed, count * size)  # [wanted, width]
        x = g.Add(x, g.linear(mixed, f"{name}.self_attn.o_proj"))
        normed = g.rms_norm(x, f"{name}.post_attention_layernorm", epsilon)
        gate = g.activation(g.linear(normed, f"{name}.mlp.gate_proj"), config.get("hidden_act", "silu"))
        x = g.Add(x, g.linear(g.Mul(gate, g.linear(normed, f"{name}.mlp.up_proj")), f"{name}.mlp.down_proj"))
    return g.rms_norm(x, "norm", epsilon), g.weights.first("lm_head", table)
