"""What a user waits for besides the main calls: widgets, drawings, cold starts, odd inputs and executors."""

import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import workbench as wb
from corpus import cached_paragraphs
from harness import CORES, ROUNDS, WORK, run, table, timed
from workbench.course import networks

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def widgets():
    generator = wb.SequenceGenerator("distilbert/distilgpt2")
    moves = {
        "pooling": (wb.views.explore_pooling(wb.EmbeddingModel(MINILM)), "pooling", ["max", "first", "last"]),
        "beams, a new search": (wb.views.explore_beams(generator, "The bridge"), "beam_size", [2, 4, 5]),
        "beams, a step of 16 × 32": (wb.views.explore_beams(generator, "The bridge", 16, 32), "step", [31, 30, 29]),
        "rewrites": (wb.views.explore_rewrites(networks.untidy_network()), "step", [2, 4, 6]),
        "NCE": (wb.views.explore_nce(), "k", [2, 10, 25]),
        "training": (wb.views.explore_training(), "warmup", [10, 20, 30]),
    }
    rows = []
    for name, (explorer, control, values) in moves.items():
        seconds = timed(lambda c=explorer.controls[control], v=itertools.cycle(values): setattr(c, "value", next(v)), 3)  # noqa: B008
        rows.append([f"widget: {name}", f"{seconds * 1e3:.0f}"])
    large = networks.conv_stack(700, 2, 4)
    optimized = wb.optimize(large)
    rows.append(
        [
            "diff of 2,100 nodes, drawn",
            f"{timed(lambda: wb.diff(large, optimized).save(WORK / 'diff.svg'), 3) * 1e3:.0f}",
        ]
    )
    starts = {
        "import workbench": "",
        "a first search": "wb.SequenceGenerator('distilbert/distilgpt2').generate('A', max_new_tokens=1)",
    }
    for name, code in starts.items():
        command = [sys.executable, "-c", f"import workbench as wb; {code}"]
        rows.append([name, f"{timed(lambda command=command: subprocess.run(command, check=True), 3) * 1e3:.0f}"])
    table("Waiting", ["", "ms"], rows)


def executors():
    from distributed import Client, LocalCluster

    texts, prompts = cached_paragraphs()[:2000], [text[:60] for text in cached_paragraphs()[:32]]
    model, generator = wb.EmbeddingModel(MINILM), wb.SequenceGenerator("distilbert/distilgpt2")
    cluster = LocalCluster(n_workers=CORES, threads_per_worker=1, dashboard_address=None, host="127.0.0.1")
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool, cluster, Client(cluster) as client:
        rows = []
        for name, work, items in (("encode", model.encode, texts), ("generate", generator.generate, prompts)):
            calls = [partial(work, items, executor=executor) for executor in (None, pool, client)]
            seconds = np.median([list(map(timed, calls)) for _ in range(1 + ROUNDS)][1:], axis=0)  # the first loads
            rows.append([name, *(f"{seconds[0] / each:.0%}" for each in seconds[1:])])
    table(f"{CORES} one-thread workers, as a share of the local rate", ["", "ProcessPoolExecutor", "Dask"], rows)


if __name__ == "__main__":
    run(globals(), [widgets, executors])
