"""Which safetensors files hold a checkpoint. Light to import, so that a cached model can be recognised quickly."""

from workbench.models.source import Folder

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def weight_files(folder: Folder, subfolder: str = "") -> list[str]:
    if folder.has(subfolder + "model.safetensors"):
        return [subfolder + "model.safetensors"]
    shards = folder.json(subfolder + "model.safetensors.index.json").get("weight_map", {})
    return sorted({subfolder + name for name in shards.values()})


def no_weights(folder: Folder, subfolder: str = "") -> Exception:
    if any(folder.has(subfolder + name) for name in _PICKLES):
        return ValueError(
            f"{folder.label} has only pickled weights ({subfolder}pytorch_model.bin), which can run code and are never "
            "loaded. Open it in transformers or sentence-transformers and save it again, which writes safetensors."
        )
    return FileNotFoundError(f"{folder.label} has no {subfolder}model.safetensors and no ONNX file.")
