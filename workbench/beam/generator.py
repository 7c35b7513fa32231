"""SequenceGenerator: prompts in, the best continuations out."""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from workbench.beam.backend import Backend, tuned_file
from workbench.beam.checkpoint_backend import CheckpointBackend
from workbench.beam.constraints import Constraints
from workbench.beam.exported_backend import USUAL_FILES, ExportedBackend
from workbench.beam.options import Options, Special, token_ids
from workbench.beam.recurrent_backend import RecurrentBackend
from workbench.beam.results import Beams
from workbench.beam.search import Search, steps
from workbench.beam.words import Words
from workbench.models.decoders import DECODERS
from workbench.models.parcel import ModelParcel
from workbench.models.safetensors_files import no_weights, weight_files
from workbench.models.source import open_source
from workbench.models.tokenizer import find_tokenizer
from workbench.runtime import checks
from workbench.runtime.executors import Workers
from workbench.runtime.options import Runtime
from workbench.runtime.progress import Progress
from workbench.runtime.threads import for_each


class SequenceGenerator:
    """Beam search over a hub checkpoint, a decoder that Optimum exported, or a recurrent ONNX model.

    A recurrent model needs `states`, from each state input's name to its output's, and usually `vocabulary`: words, or
    a file with one a line. `scores` says whether it gives "logits" or "probabilities", if its values leave any doubt.
    `bos` and `eos` default to the model's configuration. `runtime`: device, precision, optimization and threads.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any = None,
        *,
        vocabulary: Any = None,
        bos: int | str | None = None,
        eos: Any = None,
        states: Mapping[str, str] | None = None,
        scores: str | None = None,
        separator: str = " ",
        encoding: str = "utf-8-sig",
        revision: str | None = None,
        file: str | None = None,
        **runtime: Any,
    ) -> None:
        if tokenizer is not None and vocabulary is not None:
            raise ValueError("Pass tokenizer or vocabulary, not both.")
        if states is not None and not isinstance(states, Mapping):
            raise TypeError("states must be a dict from each state input's name to its output's.")
        options = Runtime.choose(**runtime)
        self._runtime_options, self._states, self._scores = runtime, states, scores
        self._identity = uuid.uuid4().hex
        self._source = open_source(source, revision, file)
        home = self._source.home()
        self._config = home.json("config.json") if home else {}
        self._tokenizer = find_tokenizer(self._source, tokenizer) if vocabulary is None else None
        self._speller: Any = self._tokenizer or Words(vocabulary, separator, encoding)
        self._load(options)
        settings = self._config | (home.json("generation_config.json") if home else {})
        start = settings.get("decoder_start_token_id") if self._backend.has_encoder else None
        defaults = (0, 1) if self._is_recurrent else (None, None)  # as in beam_search
        first = next(
            (each for each in (bos, start, settings.get("bos_token_id"), defaults[0]) if each is not None), None
        )
        last = eos if eos is not None else settings.get("eos_token_id", defaults[1])
        forced = [
            token_ids(name, settings.get(name), self._speller)
            for name in ("forced_bos_token_id", "forced_eos_token_id")
        ]
        self._special = Special(
            None if first is None else token_ids("bos", [first], self._speller)[0],
            token_ids("eos", last, self._speller),
            *(ids[0] if ids else None for ids in forced),
        )
        if width := self._backend.width:
            Constraints(Options(), self._special, self._speller, (), 1).check_width(width)

    def _load(self, runtime: Runtime) -> None:
        source, config = self._source, self._config
        folder, self.device = source.folder, runtime.device
        is_known = config.get("model_type") in DECODERS and self._states is None and not source.file
        if folder is not None and is_known and weight_files(folder):
            self._backend: Backend = CheckpointBackend(folder, config, self._tokenizer, runtime)
            return
        name = source.onnx_file(USUAL_FILES)
        if folder is not None and name is None:
            raise (
                no_weights(folder)
                if is_known or not config
                else ValueError(
                    f"{folder.label} is a {config.get('model_type')!r} model with no ONNX file. Checkpoints of "
                    f"{', '.join(DECODERS)} load directly. Export any other with "
                    f"`optimum-cli export onnx --model {folder.label} out/` and pass that folder."
                )
            )
        if self._states is not None:
            self._backend = RecurrentBackend(tuned_file(source, name, runtime).session(), self._states, self._scores)
        else:
            self._backend = ExportedBackend(source, name, config, runtime)

    @property
    def _is_recurrent(self) -> bool:
        return isinstance(self._backend, RecurrentBackend)

    def generate(
        self,
        prompt: Any = "",
        beam_size: int = 4,
        max_new_tokens: int = 32,
        n_best: int | None = None,
        min_new_tokens: int = 0,
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
        candidates: str = "overall",
        *,
        state: Any = None,
        inputs: Mapping[str, Any] | None = None,
        executor: Any = None,
        **more: Any,
    ) -> Any:
        """The `n_best` continuations of a prompt, which is text or ids. A list of prompts gives a list.

        `candidates="overall"` is transformers' search, and "per_path" the classic one. `more`: no_repeat_ngram_size,
        repetition_penalty, banned, required, stop, groups, diversity_penalty and adjust. For ONNX models, `state` is
        the starting state, and `inputs` the other arrays to feed at every step. `executor`, a
        concurrent.futures.Executor or a Dask client, spreads a list of prompts over its workers.
        """
        options = Options.checked(
            beam_size=beam_size,
            max_new_tokens=max_new_tokens,
            n_best=n_best,
            min_new_tokens=min_new_tokens,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            candidates=candidates,
            **more,
        )
        if (state is not None and not self._is_recurrent) or (inputs and isinstance(self._backend, CheckpointBackend)):
            raise ValueError("state= is for recurrent ONNX models, and inputs= for ONNX models.")
        if isinstance(prompt, bytes | Mapping | set) or not isinstance(prompt, Iterable):
            raise TypeError(f"prompt must be text, token ids, or a list of either, not {type(prompt).__name__}.")
        entries = [prompt] if isinstance(prompt, str) else list(prompt)
        are_ids = bool(entries) and all(isinstance(entry, Integral) for entry in entries)
        is_single = are_ids or isinstance(prompt, str)
        names = ["prompt"] if is_single else [f"prompt[{index}]" for index in range(len(entries))]
        prompts = [self._ids(name, entry) for name, entry in zip(names, [entries] if are_ids else entries, strict=True)]
        search = self._search if executor is None else partial(self._search_on, Workers(executor))
        with Progress("steps", len(prompts) * options.max_new_tokens) as progress:
            results = search(prompts, options, {"state": state, "inputs": inputs}, progress.advance)
        return results[0] if is_single else results

    def _ids(self, name: str, prompt: Any) -> list[int]:
        backend, speller, bos = self._backend, self._speller, self._special.bos
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            if (
                checks.text(name, prompt)
                and isinstance(speller, Words)
                and speller.words is None
                and not self._is_recurrent
            ):
                raise ValueError("This model came with no tokenizer. Pass tokenizer= when loading it, or give ids.")
            ids = [*speller.prefix, *speller.encode([prompt])[0], *speller.suffix]
        else:
            ids = [checks.whole_number(f"each id of {name}", token, 0) for token in prompt]
        if bos is None and (backend.has_encoder or not ids):
            raise ValueError("The model's configuration names no begin token. Pass bos= when loading it.")
        if bos is not None and (not ids or (self._is_recurrent and ids[0] != bos)):
            ids = [bos, *ids]
        if backend.width and max(ids[self._is_recurrent :], default=0) >= backend.width:
            raise ValueError(f"{name} has the id {max(ids):,}, but the model has {backend.width:,} tokens.")
        if backend.context and len(ids) + (not backend.has_encoder) > backend.context:
            raise ValueError(
                f"{name} has {len(ids):,} tokens, which leaves no room in the model's context of {backend.context:,}."
            )
        return ids

    def _search(
        self,
        prompts: list[list[int]],
        options: Options,
        given: dict[str, Any],
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[Beams]:
        backend, start = self._backend, [self._special.bos or 0]
        lanes = backend.lanes(len(prompts), options)
        results: dict[int, Beams] = {}
        failed = threading.Event()

        def search_batch(batch: list[int]) -> None:
            searches = []
            for index in batch:
                context = start if backend.has_encoder else prompts[index]
                limit = min(options.max_new_tokens, (backend.context or 2**62) - len(context))
                searches.append(Search(Constraints(options, self._special, self._speller, context, limit)))
            decoder = backend.decoder([prompts[index] for index in batch], start, options, lanes=lanes, **given)
            for count in steps(searches, decoder):
                advance(count)
                if failed.is_set():
                    return
            results.update(zip(batch, (search.result() for search in searches), strict=True))

        for_each(search_batch, self._shares(prompts, options, lanes), lanes, failed)
        return [results[index] for index in range(len(prompts))]

    def _search_on(
        self,
        workers: Workers,
        prompts: list[list[int]],
        options: Options,
        given: dict[str, Any],
        advance: Callable[[int], None],
    ) -> list[Beams]:
        parts = self._shares(prompts, options, workers.count)
        jobs = [([prompts[index] for index in part], options, given) for part in parts]
        results: dict[int, Beams] = {}
        for index, found in workers.run(
            self._identity, partial(ModelParcel, self, self._source), SequenceGenerator._search, jobs
        ):
            results |= dict(zip(parts[index], found, strict=True))
            advance(len(found) * options.max_new_tokens)
        return [results[index] for index in range(len(prompts))]

    def _shares(self, prompts: list[list[int]], options: Options, count: int) -> list[list[int]]:
        """Batches, cut so that `count` threads or workers each have one."""
        share = -(-len(prompts) // count)
        return [batch[i : i + share] for batch in self._batches(prompts, options) for i in range(0, len(batch), share)]

    def _batches(self, prompts: list[list[int]], options: Options) -> Iterator[list[int]]:
        """Longest first. A much shorter prompt starts a new batch, since it would run padded to the longest."""
        batch: list[int] = []
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            longest = len(prompts[batch[0]]) if batch else 0
            padding = sum(longest - len(prompts[each]) for each in (*batch, index))
            if batch and (
                len(batch) == self._backend.batch_size(longest, options) or padding > 12 * options.max_new_tokens
            ):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def __repr__(self) -> str:
        return f"SequenceGenerator({self._source.label!r}, device={self.device!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load(Runtime.choose(**self._runtime_options))
