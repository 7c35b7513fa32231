"""The rules, one family to a file, and the order in which they run."""

from workbench.optimizer.editor import Rule, Settings
from workbench.optimizer.rules import (
    absorb,
    activations,
    attention,
    branches,
    constants,
    duplicates,
    float16,
    int8,
    kernels,
    layout,
    linear,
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
    for_runtime = settings.target == "onnxruntime"
    general = [*_all_in(noops, constants, branches, layout, duplicates), kernels.gelu, kernels.layer_normalization]
    # The attention kernel takes its own factor, and a fused activation would hide its layer from a lossy precision.
    general += [rule for rule in _all_in(absorb, linear) if not (for_runtime and rule is absorb.distant_factor)]
    fused = [activations.activation] if settings.target != "onnx" and settings.precision == "float32" else []
    exact = [_all_in(unused), general, [attention.attention] * for_runtime, fused + [kernels.swish] * for_runtime]
    chosen = [[rule for rule in stage if rule.family in settings.families] for stage in exact]
    return [stage for stage in chosen if stage] + lossy[settings.precision]
