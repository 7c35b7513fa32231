"""What the notebooks need besides the library: their data files, and readers for the reader's own."""

from pathlib import Path

from workbench.course.retrieval import read_pairs, retrieval_scores
from workbench.course.timing import latencies, milliseconds, race
from workbench.runtime.files import read_lines

__all__ = ["data_path", "latencies", "milliseconds", "race", "read_lines", "read_pairs", "retrieval_scores"]


def material(kind: str) -> Path:
    """The folder "notebooks" or "data": inside an installed package, or at the top of a checkout."""
    here = Path(__file__).parent
    return here / kind if (here / kind).is_dir() else here.parents[1] / kind


def data_path(name: str) -> Path:
    """One of the course's data files, wherever the notebook runs."""
    return material("data") / name
