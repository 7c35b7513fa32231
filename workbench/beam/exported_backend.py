"""Decoders as Optimum exports them: merged or split, with or without an encoder, with or without a cache."""

import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.beam.backend import Backend, tuned_file
from workbench.beam.options import Options
from workbench.beam.selection import log_softmax
from workbench.beam.step_decoder import StepDecoder
from workbench.models.source import Source
from workbench.runtime.checks import listing
from workbench.runtime.options import Runtime
from workbench.runtime.session import Port, Session

_FILES = ("decoder_model_merged.onnx", "model.onnx", "decoder_model.onnx")
USUAL_FILES = (*_FILES, *(f"onnx/{name}" for name in _FILES))
_PAST = "past_key_values"
_KNOWN = {"input_ids", "decoder_input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"}
_KNOWN |= {"encoder_hidden_states", "encoder_attention_mask", "token_type_ids"}


class ExportedBackend(Backend):
    def __init__(self, source: Source, name: str | None, config: dict[str, Any], runtime: Runtime) -> None:
        def sibling(old: str, new: str) -> str | None:
            """The file that goes with this one, such as encoder_model_int8.onnx for decoder_model_int8.onnx."""
            folder, base = posixpath.split(name or "")
            found = posixpath.join(folder, base.replace("_merged", "").replace(old, new))
            return found if old in base and source.folder and source.folder.has(found) else None

        if "decoder_with_past_model" in (name or ""):
            name = sibling("decoder_with_past_model", "decoder_model") or name
        tuned, self._config = tuned_file(source, name, runtime), config
        self._first = self._later = tuned.session()
        if not _pasts(self._first) and (later := sibling("decoder_model", "decoder_with_past_model")):
            self._later = tuned_file(source, later, runtime).session()
        self.has_encoder, self._encoder = "encoder_hidden_states" in self._first.inputs, None
        if self.has_encoder and (encoder := sibling("decoder_model", "encoder_model")):
            self._encoder = tuned_file(source, encoder, runtime).session()
        if not {"input_ids", "decoder_input_ids"} & self._first.inputs.keys():
            raise ValueError(
                f"{source.label} takes {listing(self._first.inputs)}, and no input_ids. For a recurrent model, "
                "pass states={'its state input': 'its state output'}, vocabulary=, bos= and eos=."
            )
        self._logits = "logits" if "logits" in self._first.outputs else next(iter(self._first.outputs))
        shape, limits = self._first.outputs[self._logits].shape, tuned.notes["limits"]
        self.width = shape[-1] if shape and isinstance(shape[-1], int) else limits.get("input_ids")
        stated = config.get("max_position_embeddings") or (not self.has_encoder and config.get("n_positions"))
        self.context = stated or limits.get("position_ids")

    def decoder(self, prompts: Sequence[list[int]], start: list[int], options: Options, **given: Any) -> StepDecoder:
        fixed = {name: np.asarray(array) for name, array in (given.get("inputs") or {}).items()}
        ids = np.array(prompts)
        shared = self._encode(ids, fixed) if self.has_encoder else {}  # one row, repeated for the paths
        known = _KNOWN | fixed.keys()
        for name in (name for name in self._first.inputs if name not in known and not name.startswith(_PAST)):
            raise ValueError(f"The model also takes {name!r}. Pass it as generate(inputs={{{name!r}: array}}).")

        return StepDecoder(
            lambda tokens, state: self._step(tokens, state, shared, fixed),
            lambda: self._run(self._first, np.array([start]) if self.has_encoder else ids, {}, shared, fixed),
        )

    def _step(self, tokens: np.ndarray, state: Any, shared: dict[str, Any], fixed: dict[str, Any]) -> tuple[Any, Any]:
        history, past = state
        return self._run(self._later, np.hstack([history, tokens[:, None]]), past, shared, fixed)

    def _run(
        self, session: Session, history: np.ndarray, past: dict[str, Any], shared: dict[str, Any], fixed: dict[str, Any]
    ) -> tuple[Any, Any]:
        paths, length = history.shape
        new = np.arange(length - 1 if past else 0, length)
        feeds: dict[str, Any] = dict.fromkeys(("input_ids", "decoder_input_ids"), history[:, new])
        feeds |= {"attention_mask": np.ones_like(history), "token_type_ids": np.zeros((paths, len(new)))}
        feeds |= {"position_ids": np.tile(new, (paths, 1)), "cache_position": new, "use_cache_branch": [bool(past)]}
        for name in shared.keys() & session.inputs.keys():
            if len(shared[name]) != paths:
                shared[name] = np.repeat(shared[name][:1], paths, axis=0)
        feeds |= (past or {name: self._empty(port) for name, port in _pasts(session).items()}) | shared | fixed
        # What the encoder contributed is computed once. Later, a merged decoder gives placeholders for it.
        wanted = [name for name in _pasts(self._later) if name not in shared]
        presents = [name.replace(_PAST, "present") for name in wanted]
        logits, *caches = session.run(_typed(session, feeds), [self._logits, *presents])
        updated = dict(zip(wanted, caches, strict=True))
        shared |= {name: updated.pop(name) for name in wanted if ".encoder." in name}
        return log_softmax(logits[:, -1] if logits.ndim == 3 else logits), (history, updated)

    def _encode(self, ids: np.ndarray, fixed: dict[str, Any]) -> dict[str, np.ndarray]:
        if "encoder_hidden_states" in fixed:
            hidden = fixed.pop("encoder_hidden_states")
        elif self._encoder is None:
            raise FileNotFoundError(
                "This decoder needs encoder_model.onnx beside it, or generate(inputs={'encoder_hidden_states': ...})."
            )
        else:
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)} | fixed
            hidden = self._encoder.run(_typed(self._encoder, feeds))[0]
        mask = fixed.pop("encoder_attention_mask", np.ones(hidden.shape[:2], np.int64))
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}

    def _empty(self, port: Port) -> np.ndarray:
        """A cache of no tokens: [1, heads, 0, size]."""
        shape = [size if isinstance(size, int) else 0 if axis else 1 for axis, size in enumerate(port.shape)]
        if shape.count(0) > 1:
            config = self._config
            heads = config.get("num_attention_heads") or config.get("n_head") or config.get("num_heads")
            if not heads or len(shape) != 4:
                raise ValueError(
                    f"The shape of {port.name!r} is {list(port.shape)}, and no config.json gives its sizes."
                )
            size = (
                config.get("head_dim") or config.get("d_kv") or (config.get("hidden_size") or config["n_embd"]) // heads
            )
            shape = [1, shape[1] or config.get("num_key_value_heads") or heads, 0, shape[3] or size]
        return np.zeros(shape, port.dtype)


def _pasts(session: Session) -> dict[str, Port]:
    return {name: port for name, port in session.inputs.items() if name.startswith(_PAST)}


def _typed(session: Session, feeds: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(feeds[name], port.dtype) for name, port in session.inputs.items() if name in feeds}
