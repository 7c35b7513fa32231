"""Reading users' text, and writing files that are either whole or absent."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}.tmp")


@contextmanager
def atomic_write(path: PathLike, durable: bool = True) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is complete."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is not a plain file, and would be replaced by one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(target)
    try:
        with open(temporary, "xb") as file:
            yield file
            if durable and target.exists():  # a power cut must not cost the file that is being replaced
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise type(error)(error.errno, f"Could not write the file ({error.strerror})", str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def stamp(path: Path) -> list[int]:
    """Changes when the file does. A list, so that it equals itself after a trip through JSON."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def reserve(file: IO[bytes], size: int) -> None:
    """Tell the disk how large a new file will be. Only a hint, which makes writing a quarter to a third faster."""
    if isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fallocate"):
        with suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, size)


def write_json(path: PathLike, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Download or save it again.") from None


@contextmanager
def open_text(path: PathLike, encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
    """A user's text file, with any line ends."""
    try:
        with open(Path(path).expanduser(), "rb") as raw, io.TextIOWrapper(raw, encoding) as file:
            if "\0" in raw.peek()[:256].decode(encoding, "ignore"):  # UTF-16 can pass for UTF-8 that is full of them
                raise UnicodeError("it has NUL characters")
            yield file
    except UnicodeError as error:
        raise wrong_encoding(path, encoding, error) from None


def wrong_encoding(path: PathLike, encoding: str, cause: object) -> ValueError:
    return ValueError(
        f"{path} is not {encoding.removesuffix('-sig')} text ({cause}). "
        "Pass its encoding, such as encoding='cp1252', 'utf-16' or, with no byte-order mark, 'utf-16-le'."
    )


def read_lines(path: PathLike, encoding: str = "utf-8-sig") -> list[str]:
    """The lines of a text file that are not blank, without the spaces around them."""
    with open_text(path, encoding) as file:
        return [stripped for line in file if (stripped := line.strip())]


def read_arrays(path: PathLike) -> dict[str, Any]:
    """The arrays of an .npz file, by name."""
    import numpy as np

    # What zipfile, zlib and NumPy raise for damage shares no other base.
    with open(Path(path).expanduser(), "rb") as file, suppress(Exception), np.load(file) as archive:
        arrays = dict(archive)
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    raise ValueError(
        f"{path} is not an .npz file of plain arrays, or claims more than it or the memory holds. "
        "Write one with numpy.savez."
    )
