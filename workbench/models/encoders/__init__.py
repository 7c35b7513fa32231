"""Text encoders, each named after its `model_type`. Its `build(g, config, ids, mask)` gives [batch, tokens, width]."""

from pkgutil import iter_modules
from typing import Any

# model_type -> (module, the prefix that a task head puts before the weights' names)
ENCODERS = {module.name: (module.name, f"{module.name}.") for module in iter_modules(__path__)}
ENCODERS |= dict.fromkeys(("roberta", "xlm-roberta", "camembert"), ("bert", "roberta."))


def unsupported_part(config: dict[str, Any]) -> str | None:
    """What keeps a checkpoint from being built here, if anything does."""
    if config.get("model_type") not in ENCODERS:
        return f"the architecture {config.get('model_type')!r}"
    if config.get("position_embedding_type", "absolute") != "absolute":
        return f"{config['position_embedding_type']} positions"
    if config.get("is_decoder"):
        return "causal attention"
    return "code of its own" if "AutoModel" in config.get("auto_map", {}) else None
