"""How token vectors become a sentence's vector, as a sentence-transformers folder of any release describes it."""

from dataclasses import dataclass, field
from typing import Any

from workbench.models.source import Folder
from workbench.runtime.files import read_json

POOLINGS = ("mean", "max", "first", "last")
# Their name, their flag in older releases, and ours; in the order in which several are concatenated.
_MODES = [
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
]
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ACTIVATIONS = {
    "Tanh": "tanh",
    "Identity": "identity",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}


@dataclass
class SentenceSpec:
    subfolder: str = ""  # of the encoder's files
    pooling: str = "mean"  # several that are concatenated are joined by "+"
    include_prompt: bool = True
    head: list[dict[str, Any]] = field(default_factory=list)  # what follows pooling, up to a final Normalize
    normalize: bool = False
    truncate_dim: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def read_spec(folder: Folder) -> SentenceSpec:
    try:
        return _read_modules(folder) if folder.has("modules.json") else SentenceSpec()
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{folder.label} has a sentence-transformers setting of the wrong kind ({error}).") from None


def _read_modules(folder: Folder) -> SentenceSpec:
    spec = SentenceSpec()
    try:
        modules = [(module["type"], module["path"]) for module in read_json(folder.fetch("modules.json"))]
    except (KeyError, TypeError):
        raise ValueError(f"modules.json of {folder.label} must list modules, each with a type and a path.") from None
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in modules]
    for position, (kind, (full_name, path)) in enumerate(zip(kinds, modules, strict=True)):
        subfolder = f"{path}/" if path else ""
        if (position, kind) == (0, "Transformer"):
            _read_transformer(spec, folder, subfolder)
        elif (position, kind) == (1, "Pooling"):
            _read_pooling(spec, folder.json(subfolder + "config.json", required=True), folder.label)
        elif position > 1 and kind in ("Dense", "Normalize"):
            config = folder.json(subfolder + "config.json", required=kind == "Dense")
            spec.head.append(_head_step(kind, subfolder, config, folder.label))
        elif position < 2 or kind != "Dropout":  # Dropout does nothing at inference
            raise ValueError(
                f"{folder.label} has the module {full_name} in place {position}, which is not supported. "
                "Supported is a Transformer, then Pooling, then any Dense and Normalize modules."
            )
    while spec.head and spec.head[-1]["kind"] == "Normalize":
        spec.normalize = bool(spec.head.pop())
    settings = folder.json("config_sentence_transformers.json")
    spec.prompts = {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()}
    spec.default_prompt_name, spec.truncate_dim = settings.get("default_prompt_name"), settings.get("truncate_dim")
    return spec


def _read_transformer(spec: SentenceSpec, folder: Folder, subfolder: str) -> None:
    names = (f"{subfolder}sentence_{family}_config.json" for family in _FAMILIES)
    config = next((folder.json(name) for name in names if folder.has(name)), {})
    modalities = config.get("modality_config", {})
    processing = {
        key: value for part in (config.get("processing_kwargs") or {}).values() for key, value in part.items()
    }
    unsupported = {
        "transformer_task": config.get("transformer_task", "feature-extraction") != "feature-extraction",
        "modality_config": "message" in modalities
        or modalities.get("text", {}).get("method_output_name", "last_hidden_state") != "last_hidden_state",
        "processing_kwargs": processing.keys() - {"max_length"},
    }
    for name, differs in unsupported.items():
        if differs:
            raise ValueError(f"{folder.label} sets {name} to {config[name]!r}, which is not supported.")
    tokenizer = config.get("processor_kwargs") or config.get("tokenizer_args") or {}
    spec.max_length = processing.get("max_length") or tokenizer.get("model_max_length") or config.get("max_seq_length")
    spec.subfolder, spec.lower_case = subfolder, bool(config.get("do_lower_case"))


def _read_pooling(spec: SentenceSpec, config: dict[str, Any], label: str) -> None:
    ours = {theirs: name for theirs, _, name in _MODES}
    modes = config.get("pooling_mode") or [theirs for theirs, flag, _ in _MODES if config.get(flag)] or "mean"
    try:
        spec.pooling = "+".join(ours[mode] for mode in ([modes] if isinstance(modes, str) else modes))
    except KeyError as error:
        raise ValueError(f"{label} pools with {error}, which is not supported.") from None
    spec.include_prompt = config.get("include_prompt", True)


def _head_step(kind: str, subfolder: str, config: dict[str, Any], label: str) -> dict[str, Any]:
    for name in ("module_input_name", "module_output_name"):
        if config.get(name) not in (None, "sentence_embedding"):
            raise ValueError(f"The {kind} module of {label} works on {config[name]!r}, which is not supported.")
    if kind == "Normalize":
        return {"kind": kind}
    function = config.get("activation_function", "torch.nn.Tanh")
    activation = _ACTIVATIONS.get(function.rpartition(".")[2]) if function.startswith("torch.") else None
    if activation is None:
        raise ValueError(f"The Dense module of {label} uses {function}. Supported are {', '.join(_ACTIVATIONS)}.")
    return {"kind": kind, "folder": subfolder, "activation": activation, "residual": config.get("use_residual", False)}
