"""wb.optimize."""

from collections.abc import Iterable, Mapping
from typing import Any

from workbench.models.onnx_reader import OnnxFile
from workbench.optimizer.editor import Settings
from workbench.optimizer.result import OptimizationResult
from workbench.optimizer.rules import CLEANUP, FAMILIES
from workbench.runtime import checks
from workbench.runtime.options import named_device

TARGETS = ("onnx", "onnxruntime", "functions")


def optimize(
    source: Any,
    target: str = "onnx",
    fuse: bool = True,
    keep: str | Iterable[str] = (),
    rules: str | Iterable[str] | None = None,
    max_rewrites: int | None = None,
    device: str = "cpu",
    precision: str = "float32",
    calibration: Any = None,
    *,
    revision: str | None = None,
    file: str | None = None,
) -> OptimizationResult:
    """Rewrite a model so that it gives the same answers with less work. The source is never changed.

    `target` says which nodes the result may hold: standard ones, the runtime's kernels for `device`, or local
    functions. `fuse=False` only cleans up. `keep` names nodes and values that must survive. `rules` picks among the
    families unused, noops, constants, linear, activations and kernels. `calibration` is typical feeds, for int8.
    """
    checks.one_of("target", target, TARGETS)
    device = named_device(device, precision)
    families = set(FAMILIES if fuse else CLEANUP)
    if rules is not None:
        families &= {checks.one_of("each of rules", name, FAMILIES) for name in checks.names("rules", rules)}
    if max_rewrites is not None:
        checks.whole_number("max_rewrites", max_rewrites, least=0)
    feeds: Any = [] if calibration is None else [calibration] if isinstance(calibration, Mapping) else list(calibration)
    if feeds and precision != "int8":
        raise ValueError("calibration applies only to precision='int8'.")
    if not all(isinstance(feed, Mapping) for feed in feeds):
        raise TypeError("calibration must be feeds: dicts from each input's name to an array.")
    settings = Settings(frozenset(families), target, device, precision, checks.names("keep", keep), feeds, max_rewrites)
    return OptimizationResult(OnnxFile.of(source, revision, file), settings)
