"""Folders of derived files, such as tuned graphs, that are built once and can always be built again."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workbench.runtime.files import read_json, stamp, temporary_name, write_json

MAX_BYTES = 20 << 30  # past this, the entries that were used longest ago go
MANIFEST = "manifest.json"
Build = Callable[[Path], Iterable[Path] | None]


def cache_folder() -> Path:
    if chosen := os.environ.get("WORKBENCH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-workbench"


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def cached_folder(key: Any, build: Build) -> Path:
    """The folder that `build` fills for `key`. A missing or damaged one is built; processes may race to do it.

    `build` may return files that it read and that the key does not cover. The entry lasts until one of them changes.
    """
    try:
        return _filled(cache_folder() / "graphs" / digest(key), build)
    except OSError as error:
        if error.errno is None:  # not the disk's complaint, but the builder's
            raise
    return _filled(_scratch_folder() / digest(key), build)  # the cache is read-only or full


def _filled(entry: Path, build: Build) -> Path:
    if _is_whole(entry):
        with contextlib.suppress(OSError):
            os.utime(entry)
        return entry
    (staging := temporary_name(entry)).mkdir(parents=True)
    try:
        sources = {str(path): stamp(path) for path in build(staging) or ()}
        files = {file.name: [*stamp(file), _checksum(file)] for file in staging.iterdir()}
        write_json(staging / MANIFEST, {"files": files, "sources": sources})
        _publish(staging, entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    _evict(entry)
    return entry


def _publish(staging: Path, entry: Path) -> None:
    if entry.exists() and not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        staging.rename(entry)
    except OSError:
        if not _is_whole(entry):  # else another process got there first
            raise


def _checksum(file: Path) -> int:
    checksum = 0
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _is_whole(entry: Path) -> bool:
    """Only a file that was written to or copied since it was built has its content checked."""
    try:
        manifest = read_json(entry / MANIFEST)
        for name, (*known, checksum) in manifest["files"].items():
            if stamp(entry / name) != known and _checksum(entry / name) != checksum:
                return False
        return all(stamp(Path(path)) == known for path, known in manifest["sources"].items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _evict(newest: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be tidying too
        total = 0
        for entry in sorted(newest.parent.iterdir(), key=lambda folder: -folder.stat().st_mtime):
            total += sum(file.stat().st_size for file in entry.iterdir())
            being_built = entry.suffix == ".tmp"
            abandoned = being_built and time.time() - entry.stat().st_mtime > 86_400
            if abandoned or (total > MAX_BYTES and entry != newest and not being_built):
                shutil.rmtree(entry, ignore_errors=True)


@functools.cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="workbench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
