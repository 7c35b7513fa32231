"""What holds for the package as a whole: its layers, its docs, its limits and its command."""

import ast
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from workbench.course import classroom
from workbench.models.source import open_source

ROOT = Path(__file__).parents[1]
LEVELS = {"runtime": 0, "models": 1, "nce": 2, "optimizer": 2, "embedding": 3, "beam": 3, "training": 3}
LEVELS |= {"course": 4, "views": 5, "cli": 5}
OWNERS = {"matplotlib": "views", "ipywidgets": "views", "pygraphviz": "views", "onnxruntime": "runtime"}


def imports(node, lazily=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            prefix = f"{child.module}." if isinstance(child, ast.ImportFrom) else ""
            yield from (((prefix + alias.name).split("."), lazily) for alias in child.names)
        yield from imports(child, lazily or isinstance(child, ast.FunctionDef))


def test_imports_point_one_way():
    for path in (ROOT / "workbench").glob("*/**/*.py"):
        own = path.relative_to(ROOT).parts[1]
        for (package, *inner), lazily in imports(ast.parse(path.read_bytes())):
            assert package not in ("torch", "transformers") and OWNERS.get(package, own) == own, (path, package)
            if package == "workbench" and inner and inner[0] in LEVELS and not (lazily and inner[0] == "views"):
                assert LEVELS[inner[0]] <= LEVELS[own], (path, inner)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text, variables = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, variables)


PAST_THE_LIMITS = """
import resource, numpy as np, tiny, workbench as wb
from pathlib import Path
from graphs import model
from workbench.course.networks import dense_stack
generator = wb.SequenceGenerator(tiny.decoder_folder(Path("t5"), "t5"))
wb.nce_loss([[1.0]], [0], [[1.0]]), wb.optimize(dense_stack([2, 2]))
wb.WordVectors.train([["a", "b"]] * 9, subsample=0)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
Path("claims").write_bytes(b"4000000000 300\\n")
Path("word").write_text("x" * (2**21 + 2))
step = lambda tokens, state: (np.zeros((len(tokens), 2700)), None)
calls = '<domain: "local", opset_import: ["": 18, "local": 1]> '
bomb = calls + "F0(a) => (b) { b = Sin(a) } "
bomb += "".join(calls + f"F{i + 1}(a) => (b) {{ c = local.F{i}(a) b = local.F{i}(c) }} " for i in range(20))
for attempt in [
    lambda: wb.beam_search(step, beam_size=10**6),
    lambda: wb.beam_search(step, beam_size=100_000),
    lambda: wb.beam_search(step, max_new_tokens=100_001),
    lambda: generator.generate([3], 1025),
    lambda: generator.generate([3] * 8193),
    lambda: wb.optimize(model("(float[1] x) => (float[1] y) { y = local.F20(x) }", 18, bomb)),
    lambda: wb.optimize(b"\\x08\\x08\\x3a\\xff\\xff\\xff\\xff\\x7f"),
    lambda: wb.Checkpoint.load((2**60).to_bytes(8, "little") + b"{}"),
    lambda: wb.WordVectors.load("claims"),
    lambda: wb.WordVectors.train("word"),
    lambda: wb.WordVectors.train([], dimension=10_001),
    lambda: wb.UniformSampler(2**31),
    lambda: wb.nce_loss([[1.0]], [0], [[1.0]], num_negatives=2**28),
    lambda: wb.TrainingSession(dense_stack([2, 8]), wb.NCE(2**28 + 1)),
    lambda: wb.EmbeddingModel("t5", threads=1025),
]:
    try:
        attempt()
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory in Linux's way")
def test_just_past_each_limit_under_a_memory_cap(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "-c", PAST_THE_LIMITS], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == PAST_THE_LIMITS.count("lambda:"), done.stdout


def test_copying_the_course_keeps_edits(tmp_path):
    assert len([path for path in classroom.copy_course(tmp_path) if path.suffix == ".ipynb"]) == 7
    (tmp_path / classroom.FIRST_NOTEBOOK).write_text("mine")
    (tmp_path / "data/help_desk.csv").unlink()
    assert classroom.copy_course(tmp_path) == [tmp_path / "data/help_desk.csv"]
    assert (tmp_path / classroom.FIRST_NOTEBOOK).read_text() == "mine"


def test_with_no_network_a_copied_cache_works_and_a_missing_model_says_so(minilm, tmp_path):
    repository = open_source(tiny.MINILM).folder.root.parents[1]
    shutil.copytree(repository, tmp_path / "hub" / repository.name, symlinks=True)
    script = f"import workbench as wb; print(wb.EmbeddingModel({tiny.MINILM!r}).dimension); wb.EmbeddingModel('a/b')"
    with socket.socket() as closed:  # ours, and listening to no one
        closed.bind(("127.0.0.1", 0))
        environment = {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
        }
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
        )
    assert done.stdout == "384\n" and "ConnectionError: 'a/b' is not a local path" in done.stderr
