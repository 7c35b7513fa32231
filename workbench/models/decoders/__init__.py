"""Text generators by `model_type`.

A module's `decoder(g, config)` gives the final hidden state and the name of the output matrix. One with an encoder also
has `encoder(g, config, ids, mask)`, which gives each layer's keys and values.
"""

from typing import NamedTuple


class Architecture(NamedTuple):
    module: str
    prefix: str  # that a task head puts before the weights' names
    context_key: str | None  # where config.json gives the number of positions
    has_encoder: bool = False


DECODERS = {
    "gpt2": Architecture("gpt2", "transformer.", "n_positions"),
    "llama": Architecture("llama", "model.", "max_position_embeddings"),
    "t5": Architecture("t5", "", None, has_encoder=True),
    "bart": Architecture("bart", "model.", "max_position_embeddings", has_encoder=True),
}
