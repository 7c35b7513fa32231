"""EmbeddingModel: texts in, vectors out."""

import operator
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.embedding.batching import Layout
from workbench.embedding.encoder import Encoder
from workbench.embedding.fitting import Fitted, fit_texts
from workbench.embedding.inputs import as_rows, as_texts, windows
from workbench.embedding.similarity import unit_rows
from workbench.models.encoder_source import EncoderSource
from workbench.models.parcel import ModelParcel
from workbench.models.sentence_spec import POOLINGS
from workbench.models.source import open_source
from workbench.models.tokenizer import Tokenizer, find_tokenizer
from workbench.runtime import checks
from workbench.runtime.executors import Workers
from workbench.runtime.files import PathLike
from workbench.runtime.options import Runtime
from workbench.runtime.progress import Progress

JOB_CHARACTERS = 150_000  # the most that a worker is sent at a time


class TokenVectors(NamedTuple):
    tokens: list[str]
    vectors: np.ndarray  # [tokens, width]

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.vectors, index=pd.Index(self.tokens, name="token"))


class _Request(NamedTuple):
    """One call's settings, fixed at its start: another thread may change the model's pooling meanwhile."""

    pooling: str
    prompt: str
    normalize: bool | None
    long_texts: str
    max_length: int


class EmbeddingModel:
    """Sentence vectors from a Hugging Face name, a folder, an .onnx file, bytes or an onnx.ModelProto.

    `pooling` and `max_length` default to the model's own. `tokenizer` is a name, folder, file or object, for a source
    that has none. `revision` and `file` pick a commit and an ONNX file. `runtime`: device, precision, optimization
    and threads.
    """

    def __init__(
        self,
        source: Any,
        pooling: str | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        *,
        revision: str | None = None,
        file: str | None = None,
        **runtime: Any,
    ) -> None:
        options = Runtime.choose(**runtime)
        self._located = located = EncoderSource.locate(open_source(source, revision, file))
        self._tokenizer = find_tokenizer(located.source, tokenizer, located.spec.subfolder, located.spec.lower_case)
        self._encoder = Encoder(located, self._tokenizer, options)
        self._spec = self._encoder.spec
        self._pooling = "pooled" if "pooled" in self._encoder.widths else self._spec.pooling
        if pooling is not None:
            self.pooling = pooling
        self.max_length = max_length  # type: ignore[assignment]
        self._runtime_options, self._identity = runtime, uuid.uuid4().hex

    @property
    def pooling(self) -> str | None:
        """One of "mean", "max", "first" and "last". None for a graph that pools by itself."""
        return None if self._pooling == "pooled" else self._pooling

    @pooling.setter
    def pooling(self, pooling: str | None) -> None:
        if self._pooling == "pooled":
            raise ValueError("This model's only output is already pooled, so its pooling cannot be set.")
        pooling = self._spec.pooling if pooling is None else pooling
        checks.one_of("pooling", pooling, dict.fromkeys((*POOLINGS, self._spec.pooling)))
        if pooling not in self._encoder.widths:
            raise ValueError(f"This model's Dense layer takes {self._spec.pooling}, so pooling cannot be {pooling!r}.")
        self._pooling = pooling

    @property
    def max_length(self) -> int:
        """Texts are cut to this many tokens, the special ones included."""
        return self._max_length

    @max_length.setter
    def max_length(self, max_length: int | None) -> None:
        tokenizer, longest = self._tokenizer, self._encoder.longest
        if max_length is None:
            max_length = self._located.max_length(self._spec, tokenizer and tokenizer.max_length, longest)
        special = len(tokenizer.prefix + tokenizer.suffix) if tokenizer else 0
        self._max_length = checks.whole_number("max_length", max_length, special + 1, longest)

    @property
    def dimension(self) -> int:
        width = self._encoder.widths[self._pooling]
        return min(width, self._spec.truncate_dim or width)

    @property
    def supports_token_types(self) -> bool:
        return "token_type_ids" in self._encoder.layout.inputs

    @property
    def device(self) -> str:
        return self._encoder.runtime.device

    @property
    def prompts(self) -> dict[str, str]:
        """The model's own prompts, by the names that `prompt_name` takes."""
        return dict(self._spec.prompts)

    def encode(
        self,
        texts: str | Iterable[str],
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        long_texts: str = "truncate",
        executor: Any = None,
    ) -> np.ndarray:
        """A string gives [dimension], and any iterable of strings [n, dimension], in float32.

        `prompt` is put before each text; `prompt_name` picks one of the model's own. `normalize` defaults to what the
        model does. A text over `max_length` is cut ("truncate"), embedded in pieces ("chunk") or refused ("error").
        `executor`, a concurrent.futures.Executor or a Dask client, spreads the work over its workers.
        """
        checks.one_of("long_texts", long_texts, ("truncate", "chunk", "error"))
        checks.one_of("normalize", normalize, (None, True, False))
        request = _Request(self._pooling, self._prompt(prompt, prompt_name), normalize, long_texts, self.max_length)
        encode_window = self._encode_window if executor is None else partial(self._encode_on, Workers(executor))
        result, cut = np.empty((0, self.dimension), np.float32), 0
        with Progress("texts", operator.length_hint(texts) or None) as bar:
            for window in windows(as_texts(texts)):
                vectors, cut_here = encode_window(
                    window, range(len(result), len(result) + len(window)), request, bar.advance
                )
                result.resize((len(result) + len(vectors), vectors.shape[1]), refcheck=False)  # grows in place
                result[-len(vectors) :] = vectors
                cut += cut_here
        self._warn_of_cuts(cut, len(result))
        return result[0] if isinstance(texts, str) else result

    def tokenize(self, texts: str | Iterable[str]) -> dict[str, np.ndarray]:
        """The arrays that `forward` takes, padded on the right. No prompt is added."""
        rows, _, cut = self._rows(list(as_texts(texts)))
        self._warn_of_cuts(cut, len(rows.ids))
        roles = ["input_ids", "attention_mask", *["token_type_ids"] * self.supports_token_types]
        if not rows.ids:
            return {role: np.zeros((0, 0), np.int64) for role in roles}
        return Layout({role: [role, "int64"] for role in roles}).feeds(rows, range(len(rows.ids)))

    def token_vectors(self, text: str) -> TokenVectors:
        """The text's tokens, and the vector of each before pooling."""
        if "tokens" not in self._encoder.widths:
            raise ValueError("This model's only output is already pooled, so it has no token vectors.")
        rows, _, cut = self._rows([checks.text("text", text)])
        self._warn_of_cuts(cut, 1)
        return TokenVectors(self._required_tokenizer().tokens(rows.ids[0]), self._encoder.token_vectors(rows))

    def forward(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> np.ndarray:
        """[n, tokens] ids to [n, dimension]: pooled, but not normalized."""
        pad_id = self._tokenizer.pad_id if self._tokenizer else 0
        rows = as_rows(input_ids, attention_mask, token_type_ids, self._encoder.limits, pad_id)
        length, longest = max(map(len, rows.ids), default=0), self._encoder.longest
        if longest and length > longest:
            raise ValueError(f"input_ids has {length:,} tokens in a row, but the model takes at most {longest:,}.")
        return self._encoder.embed(rows, self._pooling)[:, : self._spec.truncate_dim]

    def export(self, folder: PathLike) -> Path:
        """Write model.onnx, in float32 and standard operators with the pooling inside, and the tokenizer."""
        from workbench.embedding.graphs import encoder_for_export, export_encoder

        if self._located.fingerprint() != self._encoder.fingerprint:
            raise RuntimeError(f"{self._located.source.label} has changed since it was loaded. Load it again.")
        encoder = encoder_for_export(self._located, pooling=self.pooling or "mean", max_length=self.max_length)
        export_encoder(encoder, self._tokenizer, Path(folder).expanduser())
        return Path(folder)

    def __repr__(self) -> str:
        runtime = self._encoder.runtime
        return (
            f"EmbeddingModel({self._located.source.label!r}, pooling={self.pooling!r}, dimension={self.dimension}, "
            f"max_length={self.max_length}, precision={runtime.precision!r})"
        )

    def __copy__(self) -> Self:
        """A model with its own pooling and max_length, over the same loaded graph."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._encoder = Encoder(self._located, self._tokenizer, Runtime.choose(**self._runtime_options))

    def _prompt(self, prompt: str | None, prompt_name: str | None) -> str:
        if prompt is not None:
            if prompt_name is not None:
                raise ValueError("Pass prompt or prompt_name, not both.")
            return checks.text("prompt", prompt)
        name = self._spec.default_prompt_name if prompt_name is None else prompt_name
        if name is not None and name not in self._spec.prompts:
            known = checks.listing(self._spec.prompts) or "none"
            raise ValueError(
                f"prompt_name {name!r} is not one of the model's prompts ({known}). For text, use prompt=."
            )
        return "" if name is None else self._spec.prompts[name]

    def _required_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("This model came with no tokenizer. Pass tokenizer= when loading it, or call forward.")
        return self._tokenizer

    def _encode_on(
        self,
        workers: Workers,
        texts: list[str],
        positions: Sequence[int],
        request: _Request,
        advance: Callable[[int], None],
    ) -> tuple[np.ndarray, int]:
        """A job holds texts of like length, which batch well, and the longest go first."""
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        costs = [min(len(texts[index]), 6 * request.max_length) + 10 for index in order]
        parts = [order[share] for share in workers.shares(costs, JOB_CHARACTERS)]
        jobs = [([texts[index] for index in part], [positions[index] for index in part], request) for part in parts]
        pack = partial(ModelParcel, self, self._located.source)
        done = {}
        for index, result in workers.run(self._identity, pack, EmbeddingModel._encode_window, jobs):
            done[index] = result
            advance(len(parts[index]))
        vectors = np.concatenate([done[index][0] for index in range(len(jobs))])
        return vectors[np.argsort(order)], sum(cut for _, cut in done.values())

    def _encode_window(
        self,
        texts: list[str],
        positions: Sequence[int],
        request: _Request,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> tuple[np.ndarray, int]:
        rows, pieces, cut = self._rows(texts, positions, request)
        if len(rows.ids) == len(texts):
            vectors = self._encoder.embed(rows, request.pooling, advance)
        else:
            weights = np.array([length for lengths in pieces for length in lengths], np.float32)[:, None]
            starts = np.cumsum([0, *map(len, pieces[:-1])])
            vectors = np.add.reduceat(self._encoder.embed(rows, request.pooling) * weights, starts)
            vectors /= np.add.reduceat(weights, starts)
            advance(len(texts))
        if self._spec.normalize and request.normalize is None:
            vectors = unit_rows(vectors)
        vectors = vectors[:, : self._spec.truncate_dim]
        return unit_rows(vectors) if request.normalize else vectors, cut

    def _rows(self, texts: list[str], positions: Sequence[int] = (), request: _Request | None = None) -> Fitted:
        _, prompt, _, long_texts, max_length = request or _Request(self._pooling, "", None, "truncate", self.max_length)
        tokenizer, vocabulary = self._required_tokenizer(), self._encoder.limits.get("input_ids")
        fitted = fit_texts(tokenizer, texts, positions, prompt, long_texts, max_length, self._encoder.runtime.threads)
        if prompt and not self._spec.include_prompt:
            fitted.rows.unpooled = len(tokenizer.prefix) + len(tokenizer.encode([prompt])[0])
        if vocabulary and tokenizer.size > vocabulary:
            for top in (max(ids) for ids in fitted.rows.ids if ids and max(ids) >= vocabulary):
                raise ValueError(
                    f"The tokenizer gave the id {top:,}, but the model has {vocabulary:,} tokens. They do not match."
                )
        return fitted

    def _warn_of_cuts(self, cut: int, total: int) -> None:
        if cut:
            warnings.warn(
                f"{cut:,} of {total:,} texts had more than {self.max_length} tokens and were cut. "
                "encode(..., long_texts='chunk') embeds all of a text.",
                stacklevel=3,
            )
