"""Data that needs no download: drawn from a seed, or read from the docstrings of installed packages."""

import ast
import functools
import importlib.util
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from workbench.runtime.cache import cached_folder
from workbench.runtime.files import read_json, write_json

PACKAGES = ("numpy", "pandas", "matplotlib")
SHAPES = ("ring", "cross", "bar")


def spirals(count: int = 450, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Points in the plane, and which of three arms each lies on."""
    random = np.random.default_rng(seed)
    labels, radius = np.arange(count) % 3, random.uniform(0.15, 2, count)
    angle = 2.2 * radius + labels * 2 * np.pi / 3 + random.normal(0, 0.18, count)
    return (radius * [np.cos(angle), np.sin(angle)]).T.astype(np.float32), labels


def shapes(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Noisy [1, 16, 16] pictures of a ring, a cross or a bar in any place and at any angle, and which each is."""
    random = np.random.default_rng(seed)
    labels, size = random.integers(3, size=count), random.uniform(3, 5, (count, 1, 1))
    centre = random.uniform(5, 10, (count, 1, 1)) + 1j * random.uniform(5, 10, (count, 1, 1))
    z = (np.arange(16) + 1j * np.arange(16)[:, None] - centre) * np.exp(2j * np.pi * random.random((count, 1, 1)))
    beyond = np.maximum(abs(z) - size, 0)
    distances = np.choose(
        labels[:, None, None], [abs(abs(z) - size), np.minimum(abs(z.real), abs(z.imag)) + beyond, abs(z.real) + beyond]
    )
    return (np.exp(-(distances**2)) + random.normal(0, 0.15, z.shape))[:, None].astype(np.float32), labels


@functools.cache
def docstrings() -> list[str]:
    """Those of NumPy, pandas and matplotlib. They differ a little between releases."""
    specs = [importlib.util.find_spec(package) for package in PACKAGES]
    origins = [Path(spec.origin) for spec in specs if spec and spec.origin]

    def gather(folder: Path) -> list[Path]:
        paths = [
            path for origin in origins for path in sorted(origin.parent.rglob("*.py")) if "tests" not in path.parts
        ]
        nodes = (
            node
            for path in paths
            for top in ast.parse(path.read_bytes()).body
            for node in [top, *(top.body if isinstance(top, ast.ClassDef) else [])]
        )
        texts = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        write_json(folder / "docstrings.json", list(dict.fromkeys(filter(None, texts))))
        return origins

    return read_json(cached_folder(["docstrings", list(map(str, origins))], gather) / "docstrings.json")


def _prose(docstring: str) -> list[str]:
    """Its paragraphs, without examples and headings."""
    parts = (re.sub(r".*\n[-=]{3,}", "", part) for part in docstring.split("\n\n") if ">>>" not in part)
    return [" ".join(part.split()) for part in parts if part.strip()]


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _shuffled(items: list[Any]) -> list[Any]:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def docstring_sentences() -> list[list[str]]:
    """Each sentence's words, in lower case, in a fixed random order."""
    texts = (sentence for docstring in docstrings() for part in _prose(docstring) for sentence in part.split(". "))
    return _shuffled([words for words in map(_words, texts) if len(words) > 2])


def docstring_summaries() -> list[list[str]]:
    """Like `docstring_sentences`, but only each docstring's first sentence. None repeats."""
    firsts = (tuple(_words(parts[0].split(". ")[0])) for parts in map(_prose, docstrings()) if parts)
    return _shuffled([list(words) for words in dict.fromkeys(firsts) if len(words) > 2])


def docstring_pairs() -> list[tuple[str, str]]:
    """A function's one-line summary, and the start of the rest of its docstring. No summary or passage repeats."""
    parts = [
        (first, textwrap.shorten(" ".join(rest), 160, placeholder=""))
        for first, *rest in filter(None, map(_prose, docstrings()))
    ]
    usable = {
        passage: query for query, passage in parts if 4 <= len(query.split()) <= 16 and len(passage.split()) >= 18
    }
    return _shuffled(list({query: passage for passage, query in usable.items()}.items()))
