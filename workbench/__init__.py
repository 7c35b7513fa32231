"""Embeddings, beam search, graph optimization, NCE and training on ONNX Runtime.

The public names load on first use, so that importing the package costs nothing.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# ONNX Runtime's official builds report to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from workbench import views as views
    from workbench.beam.api import beam_search as beam_search
    from workbench.beam.generator import SequenceGenerator as SequenceGenerator
    from workbench.embedding.model import EmbeddingModel as EmbeddingModel
    from workbench.embedding.similarity import nearest as nearest
    from workbench.embedding.similarity import similarity as similarity
    from workbench.nce.loss import nce_loss as nce_loss
    from workbench.nce.samplers import AliasSampler as AliasSampler
    from workbench.nce.samplers import LogUniformSampler as LogUniformSampler
    from workbench.nce.samplers import UniformSampler as UniformSampler
    from workbench.nce.word_vectors import WordVectors as WordVectors
    from workbench.optimizer.api import optimize as optimize
    from workbench.optimizer.difference import diff as diff
    from workbench.training.checkpoint import Checkpoint as Checkpoint
    from workbench.training.optimizers import SGD as SGD
    from workbench.training.optimizers import AdamW as AdamW
    from workbench.training.sampled_loss import NCE as NCE
    from workbench.training.session import TrainingSession as TrainingSession

_MODULES = {
    "EmbeddingModel": "embedding.model",
    "nearest": "embedding.similarity",
    "similarity": "embedding.similarity",
    "beam_search": "beam.api",
    "SequenceGenerator": "beam.generator",
    "optimize": "optimizer.api",
    "nce_loss": "nce.loss",
    "UniformSampler": "nce.samplers",
    "LogUniformSampler": "nce.samplers",
    "AliasSampler": "nce.samplers",
    "WordVectors": "nce.word_vectors",
    "NCE": "training.sampled_loss",
    "TrainingSession": "training.session",
    "Checkpoint": "training.checkpoint",
    "AdamW": "training.optimizers",
    "SGD": "training.optimizers",
    "diff": "optimizer.difference",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "views":
        return import_module("workbench.views")
    if name not in _MODULES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"workbench.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_MODULES, "views", "__version__"])
