"""Which safetensors files hold a checkpoint. Light to import, so that a cached model can be recognised quickly."""

from workbench.models.source import Folder

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def weight_files(folder: Folder, subfolder: str = "") -> list[str]:
    if folder.has(subfolder + "model.safetensors"):
        return [subfolder + "model.safetensors"]
    shards = folder.json(subfolder + "model.safetensors.index.json").get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ValueError(f"The weight_map of {folder.label} must give each weight's file name. Download it again.")
    return sorted({subfolder + name for name in shards.values()})


def no_weights(folder: Folder, subfolder: str = "") -> Exception:
    if any(folder.has(subfolder + name) for name in _PICKLES):
        return ValueError(
            f"{folder.label} has only pickled weights ({subfolder}pytorch_model.bin), which can run code and are never "
            "loaded. Open it in transformers or sentence-transformers and save it again, which writes safetensors."
        )
    return FileNotFoundError(f"{folder.label} has no {subfolder}model.safetensors and no ONNX file.")
