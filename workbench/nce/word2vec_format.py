"""word2vec's text and binary files: the number of words and the dimension, then each word and its vector."""

import itertools
import os
from pathlib import Path

import numpy as np

from workbench.runtime.files import PathLike, atomic_write, open_text, wrong_encoding

MAX_WORD_BYTES = 1 << 20


def write(path: PathLike, words: list[str], vectors: np.ndarray, binary: bool) -> None:
    for word in words:
        if word.encode().split() != [word.encode()]:
            raise ValueError(f"The word {word!r} is empty or holds white space, which word2vec's formats cannot store.")
    numbers = " %.9g" * vectors.shape[1]  # nine digits bring any float32 back exactly
    with atomic_write(path) as file:
        file.write(f"{len(words)} {vectors.shape[1]}\n".encode())
        for word, row in zip(words, vectors, strict=True):
            body = b" " + row.astype("<f4").tobytes() if binary else (numbers % tuple(row.tolist())).encode()
            file.write(word.encode() + body + b"\n")


def read(path: PathLike, binary: bool, encoding: str) -> tuple[list[str], np.ndarray]:
    path = Path(path).expanduser()
    try:
        words, vectors = _read_binary(path, encoding) if binary else _read_text(path, encoding)
    except ValueError as error:
        raise ValueError(
            f"{error} If it is a {'text' if binary else 'binary'} file, pass binary={not binary}."
        ) from None
    if not np.isfinite(vectors).all():
        raise ValueError(
            f"{path} has NaN or infinity in the vector of {words[np.argwhere(~np.isfinite(vectors))[0, 0]]!r}."
        )
    return words, vectors


def _room(path: Path, header: str | bytes, least_bytes: int) -> np.ndarray:
    try:
        count, dimension = map(int, header.split())
    except ValueError:
        raise ValueError(
            f"{path} must start with the number of words and the dimension, not {header[:40]!r}."
        ) from None
    if count < 1 or dimension < 1 or count * dimension * least_bytes > os.path.getsize(path):
        raise ValueError(f"{path} claims {count:,} words of {dimension:,} numbers, which is not what it holds.")
    return np.empty((count, dimension), np.float32)


def _read_text(path: Path, encoding: str) -> tuple[list[str], np.ndarray]:
    words: list[str] = []
    with open_text(path, encoding) as file, np.errstate(over="ignore"):
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(" \t\n"))
        vectors = _room(path, next(lines, (0, ""))[1].strip()[:100], 2)
        for number, line in lines:
            word, *numbers = line.encode().split() or [b""]  # as bytes, so that a no-break space stays in its word
            try:
                if len(numbers) != vectors.shape[1] or len(words) == len(vectors):
                    raise ValueError
                vectors[len(words)] = list(map(float, numbers))
            except ValueError:
                raise ValueError(
                    f"Line {number:,} of {path} is not one of {len(vectors):,} words with {vectors.shape[1]} numbers."
                ) from None
            words.append(word.decode())
    if len(words) < len(vectors):
        raise ValueError(f"{path} ends after {len(words):,} of its {len(vectors):,} words.")
    return words, vectors


def _read_binary(path: Path, encoding: str) -> tuple[list[str], np.ndarray]:
    words: list[str] = []
    with open(path, "rb") as file:
        vectors = _room(path, file.readline(100), 4)
        for row in vectors:
            letters = iter(lambda: file.read(1).replace(b" ", b""), b"")
            word = b"".join(itertools.islice(letters, MAX_WORD_BYTES + 3)).lstrip(b"\r\n")
            if len(word) > MAX_WORD_BYTES:
                raise ValueError(f"{path} has a word of over {MAX_WORD_BYTES:,} bytes.")
            if file.readinto(row.data) < row.nbytes:
                raise ValueError(f"{path} ends after {len(words):,} of its {len(vectors):,} words.")
            try:
                words.append(word.decode(encoding))
            except UnicodeError as error:
                raise wrong_encoding(path, encoding, error) from None
        if file.read(100).strip():
            raise ValueError(f"{path} goes on after its {len(vectors):,} words.")
    return words, vectors
