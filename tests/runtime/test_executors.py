import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from graphs import model, normal
from workbench.embedding import model as embedding
from workbench.runtime import executors

TEXTS = [" ".join(["cat", "dog", "sat"][(i + j) % 3] for j in range(i % 23)) for i in range(900)]


@pytest.fixture(scope="module")
def dask():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(params=["processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("dask")
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "JOB_CHARACTERS", 1000)
    return wb.EmbeddingModel(tiny.encoder_folder(tmp_path / "encoder"))


def test_same_results_in_the_same_order(tmp_path, encoder, executor):
    for encoder.pooling in ("mean", "max"):
        assert_allclose(encoder.encode(iter(TEXTS), executor=executor), encoder.encode(TEXTS), atol=1e-5)
    with pytest.raises(ValueError, match=r"texts\[900\]"):
        encoder.encode([*TEXTS, "cat " * 99], long_texts="error", executor=executor)
    generator = wb.SequenceGenerator(tiny.decoder_folder(tmp_path / "decoder", "t5"))
    found, expected = (generator.generate(tiny.PROMPTS * 3, executor=each) for each in (executor, None))
    assert [[each.ids for each in beams] for beams in found] == [[each.ids for each in beams] for beams in expected]


@given(st.lists(st.integers(1, 50), max_size=200), st.integers(1, 400), st.integers(1, 5))
def test_shares_cover_every_item_once_and_stay_bounded(costs, most, count):
    with ThreadPoolExecutor(count) as pool:
        shares = [costs[share] for share in executors.Workers(pool).shares(costs, most)]
    assert [cost for share in shares for cost in share] == costs
    assert all(share and sum(share[:-1]) < most for share in shares)


def test_each_worker_loads_once_on_one_thread(encoder, dask):
    def loaded(name):
        model = executors._models[name]
        return id(model), model._encoder.runtime.threads

    seen = []
    for _ in range(2):
        encoder.encode(TEXTS, executor=dask)
        seen.append(dask.run(loaded, encoder._identity))
    assert seen[0] == seen[1] and {threads for _, threads in seen[0].values()} == {1}


def test_a_killed_dask_worker_loses_nothing(encoder, dask):
    def die_at_the_third_job():
        original, calls = wb.EmbeddingModel._rows, iter(range(99))
        wb.EmbeddingModel._rows = lambda *args: os._exit(1) if next(calls) == 2 else original(*args)

    before = dask.run(os.getpid)
    dask.run(die_at_the_third_job, workers=[min(before)])
    assert_allclose(encoder.encode(TEXTS, executor=dask), encoder.encode(TEXTS), atol=1e-5)
    assert before[min(before)] not in dask.run(os.getpid).values()


HIDE = """
from workbench.models.source import Folder
Folder.has = lambda self, name, has=Folder.has: self.root != folder and has(self, name)
"""


def test_files_and_bytes_reach_workers_with_another_disk(tmp_path, encoder):
    graph = model(
        "(int64[b,t] input_ids) => (float[b,t,40] y) { y = Gather(w, input_ids) }", w=normal(len(tiny.WORDS), 40)
    )
    folder, content = tmp_path / "encoder", graph.SerializeToString()
    onnx.save(graph, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    wb.EmbeddingModel(folder / "m.onnx")  # so that the next comes from the cache, without reading its data
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (HIDE, {"folder": folder})) as pool:
        for each in (encoder, wb.EmbeddingModel(folder / "m.onnx"), wb.EmbeddingModel(content, tokenizer=folder)):
            assert_allclose(each.encode(TEXTS[:50], executor=pool), each.encode(TEXTS[:50]), atol=1e-5)


def test_work_in_flight_is_bounded(encoder):
    class Counting(ThreadPoolExecutor):
        def submit(self, *job):
            futures.append(super().submit(*job))
            waiting.append(sum(not future.done() for future in futures))
            return futures[-1]

    futures, waiting = [], []
    with Counting(2) as pool:
        encoder.encode(TEXTS, executor=pool)
    assert len(futures) > 20 and max(waiting) <= 4


@pytest.mark.parametrize("kind", ["encode", "generate", "fit", "train"])
def test_an_interrupt_leaves_the_object_working(tmp_path, encoder, monkeypatch, kind):
    from workbench.course import datasets, networks
    from workbench.runtime.progress import Progress

    generator = wb.SequenceGenerator(tiny.decoder_folder(tmp_path / "decoder", "gpt2"))
    session, data = wb.TrainingSession(networks.dense_stack([2, 3])), datasets.spirals()
    work = {
        "encode": lambda: encoder.encode(TEXTS),
        "generate": lambda: generator.generate([3], min_new_tokens=9)[0].token_log_probs,
        "fit": lambda: len(session.fit(data).loss),
        "train": lambda: wb.WordVectors.train(map(str.split, TEXTS), seed=0, threads=1, subsample=0).vectors,
    }[kind]
    expected, threads, calls = work(), threading.active_count(), iter(range(10**6))

    def interrupt(*given, **figures):
        if next(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert threading.active_count() <= threads and np.isfinite(session.to_buffer()).all()
    assert_allclose(work(), expected, atol=1e-5)
