import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from workbench.runtime import cache
from workbench.runtime.files import atomic_write, read_lines


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file(tmp_path, failure):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(type(failure)), atomic_write(path) as file:
        file.write(b"new")
        raise failure
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not a plain file"), atomic_write(tmp_path / "pipe"):
        pass


def test_lines_as_users_save_them(tmp_path):
    path = tmp_path / "é x.txt"
    path.write_bytes("\ufeffcafé  \r\n\r\n two\rthree".encode())
    assert read_lines(path) == ["café", "two", "three"]
    path.write_bytes("café".encode("cp1252"))
    assert read_lines(path, encoding="cp1252") == ["café"]
    with pytest.raises(ValueError, match="encoding="):
        read_lines(path)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return []


def fetch(builds, key="key", before=lambda: None):
    def build(folder):
        before()
        builds.append((folder / "file").write_text("content"))

    return cache.cached_folder(key, build) / "file"


@pytest.mark.parametrize(
    "damage, rebuilt",
    [
        (lambda file: os.utime(file, (1, 1)), False),
        (lambda file: (file.write_text("CONTENT"), os.utime(file, (1, 1))), True),
        (lambda file: file.write_text("con"), True),
        (lambda file: file.unlink(), True),
        (lambda file: file.with_name(cache.MANIFEST).write_text("[]"), True),
    ],
)
def test_only_a_damaged_entry_is_rebuilt(builds, damage, rebuilt):
    damage(fetch(builds))
    assert fetch(builds).read_text() == "content"
    assert len(builds) == 1 + rebuilt


def test_racing_builders_share_one_entry(builds):
    together = Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: fetch(builds, before=together.wait), range(2))
    assert first == second and first.read_text() == "content" and len(list(first.parents[1].iterdir())) == 1


def test_a_cache_that_cannot_be_written(builds, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert fetch(builds).read_text() == fetch(builds).read_text() == "content"
    assert len(builds) == 1


def test_a_cache_that_fills_up(builds, tmp_path):
    def build(folder):
        if folder.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        (folder / "file").write_text("content")

    assert (cache.cached_folder("full", build) / "file").read_text() == "content"
    assert not list(tmp_path.glob("cache/graphs/*"))


def test_the_oldest_entry_goes_first(builds, monkeypatch):
    old = fetch(builds, "old")
    os.utime(old.parent, (1, 1))
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    assert fetch(builds, "new").exists() and not old.exists()
