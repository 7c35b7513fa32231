"""Text generators, each named after its `model_type`.

A module's `decoder(g, config)` gives the final hidden state and the name of the output matrix. One with an encoder also
has `encoder(g, config, ids, mask)`, which gives each layer's keys and values.
"""

from pkgutil import iter_modules
from typing import NamedTuple


class Architecture(NamedTuple):
    module: str
    prefix: str = "model."  # that a task head puts before the weights' names
    context_key: str | None = "max_position_embeddings"  # where config.json gives the number of positions
    has_encoder: bool = False


DECODERS = {module.name: Architecture(module.name) for module in iter_modules(__path__)} | {
    "gpt2": Architecture("gpt2", "transformer.", "n_positions"),
    "t5": Architecture("t5", "", None, has_encoder=True),
    "bart": Architecture("bart", has_encoder=True),
}
