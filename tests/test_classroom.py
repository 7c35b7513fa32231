"""`workbench download` and `workbench lab`, against servers of our own on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny
from workbench import cli

COMMIT = "c" * 40
DOWNLOAD = """
from workbench import cli
from workbench.course import classroom
classroom.ENCODERS, classroom.GENERATORS = ("our/encoder",), ("our/decoder",)
raise SystemExit(cli.main(["download"]))
"""
USE = """
import workbench as wb
from workbench.models import source
source.HUB_SECONDS = 0.1
print(wb.EmbeddingModel("our/encoder").encode("cat").shape)
for name in ("our/decoder", "our/other"):
    try:
        wb.SequenceGenerator(name)
    except ConnectionError as error:
        print(error)
"""


@pytest.fixture
def hub_port(tmp_path):
    folders = {"encoder": tiny.encoder_folder(tmp_path / "e"), "decoder": tiny.decoder_folder(tmp_path / "d", "gpt2")}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            match self.path.partition("?")[0].split("/")[1:]:
                case ["api", "models", "our", name, "tree", _]:
                    files = [{"path": path.name, "size": path.stat().st_size} for path in folders[name].iterdir()]
                    body = json.dumps([file | {"type": "file", "oid": COMMIT} for file in files]).encode()
                case ["our", name, "resolve", _, file]:
                    body = (folders[name] / file).read_bytes()
                case _:
                    body = json.dumps({"id": "ours", "sha": COMMIT}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_download_is_whole_and_its_copy_works_where_the_hub_is_silent(tmp_path, hub_port):
    def run(script, port, models, graphs):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_CACHE": str(tmp_path / models), "WORKBENCH_CACHE": str(tmp_path / graphs)}
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    for models in ("own", "for class"):  # the second time, the graphs are cached and no load reads the weights
        assert f"MB  in {tmp_path / models}" in run(DOWNLOAD, hub_port, models, "graphs")
        assert len(list((tmp_path / models).glob("*/snapshots/*/model.safetensors"))) == 2
    copy = shutil.copytree(tmp_path / "for class", tmp_path / "copy")
    needed = [*copy.glob("*/trees/*"), *copy.glob("*/snapshots/*/*")]
    assert len({path.stat().st_mode for path in needed}) == 1  # whoever may read the weights may read their listing
    next(copy.glob("*decoder/snapshots/*/model.safetensors")).unlink()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        shape, *errors = run(USE, silent.getsockname()[1], "copy", "no graphs").splitlines()
    assert shape == "(32,)" and len(errors) == 2 and all("`workbench download`" in error for error in errors)


@pytest.mark.parametrize("port", [["--port", "8890"], ["--port=8890"]])
def test_lab_is_on_loopback_behind_a_token_that_it_shows(tmp_path, monkeypatch, capsys, port):
    from jupyterlab.labapp import LabApp

    arguments = []
    monkeypatch.setattr(LabApp, "launch_instance", lambda argv: arguments.extend(argv))
    monkeypatch.setenv("JUPYTER_TOKEN", "")
    monkeypatch.chdir(tmp_path)
    assert cli.main(["lab", *port, "--no-browser"]) == 0
    token = capsys.readouterr().out.split()[-1]
    assert {"--ip=127.0.0.1", f"--IdentityProvider.token={token}", "--port=8890", "--no-browser"} <= set(arguments)
    assert len(token) > 40 and os.listdir() == ["workbench-course"]
