"""GPT-2."""

from workbench.models.decoder_layers import DecoderLayers, Heads
from workbench.models.layers import Config, Value


def _dense(g: DecoderLayers, x: Value, name: str) -> Value:
    """GPT-2 stores its matrices as [in, out]."""
    with g.scope(name):
        return g.Add(g.MatMul(x, g.weight(f"{name}.weight")), g.weight(f"{name}.bias"))


def decoder(g: DecoderLayers, config: Config) -> tuple[Value, str]:
    width, count, layers = config["n_embd"], config["n_head"], config["n_layer"]
    epsilon, table = config.get("layer_norm_epsilon", 1e-5), g.weights.first("wte", "lm_head")
    x = g.Add(g.embed(g.ids, table), g.embed(g.positions, "wpe"))  # [prompts, new, width]
    for layer in range(layers):
        name = f"h.{layer}"
        scale = (width // count) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        scale /= layer + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        projected = _dense(g, g.layer_norm(x, f"{name}.ln_1", epsilon), f"{name}.attn.c_attn")
        q, k, v = g.Split(projected, axis=2, num_outputs=3, outputs=3)
        mixed = g.self_attention(q, k, v, Heads(count, count, width // count, scale))
        if layer == layers - 1:
            x, mixed = g.narrowed(x, width), g.narrowed(mixed, width)  # [wanted, width]
        x = g.Add(x, _dense(g, mixed, f"{name}.attn.c_proj"))
        wide = _dense(g, g.layer_norm(x, f"{name}.ln_2", epsilon), f"{name}.mlp.c_fc")
        x = g.Add(x, _dense(g, g.activation(wide, config.get("activation_function", "gelu_new")), f"{name}.mlp.c_proj"))
    return g.layer_norm(x, "ln_f", epsilon), g.weights.first("lm_head", table)
