"""Setting up for a class: the notebooks in a folder of one's own, and the models in the cache."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench.course import material
from workbench.runtime import INSTALL_LAB
from workbench.runtime.files import atomic_write

FIRST_NOTEBOOK = "00_start.ipynb"
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2")
GENERATORS = ("distilbert/distilgpt2", "google-t5/t5-small")


def copy_course(folder: Path) -> list[Path]:
    """Only what is missing there, so that edits are safe. Returns what was copied."""
    if folder.resolve() == material("notebooks").resolve():
        return []
    places = {path: folder / path.name for path in material("notebooks").glob("*.ipynb")}
    places |= {path: folder / "data" / path.name for path in material("data").glob("*.*")}
    missing = {source: target for source, target in places.items() if not os.path.lexists(target)}
    for source, target in missing.items():
        with atomic_write(target) as file:
            file.write(source.read_bytes())
    return sorted(missing.values())


def open_lab(folder: Path, more: Sequence[str]) -> None:
    """On loopback and behind a token, whatever the user's Jupyter settings say. In this process, so `ps` shows none."""
    try:
        from jupyterlab.labapp import LabApp
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f"JupyterLab is in the lab extra. {INSTALL_LAB}") from None
    token = os.environ.get("JUPYTER_TOKEN") or f"t{secrets.token_hex(24)}"
    arguments = ["--ip=127.0.0.1", f"--IdentityProvider.token={token}", f"--ServerApp.root_dir={folder.resolve()}"]
    arguments += [f"--LabApp.default_url=/lab/tree/{FIRST_NOTEBOOK}"]
    arguments += ["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    if not os.environ.get("JUPYTER_TOKEN"):
        print(f"If the browser asks for a token: {token}", flush=True)
    LabApp.launch_instance(argv=[*arguments, *more])


def download_models() -> Iterator[tuple[str, int]]:
    """Fetches what each of the course's models needs, and loads it. Gives its name and size in bytes."""
    import workbench as wb
    from workbench.models.safetensors_files import weight_files
    from workbench.models.source import open_source

    for name in (*ENCODERS, *GENERATORS):
        (wb.EmbeddingModel if name in ENCODERS else wb.SequenceGenerator)(name)
        source = open_source(name)
        folder = source.folder
        assert folder is not None
        for file in weight_files(folder) or [str(source.onnx_file())]:  # a load skips them if its graph is cached
            folder.fetch(file)
        for listing in folder.root.parents[1].glob("trees/*.json"):  # written for its owner's eyes, but all need it
            with contextlib.suppress(OSError):
                shutil.copymode(folder.fetch("config.json"), listing)
        yield name, sum(path.stat().st_size for path in folder.root.rglob("*") if path.is_file())
