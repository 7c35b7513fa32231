"""A training step on networks that PyTorch defines and exports, as users bring them, beside PyTorch itself."""

import numpy as np

from harness import DEVICE, WORK, call, compare, run, table, timed
from training import session_step, torch_step

# name -> the input's shape, and the steps to time
CASES = {
    "ResNet-18": ((16, 3, 64, 64), 6),
    "MobileNetV2": ((16, 3, 64, 64), 6),
    "ViT, 4 layers of 192": ((16, 3, 64, 64), 6),
    "LSTM of 128, 20,000 words": ((32, 64), 15),
    "GRU of 128, 20,000 words": ((32, 64), 15),
}


def batch(name):
    shape, random = CASES[name][0], np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32) if len(shape) == 4 else random.integers(20_000, size=shape)
    return x, random.integers(10, size=len(x))


def network(name):
    import torch
    import transformers as t
    from torch import nn

    class Classifier(nn.Module):
        def __init__(self, body, features, width):
            super().__init__()
            self.body, self.features, self.head = body, features, nn.Linear(width, 10)

        def forward(self, x):
            return self.head(self.features(self.body(x)))

    torch.manual_seed(0)
    if name.startswith("ResNet"):
        config = t.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
        return Classifier(t.ResNetModel(config), lambda y: y[1].flatten(1), 512)
    if name.startswith("MobileNet"):
        return Classifier(t.MobileNetV2Model(t.MobileNetV2Config(tf_padding=False)), lambda y: y[1], 1280)
    if name.startswith("ViT"):
        sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 3}
        body = t.ViTModel(t.ViTConfig(image_size=64, patch_size=8, **sizes), add_pooling_layer=False)
        return Classifier(body, lambda y: y[0][:, 0], 192)
    recurrent = getattr(nn, name.split()[0])(128, 128, batch_first=True)
    return Classifier(nn.Sequential(nn.Embedding(20_000, 128), recurrent), lambda y: y[0][:, -1], 128)


def export(contender):
    import torch

    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamic_axes": {"x": [0]}}
    for name in (name for name in CASES if not (WORK / f"{name}.onnx").exists()):
        example = (torch.tensor(batch(name)[0]),)
        torch.onnx.export(network(name), example, WORK / f"{name}.onnx", input_names=["x"], dynamo=False, **options)
    return {}


def workbench(name):
    import workbench as wb

    session, given = wb.TrainingSession(WORK / f"{name}.onnx", device=DEVICE), batch(name)
    return lambda: session_step(session, *given)


def pytorch(name):
    import torch

    model, (x, y) = network(name).train().to(DEVICE), map(torch.tensor, batch(name))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return lambda: torch_step(torch.nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)), optimizer)


def measure(contender):
    seconds = {}
    for name, (_, repeats) in CASES.items():
        step = (workbench if contender == "workbench" else pytorch)(name)
        timed(step, 2)
        seconds[name] = timed(step, repeats)
    return seconds


def steps():
    call(export, "PyTorch")
    ours, theirs = compare(measure, ["workbench", "PyTorch"]).values()
    rows = [[name, f"{ours[name] * 1e3:.3g}", f"{theirs[name] / ours[name]:.2f}"] for name in CASES]
    table("One step on PyTorch's exports", ["", "ms", "× PyTorch"], rows)


if __name__ == "__main__":
    run(globals(), [steps], [steps])
