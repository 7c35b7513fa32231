"""Text encoders by `model_type`. A module's `build(g, config, ids, mask)` gives [batch, tokens, width]."""

from typing import Any

# model_type -> (module, the prefix that a task head puts before the weights' names)
ENCODERS = {
    "bert": ("bert", "bert."),
    "roberta": ("bert", "roberta."),
    "xlm-roberta": ("bert", "roberta."),
    "camembert": ("bert", "roberta."),
    "distilbert": ("distilbert", "distilbert."),
    "mpnet": ("mpnet", "mpnet."),
}


def unsupported_part(config: dict[str, Any]) -> str | None:
    """What keeps a checkpoint from being built here, if anything does."""
    if config.get("model_type") not in ENCODERS:
        return f"the architecture {config.get('model_type')!r}"
    if config.get("position_embedding_type", "absolute") != "absolute":
        return f"{config['position_embedding_type']} positions"
    if config.get("is_decoder"):
        return "causal attention"
    return "code of its own" if "AutoModel" in config.get("auto_map", {}) else None
