"""wb.beam_search."""

from typing import Any

import numpy as np

from workbench.beam.constraints import Constraints
from workbench.beam.options import Options, Special, token_ids
from workbench.beam.results import Beams
from workbench.beam.search import Search, steps
from workbench.beam.step_decoder import Step, StepDecoder, rows_of
from workbench.beam.words import Words
from workbench.runtime.progress import Progress


def beam_search(
    step: Step,
    state: Any = None,
    bos: int | str = 0,
    eos: Any = 1,
    vocabulary: Any = None,
    *,
    separator: str = " ",
    encoding: str = "utf-8-sig",
    **options: Any,
) -> Beams:
    """The best sequences under `step(tokens, state) -> (log_probs, state)`.

    `tokens` is the last token of each live path, starting from `[bos]`, and `log_probs` is [paths, vocabulary].
    `state` is None, or an array, tuple or dict of arrays with one row per path. `eos` is one end token, several or
    None. The options are those of `SequenceGenerator.generate`.
    """
    if not callable(step):
        raise TypeError("step must be a function: step(tokens, state) -> (log_probs, state).")
    checked, words = Options.checked(**options), Words(vocabulary, separator, encoding)
    start = token_ids("bos", [bos], words)
    constraints = Constraints(
        checked, Special(start[0], token_ids("eos", eos, words)), words, start, checked.max_new_tokens
    )
    decoder = StepDecoder(step, lambda: step(np.array(start), rows_of(state, np.array([0]), 1)))
    search = Search(constraints)
    with Progress("steps", checked.max_new_tokens) as progress:
        for count in steps([search], decoder):
            progress.advance(count)
    return search.result()
