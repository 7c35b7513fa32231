"""A full disk, processes that share a cache, and files that claim more than the memory holds."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import tiny
import workbench as wb
from workbench.course.networks import dense_stack
from workbench.models.tokenizer import Tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps files and memory in Linux's way")


@contextmanager
def no_file_over(size):
    """The system refuses the write, as on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_save_that_runs_out_of_room_keeps_the_old_file_and_can_be_repeated(tmp_path):
    network, vectors = dense_stack([40, 40, 3], "Relu"), wb.WordVectors(list("abc"), np.ones((3, 900)))
    session, encoder = wb.TrainingSession(network), wb.EmbeddingModel(tiny.encoder_folder(tmp_path / "encoder"))
    saves = {
        "native": session.checkpoint.save,
        "flatbuffer": lambda path: session.checkpoint.save(path, format="onnxruntime"),
        "trained.onnx": session.export,
        "small.onnx": wb.optimize(network).save,
        "text": vectors.save,
        "binary": lambda path: vectors.save(path, binary=True),
        "export": encoder.export,
    }

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    for name, save in saves.items():
        save(tmp_path / name)
        before = contents()
        with pytest.raises(OSError, match=f"Could not write.*{name}") as failure, no_file_over(4000):
            save(tmp_path / name)
        assert failure.value.errno == errno.EFBIG and contents() == before
        save(tmp_path / name)
        assert contents() == before


def test_no_room_for_a_corpus_says_where_to_make_it():
    with pytest.raises(OSError, match="TMPDIR"), no_file_over(100):
        wb.WordVectors.train([["a", "b"]] * 99)


def python(script, folder):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "WORKBENCH_CACHE": str(folder / "cache")}
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script], cwd=folder, env=environment, text=True, **pipes)


RACE = """
import workbench as wb
from workbench.runtime import cache
cache._publish = lambda *given, publish=cache._publish: (input("built\\n"), publish(*given))
print(wb.EmbeddingModel("encoder").encode("the cat").tolist())
"""


def test_two_processes_fill_one_cache(tmp_path):
    expected = wb.EmbeddingModel(tiny.encoder_folder(tmp_path / "encoder")).encode("the cat").tolist()
    with python(RACE, tmp_path) as first, python(RACE, tmp_path) as second:
        assert first.stdout.readline() == second.stdout.readline() == "built\n"
        for process in (first, second):
            print(file=process.stdin, flush=True)
        assert first.stdout.read() == second.stdout.read() == f"{expected}\n"
    assert len(list(tmp_path.glob("cache/graphs/*"))) == 1


CLAIMS = """
import io, json, resource, zipfile, numpy as np, onnx, tiny, workbench as wb
from onnx.numpy_helper import from_array
from pathlib import Path
from graphs import model
from workbench.runtime.files import read_arrays
from workbench.training import runtime_format

def file(name, content):
    Path(name).write_bytes(content)
    return name

def graph(**weights):
    return model("(float[1] x) => (float[n] y) { y = Add(x, w) }", **weights)

header = json.dumps({"x": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}).encode()
file(tiny.encoder_folder(Path("encoder")) / "model.safetensors", len(header).to_bytes(8, "little") + header)
header = io.BytesIO()
np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
with zipfile.ZipFile("a.npz", "w") as archive:
    archive.writestr("x.npy", header.getvalue())
onnx.save(external := graph(w=np.ones(2000, "f")), "external.onnx", save_as_external_data=True, location="weights")
external.graph.initializer[0].dims[:] = [2**40]
file("external.onnx", external.SerializeToString())
sparse = graph()
for name in "vw":
    parts = from_array(np.float32([1]), name), from_array(np.int64([0])), [2**27 + 1]
    sparse.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts))
w = runtime_format._Writer(0)
text = w.text("x" * 1000)
properties = w.table(None, None, w.vector([w.table(text, text)] * 1000))
w.builder.Finish(w.table(("Int32", 2), w.table(), None, properties), file_identifier=b"ODTC")
flat = bytes(w.builder.Output())
wb.optimize(graph(w=[1.0])), wb.WordVectors.train(file("corpus", b"a b " * 9), subsample=0)

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.getrlimit(resource.RLIMIT_AS)[1]))
just_inside = file("corpus", b"a b " * 9 + b"x" * 2**20)
assert len(wb.WordVectors.train(just_inside, 10_000, 1000, 1000, epochs=1, subsample=0)) == 2
for cause, attempt in [
    ("is damaged", lambda: wb.EmbeddingModel("encoder")),
    ("cut short", lambda: wb.Checkpoint.load("encoder/model.safetensors")),
    ("claim more", lambda: wb.Checkpoint.load(flat)),
    ("claim more", lambda: wb.Checkpoint.load(flat.replace((1000).to_bytes(4, "little"), b"\\xff" * 4))),
    ("claims more", lambda: read_arrays("a.npz")),
    ("claims 4,398", lambda: wb.optimize("external.onnx")),
    ("sparse weights", lambda: wb.optimize(sparse)),
    ("claims 4,000", lambda: wb.WordVectors.load(file("v", b"4000000000 300\\n"), binary=True)),
    ("word of over", lambda: wb.WordVectors.load(file("v", b"1 1\\n" + b"x" * (2**20 + 1) + b" 1234"), binary=True)),
    ("word of over", lambda: wb.WordVectors.train(file("corpus", b"a " + b"x" * (2**20 + 1) + b" b"))),
    ("over the limit", lambda: wb.WordVectors.train([map(str, range(214_749))], 10_000, min_count=1)),
    ("window", lambda: wb.WordVectors.train([], window=1001)),
    ("num_negatives", lambda: wb.WordVectors.train([], num_negatives=1001)),
    ("epochs", lambda: wb.WordVectors.train([], epochs=100_001)),
]:
    try:
        attempt()
    except ValueError as error:
        print("refused" if cause in str(error) else error)
"""


def test_what_claims_too_much_is_refused_under_a_memory_cap(tmp_path):
    with python(CLAIMS, tmp_path) as process:
        assert process.stdout.read().splitlines() == ["refused"] * CLAIMS.count("lambda:")


def test_an_export_whose_tokenizer_finds_no_room_keeps_the_old_model(tmp_path, monkeypatch):
    encoder = wb.EmbeddingModel(tiny.encoder_folder(tmp_path / "encoder"))
    before = (encoder.export(tmp_path / "export") / "model.onnx").read_bytes()
    encoder.pooling = "max"
    monkeypatch.setattr(Tokenizer, "save", Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match="full"):
        encoder.export(tmp_path / "export")
    assert (tmp_path / "export/model.onnx").read_bytes() == before


NOWHERE_TO_WRITE = """
import numba.core.caching, workbench as wb
numba.core.caching.CacheImpl._locator_classes.clear()
print(wb.nce_loss([[0.0]], [0], [[1.0], [1.0]], negatives=[1], objective="negative_sampling").cost[0])
"""


def test_compiled_loops_need_no_folder_to_write_to(tmp_path):
    assert float(python(NOWHERE_TO_WRITE, tmp_path).communicate()[0]) == pytest.approx(2 * np.log(2))


def test_the_runtime_keeps_no_telemetry(tmp_path, monkeypatch):
    """With it on, the runtime leaves a device id and a queue of events in the user's cache folder."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    tiny.encoder_folder(tmp_path / "encoder")
    assert python("import workbench as wb; print(wb.EmbeddingModel('encoder').dimension)", tmp_path).communicate()[0]
    assert not (tmp_path / "home").exists()
