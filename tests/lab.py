"""A real JupyterLab, as `workbench lab` starts it, and a real browser on it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"


@contextmanager
def jupyter_page(folder, notebook, height=1000):
    from playwright.sync_api import sync_playwright

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    command = [Path(sys.executable).with_name("workbench"), "lab", folder, "--no-browser", f"--port={port}"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {f"JUPYTER{name}_DIR": str(folder / ".jupyter" / name) for name in ("_CONFIG", "_DATA", "_RUNTIME")}
    environment = os.environ | private | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        _wait_for(port, server)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())
            page = browser.new_page(viewport={"width": 1250, "height": height})
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{notebook}?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait(60)


def _wait_for(port, server):
    for _ in range(600):
        assert server.poll() is None, "JupyterLab did not start"
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise TimeoutError("JupyterLab did not answer")


def run_all_cells(page):
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
