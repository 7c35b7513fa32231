import numpy as np
import onnx
import pytest

import workbench as wb
from peers import ask

pytestmark = pytest.mark.parity
EXPORT = """
import numpy as np, torch, transformers
from torch import nn
torch.manual_seed(0)
class Last(nn.Module):
    def __init__(self, inner, width, pick):
        super().__init__()
        self.inner, self.head, self.pick = inner, nn.Linear(width, 3), pick
    def forward(self, x):
        return self.head(self.pick(self.inner(x)[0]))
if name == "mlp":
    model, x = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)), torch.randn(6, 5)
elif name == "cnn":
    blocks = [nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    blocks += [nn.Conv2d(4, 4, 3, 2, groups=2, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.AdaptiveAvgPool2d(1)]
    model, x = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4, 3)), torch.randn(6, 2, 12, 12)
elif name in ("LSTM", "GRU"):
    inner = getattr(nn, name)(4, 5, 2, batch_first=True, bidirectional=True)
    model, x = Last(inner, 10, lambda y: y[:, -1]), torch.randn(6, 7, 4)
else:
    inner = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased", dropout=0, attention_dropout=0)
    model, x = Last(inner, 768, lambda y: y[:, 0]), torch.randint(1000, 1020, (6, 9))
nn.functional.cross_entropy(model.train()(x), torch.arange(6) % 3).backward()
np.savez(folder + "/torch.npz", x=x, **{key: p.grad for key, p in model.named_parameters()})
legacy = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamic_axes": {"x": [0]}}
options = {"optimize": False} if dynamo else legacy
torch.onnx.export(model, (x,), folder + "/model.onnx", input_names=["x"], dynamo=dynamo, **options)
answer = None
"""


@pytest.mark.parametrize(
    "name, dynamo",
    [*((name, False) for name in ("mlp", "cnn", "LSTM", "GRU", "distilbert")), ("mlp", True), ("distilbert", True)],
)
def test_pytorchs_gradients(tmp_path, name, dynamo):
    ask(EXPORT, name=name, dynamo=dynamo, folder=str(tmp_path))
    expected, session = dict(np.load(tmp_path / "torch.npz")), wb.TrainingSession(tmp_path / "model.onnx")
    session.train_step(expected.pop("x"), np.arange(6) % 3)
    onnx.checker.check_model(session.gradient_graph)
    assert session.gradients.keys() == expected.keys()
    for key, wanted in expected.items():
        if "k_lin.bias" not in key:  # its true gradient is 0, so both sides give only rounding noise
            assert np.abs(session.gradients[key] - wanted).max() <= 1e-4 * np.abs(wanted).max(), key


@pytest.mark.parametrize("binary", [False, True])
def test_gensim_opens_word_vectors_and_we_open_its(tmp_path, binary):
    vectors = wb.WordVectors(["é", "b"], np.random.default_rng(0).normal(size=(2, 5)))
    vectors.save(tmp_path / "ours", binary)
    script = """
from gensim.models import KeyedVectors
answer = KeyedVectors.load_word2vec_format(folder + "/ours", binary=binary)
answer = answer.save_word2vec_format(folder + "/its", binary=binary)
"""
    ask(script, folder=str(tmp_path), binary=binary)
    again = wb.WordVectors.load(tmp_path / "its", binary)
    assert again.words == vectors.words and (again.vectors == vectors.vectors).all()
