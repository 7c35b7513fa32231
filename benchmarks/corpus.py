"""Real English text that needs no download: the docstrings of NumPy, pandas and matplotlib."""

import ast
import importlib.util
import json
import random
from pathlib import Path

from harness import WORK


def paragraphs() -> list[str]:
    """Distinct paragraphs of prose, from a few words to a few hundred, in a fixed random order."""
    found: set[str] = set()
    for package in ("numpy", "pandas", "matplotlib"):
        for path in Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"):
            if "tests" in path.parts:
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    found.update(" ".join(part.split()) for part in (ast.get_docstring(node) or "").split("\n\n"))
    texts = sorted(text for text in found if len(text.split()) >= 4 and ">>>" not in text)
    random.Random(0).shuffle(texts)
    return texts


def cached_paragraphs() -> list[str]:
    """The first caller's, so that every environment reads the same texts."""
    path = WORK / "paragraphs.json"
    if not path.exists():
        path.write_text(json.dumps(paragraphs()))
    return json.loads(path.read_text())
