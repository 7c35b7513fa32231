"""Hub checkpoints, decoded with the tree cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.beam.backend import Backend
from workbench.beam.options import Options
from workbench.beam.tree_cache import TreeDecoder, padded, token_feeds
from workbench.models.decoders import DECODERS
from workbench.models.safetensors_files import weight_files
from workbench.models.source import Folder
from workbench.models.tokenizer import Tokenizer
from workbench.optimizer.tuning import Plain, Tuned
from workbench.runtime.options import Runtime

MAX_SOURCE_TOKENS = 8192  # for encoders with no table of positions; attention's memory grows with its square
MAX_BEAM_SIZE = 1024  # each beam attends over the slots of all
LANE_PATHS = 32  # in int8, from this many on each core, the search and the small operators outweigh reading weights
BATCH_PATHS, CUDA_BATCH_PATHS, BATCH_CACHE_BYTES, BATCH_SOURCE_TOKENS = 128, 512, 512 << 20, 4096


class CheckpointBackend(Backend):
    def __init__(self, folder: Folder, config: dict[str, Any], tokenizer: Tokenizer | None, runtime: Runtime) -> None:
        architecture = DECODERS[config["model_type"]]
        self.has_encoder, self._runtime = architecture.has_encoder, runtime
        self.context = config.get(architecture.context_key or "") or MAX_SOURCE_TOKENS
        self._folder, self._config, self._tokenizer = folder, config, tokenizer
        calibrated_with = tokenizer.fingerprint() if tokenizer and runtime.precision == "int8" else None
        key = [folder.fingerprint(weight_files(folder)), config, calibrated_with]
        self._encoder = Tuned(["source", key], self._plain_encoder, runtime) if self.has_encoder else None
        self._decoder = Tuned(["decoder", key], self._plain_decoder, runtime)
        self._caches, self.width = self._decoder.notes["caches"], self._decoder.notes["width"]
        for tuned in filter(None, (self._encoder, self._decoder)):
            tuned.session()

    def lanes(self, prompts: int, options: Options) -> int:
        """A user's `adjust` is only ever called from the user's own thread."""
        threads = self._runtime.threads
        is_worth_it = self._runtime.precision == "int8" and prompts // threads * options.beam_size >= LANE_PATHS
        return threads if is_worth_it and options.adjust is None else 1

    def batch_size(self, prompt_length: int, options: Options) -> int:
        slot_bytes = 4 * sum(heads * size for heads, size in self._caches)
        by_memory = BATCH_CACHE_BYTES // (slot_bytes * (prompt_length + options.max_new_tokens + 8 * options.beam_size))
        by_paths = (CUDA_BATCH_PATHS if self._runtime.on_cuda else BATCH_PATHS) // options.beam_size
        return max(1, min(by_memory, by_paths, BATCH_SOURCE_TOKENS // prompt_length))

    def decoder(self, prompts: Sequence[list[int]], start: list[int], options: Options, **given: Any) -> TreeDecoder:
        if options.beam_size > MAX_BEAM_SIZE:
            raise ValueError(
                f"beam_size must be at most {MAX_BEAM_SIZE:,} for a transformer, not {options.beam_size:,}."
            )
        threads = 1 if given["lanes"] > 1 else None
        session, width = self._decoder.session(threads), options.beam_size
        if self._encoder is None:
            return TreeDecoder(session, self._caches, prompts, width)
        return TreeDecoder(session, self._caches, [start] * len(prompts), width, self._encode(prompts, threads))

    def _encode(self, prompts: Sequence[list[int]], threads: int | None = None) -> tuple[dict[str, Any], np.ndarray]:
        assert self._encoder is not None
        session, feeds = self._encoder.session(threads), padded(prompts)
        return dict(zip(session.outputs, session.run(feeds), strict=True)), feeds["mask"]

    def _samples(self) -> list[list[int]]:
        from workbench.optimizer.calibration import sample_texts

        if (tokenizer := self._tokenizer) is None:
            return []
        contents = tokenizer.encode(sample_texts(), max(1, min(128, self.context or 128) - 3))
        return [tokenizer.prefix + content + tokenizer.suffix for content in contents if content]

    def _plain_encoder(self) -> Plain:
        from workbench.models.decoder_graph import build_source_encoder

        model = build_source_encoder(self._folder, self._config)
        return Plain(model, {}, lambda: [padded([ids]) for ids in self._samples()])

    def _plain_decoder(self) -> Plain:
        from workbench.models.decoder_graph import build_decoder

        model, notes = build_decoder(self._folder, self._config)
        return Plain(model, notes, lambda: [self._whole_text_feeds(ids, notes) for ids in self._samples()])

    def _whole_text_feeds(self, ids: list[int], notes: dict[str, Any]) -> dict[str, Any]:
        """For calibration. With an encoder, the decoder reads the source back."""
        feeds: dict[str, Any] = {}
        if self.has_encoder:
            feeds = self._encode([ids])[0] | {"source_mask": np.zeros((1, 1, len(ids), len(ids)), np.float32)}
            ids = [self._config.get("decoder_start_token_id") or 0, *ids[:-1]]
        every = np.arange(len(ids))[None]
        feeds |= token_feeds(np.array([ids]), every, every, np.tri(len(ids), dtype=bool)[None], notes["caches"][0][0])
        empty = np.zeros((1, notes["caches"][0][0], len(ids), notes["caches"][0][1]), np.float32)
        feeds |= {"wanted": every[0], "slot_positions": every}
        return {name: feeds.get(name, empty) for name in notes["inputs"]}
