"""Export MiniLM, DistilBERT and ResNet-50 with both of PyTorch's exporters. Runs in the peers' environment."""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForImageClassification

TEXT_MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "distilbert": "distilbert/distilbert-base-uncased"}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)))[0]


def export(
    name: str, model: torch.nn.Module, example: dict[str, torch.Tensor], axes: dict[int, str], folder: Path
) -> None:
    names = list(example)
    wrapped = FirstOutput(model, names).eval()
    for exporter in ("torchscript", "dynamo"):
        path = folder / f"{name}-{exporter}.onnx"
        if path.exists():
            continue
        if exporter == "dynamo":
            options = {"dynamo": True, "dynamic_shapes": (tuple(axes for _ in names),), "external_data": False}
        else:
            options = {"dynamo": False, "dynamic_axes": dict.fromkeys(names, axes), "opset_version": 17}
        torch.onnx.export(wrapped, tuple(example.values()), path, input_names=names, output_names=["output"], **options)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, repository in TEXT_MODELS.items():
        mask = torch.ones(2, 16, dtype=torch.int64)
        mask[1, 9:] = 0
        example = {"input_ids": torch.randint(1000, (2, 16)), "attention_mask": mask}
        export(name, AutoModel.from_pretrained(repository), example, {0: "batch", 1: "tokens"}, folder)
    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export("resnet50", resnet, {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
