"""The rules, one family to a file, and the order in which they run."""

from workbench.optimizer.editor import Rule, Settings
from workbench.optimizer.rules import (
    attention,
    branches,
    constants,
    duplicates,
    float16,
    int8,
    kernels,
    layout,
    noops,
    unused,
)

FAMILIES = ("unused", "noops", "constants", "linear", "activations", "kernels")
CLEANUP = FAMILIES[:3]


def _all_in(*modules: object) -> list[Rule]:
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rule)]


def stages(settings: Settings) -> list[list[Rule]]:
    """Each stage's rules join those before it, once these have nothing left to do."""
    lossy = {"float32": [], "int8": [[int8.calibrate], [int8.int8_dense]], "float16": [[float16.float16]]}
    exact = [
        _all_in(unused),
        [*_all_in(noops, constants, branches, layout, duplicates), kernels.gelu, kernels.layer_normalization],
        [attention.attention] if settings.target == "onnxruntime" else [],
        [kernels.swish] if settings.target == "onnxruntime" else [],
    ]
    chosen = [[rule for rule in stage if rule.family in settings.families] for stage in exact]
    return [stage for stage in chosen if stage] + lossy[settings.precision]
