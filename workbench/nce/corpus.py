"""Reading a corpus once: its words are numbered and counted, and the numbers wait in a temporary file."""

import contextlib
import itertools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from workbench.runtime import checks
from workbench.runtime.compiled import compiled
from workbench.runtime.files import open_text
from workbench.runtime.progress import Progress

LINE_END = 0  # the number that separates sentences; words count from 1
BLOCK = 1 << 20  # characters or tokens in memory at a time, and so the longest word
MAX_DISTINCT_WORDS = 50_000_000


class Corpus:
    def __init__(self, source: Any, encoding: str) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._numbering = (
            _FileWords(source, encoding) if isinstance(source, str | os.PathLike) else _ListedWords(source)
        )
        self.length, self.counts = 0, np.zeros(1, np.int64)
        try:
            with Progress("words read") as progress:
                for numbers in self._numbering.blocks():
                    if self._numbering.count > MAX_DISTINCT_WORDS:
                        raise ValueError(f"The corpus has over {MAX_DISTINCT_WORDS:,} distinct words.")
                    self.counts.resize(self._numbering.count, refcheck=False)
                    np.add.at(self.counts, numbers, 1)
                    self._append(numbers)
                    self.length += len(numbers)
                    progress.advance(len(numbers))
        except BaseException:
            self.close()
            raise
        self.counts[LINE_END] = 0

    def _append(self, numbers: np.ndarray) -> None:
        try:
            self._file.write(numbers.data)
            self._file.flush()
        except OSError as error:
            advice = "It takes 4 bytes a word; set TMPDIR to a folder with room"
            message = f"Could not keep the corpus ({error.strerror}). {advice}"
            raise OSError(error.errno, message, tempfile.gettempdir()) from None

    def words(self, numbers: Iterable[int]) -> list[str]:
        return self._numbering.words(numbers)

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            self._file.seek(4 * start)
            return np.frombuffer(self._file.read(4 * (stop - start)), np.int32)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it tries a failed write again
            self._file.close()


class _ListedWords:
    def __init__(self, sentences: Any) -> None:
        if not isinstance(sentences, Iterable) or isinstance(sentences, bytes):
            raise TypeError(
                f"corpus must be a text file's path or an iterable of token lists, not {type(sentences).__name__}."
            )
        self._sentences = sentences
        self._numbers: dict[Any, int] = defaultdict(itertools.count(1).__next__)

    @property
    def count(self) -> int:
        return len(self._numbers) + 1

    def blocks(self) -> Iterator[np.ndarray]:
        block: list[int] = []
        for position, sentence in enumerate(self._sentences):
            try:
                if isinstance(sentence, str | bytes):
                    raise TypeError
                block += map(self._numbers.__getitem__, sentence)
            except TypeError:
                raise TypeError(
                    f"corpus[{position}] must be a list of words, such as text.split(), not {sentence!r:.60}."
                ) from None
            block += [LINE_END] * bool(block and block[-1] != LINE_END)
            if len(block) > BLOCK:
                yield np.array(block, np.int32)
                block = []
        for word in self._numbers:
            checks.text("Each word of the corpus", word)
        yield np.array(block, np.int32)

    def words(self, numbers: Iterable[int]) -> list[str]:
        listed = list(self._numbers)
        return [str(listed[number - 1]) for number in numbers]


class _FileWords:
    """Words are split at ASCII white space, and looked up as bytes in a hash table of our own."""

    def __init__(self, path: Any, encoding: str) -> None:
        self._path, self._encoding, self.count = path, encoding, 1
        self._table = np.zeros(1 << 16, np.uint64)
        self._letters, self._ends = np.zeros(0, np.uint8), np.zeros(1, np.int64)

    def blocks(self) -> Iterator[np.ndarray]:
        rest, after_line_end = b"", True
        with open_text(self._path, self._encoding) as file:
            while text := file.read(BLOCK):
                data = rest + text.encode()
                cut = max(map(data.rfind, (b" ", b"\n", b"\t"))) + 1
                known, rest = self.count, data[cut:]
                numbers = self._numbered(data[:cut], after_line_end)
                if np.diff(self._ends[known - 1 : self.count]).max(initial=len(rest)) > BLOCK:
                    raise ValueError(
                        f"{self._path} has a word of over {BLOCK:,} bytes. Words must be separated by spaces."
                    )
                after_line_end = bool(numbers[-1] == LINE_END) if len(numbers) else after_line_end
                yield numbers
        yield self._numbered(rest + b"\n", after_line_end)

    def _numbered(self, data: bytes, after_line_end: bool) -> np.ndarray:
        most = self.count + len(data) // 2 + 1
        if len(self._table) < (size := max(most * 5 // 4, 2 * self.count)):
            self._table = _rehashed(self._table, 1 << size.bit_length())
        self._letters.resize(max(len(self._letters), self._ends[self.count - 1] + len(data)), refcheck=False)
        self._ends.resize(max(len(self._ends), most), refcheck=False)
        numbers = np.empty(len(data) + 1, np.int32)
        arrays = np.frombuffer(data, np.uint8), self._table, self._letters, self._ends, numbers
        length, self.count = _number_words(*arrays, self.count, after_line_end)
        return numbers[:length]

    def words(self, numbers: Iterable[int]) -> list[str]:
        letters, ends = self._letters.tobytes(), self._ends
        return [letters[ends[number - 1] : ends[number]].decode() for number in numbers]


@compiled
def _rehashed(table: Any, size: int) -> Any:
    larger = np.zeros(size, np.uint64)
    for entry in table:
        if entry:
            slot = np.int64(entry >> np.uint64(32)) & (size - 1)
            while larger[slot]:
                slot = (slot + 1) & (size - 1)
            larger[slot] = entry
    return larger


@compiled
def _number_words(data: Any, table: Any, letters: Any, ends: Any, out: Any, count: int, after_line_end: bool) -> Any:
    """An entry of the table is a word's 32-bit hash, then its number. `data` ends with white space."""
    length = start = 0
    code = np.uint64(0)
    for position in range(len(data)):
        byte = data[position]
        if byte > 32 or not (byte == 32 or 9 <= byte <= 13):
            code = (code + np.uint64(byte) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            continue
        if position > start:
            tag = code >> np.uint64(32)
            slot, size = np.int64(tag) & (len(table) - 1), position - start
            while True:
                number: Any = np.int64(table[slot] & np.uint64(0xFFFFFFFF))
                if number == 0:
                    number, count, first = count, count + 1, ends[count - 1]
                    for offset in range(size):
                        letters[first + offset] = data[start + offset]
                    table[slot], ends[number] = tag << np.uint64(32) | np.uint64(number), first + size
                    break
                if table[slot] >> np.uint64(32) == tag and ends[number] - ends[number - 1] == size:
                    first, offset = ends[number - 1], 0
                    while offset < size and letters[first + offset] == data[start + offset]:
                        offset += 1
                    if offset == size:
                        break
                slot = (slot + 1) & (len(table) - 1)
            out[length], length, after_line_end = number, length + 1, False
        if byte == 10 and not after_line_end:
            out[length], length, after_line_end = LINE_END, length + 1, True
        start, code = position + 1, np.uint64(0)
    return length, count
