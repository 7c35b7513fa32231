"""A whole training step (forward, backward, AdamW) beside PyTorch and JAX."""

from itertools import pairwise

import numpy as np

from corpus import cached_paragraphs
from harness import DEVICE, WORK, compare, one_core, run, table, timed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# name -> the input's shape, the layers' widths or the convolutions' channels, and the steps to time
CASES = {
    "MLP 784-256-10": ((64, 784), [784, 256, 10], 500),
    "tiny MLP 2-32-32-3": ((64, 2), [2, 32, 32, 3], 2000),
    "feed-forward block": ((8, 64, 384), [384, 1536, 384], 40),
    "small CNN": ((64, 1, 28, 28), [1, 16, 32], 60),
}


def data(name):
    shape = CASES[name][0]
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    return x, random.standard_normal(shape, np.float32) if len(shape) == 3 else random.integers(3, size=shape[0])


def session_step(session, *batch):
    session.train_step(*batch)
    session.optimizer_step()
    session.lazy_reset_grad()


def workbench(name):
    import workbench as wb
    from workbench.course.networks import Network, dense_stack, small_cnn

    (shape, widths, _), loss = CASES[name], "cross_entropy"
    model = small_cnn(28, 10, widths[1:]) if len(shape) == 4 else dense_stack(widths, "Relu")
    if len(shape) == 3:
        net, loss = Network(["batch", "tokens", 384]), "mse"
        wide = net.Gelu(net.Add(net.MatMul(net.x, net.normal("up", 384, 1536, scale=0.05)), net.normal("b1", 1536)))
        y = net.Add(net.MatMul(wide, net.normal("down", 1536, 384, scale=0.03)), net.normal("b2", 384))
        model = net.finish(net.LayerNormalization(net.Add(y, net.x), net.normal("gain", 384), net.normal("b3", 384)))
    session, batch = wb.TrainingSession(model, loss, device=DEVICE), data(name)
    return lambda: session_step(session, *batch)


def pytorch(name, compiled):
    import torch
    from torch import nn

    (shape, widths, _), loss = CASES[name], nn.functional.cross_entropy
    if len(shape) == 4:
        blocks = [
            [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)] for a, b in pairwise(widths)
        ]
        model = forward = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 49, 10))
    elif len(shape) == 3:
        model, loss = (
            nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384), nn.LayerNorm(384)),
            nn.MSELoss(),
        )

        def forward(x):
            return model[3](x + model[2](model[1](model[0](x))))
    else:
        model = forward = nn.Sequential(
            *[part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())][:-1]
        )
    optimizer, batch = torch.optim.AdamW(model.to(DEVICE).parameters(), fused=True), [*map(torch.tensor, data(name))]
    objective = (torch.compile if compiled else lambda f: f)(lambda x, y: loss(forward(x), y))
    return lambda: torch_step(objective(*(array.to(DEVICE) for array in batch)), optimizer)


def torch_step(loss, optimizer):
    """As a session's step, it takes its batch from the host and gives the loss back."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def jax_step(name):
    import jax
    from jax import lax, nn
    from jax import numpy as jnp

    (shape, widths, _), random = CASES[name], np.random.default_rng(0)
    sizes = [(3, 3, a, b) for a, b in pairwise(widths)] + [(32 * 49, 10)] if len(shape) == 4 else list(pairwise(widths))
    weights = [(random.standard_normal(s, np.float32) * 0.05, jnp.zeros(s[-1]), jnp.ones(s[-1])) for s in sizes]

    def objective(weights, x, y):
        h = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        for w, b, gain in weights[:-1]:
            if x.ndim == 4:
                h = lax.conv_general_dilated(h, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
                h = nn.relu(nn.standardize(h, (0, 1, 2)) * gain + b)
                h = h.reshape(len(h), h.shape[1] // 2, 2, -1, 2, h.shape[3]).max((2, 4))
            else:
                h = nn.gelu(h @ w + b, approximate=False) if x.ndim == 3 else nn.relu(h @ w + b)
        w, b, gain = weights[-1]
        if x.ndim == 3:
            return jnp.mean((nn.standardize(x + h @ w + b) * gain - y) ** 2)
        return -jnp.take_along_axis(nn.log_softmax(h.reshape(len(h), -1) @ w + b), y[:, None], 1).mean()

    def update(state, x, y):
        weights, m, v = state
        g = jax.grad(objective)(weights, x, y)
        m, v = (
            jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g),
            jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g),
        )
        return jax.tree.map(lambda w, m, v: w - 1e-3 * m / (jnp.sqrt(v) + 1e-6), weights, m, v), m, v

    state = [(jax.tree.map(jnp.array, weights), *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))]
    update, batch = jax.jit(update, donate_argnums=0), list(map(jnp.array, data(name)))
    return lambda: state.append(jax.block_until_ready(update(state.pop(), *batch)))


def measure(contender):
    seconds = {}
    for name, (_, _, repeats) in CASES.items():
        step = (
            workbench(name)
            if contender == "workbench"
            else jax_step(name)
            if contender == "JAX"
            else pytorch(name, "compiled" in contender)
        )
        timed(step, 5)
        seconds[name] = timed(step, repeats)
    return seconds


def fine_tune(contender):
    texts = [text for text in cached_paragraphs() if 100 < len(text) < 200]
    pairs = [" ".join(text.split()[:8]) for text in texts[:16]], texts[:16]
    if contender == "workbench":
        import workbench as wb

        session = wb.TrainingSession(MINILM, "info_nce", wb.AdamW(2e-5), device=DEVICE)
        return {"seconds": timed(lambda: session_step(session, *pairs), 12)}
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = (
        AutoModel.from_pretrained(MINILM, add_pooling_layer=False).train().to(DEVICE),
        AutoTokenizer.from_pretrained(MINILM),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)

    def embed(texts):
        feeds = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        return torch.nn.functional.normalize((model(**feeds)[0] * feeds["attention_mask"][..., None]).sum(1))

    def step():
        scores = 20 * embed(pairs[0]) @ embed(pairs[1]).T
        torch_step(torch.nn.functional.cross_entropy(scores, torch.arange(16, device=DEVICE)), optimizer)

    return {"seconds": timed(step, 12)}


def checkpoint_times(contender):
    path = WORK / "checkpoint"
    if contender == "workbench":
        import workbench as wb

        save, load = wb.TrainingSession(MINILM, "info_nce").checkpoint.save, wb.Checkpoint.load
    else:
        import torch
        from transformers import AutoModel

        state = [
            {k: v.to(DEVICE, copy=True) for k, v in AutoModel.from_pretrained(MINILM).state_dict().items()}
            for _ in range(3)
        ]
        save, load = lambda path: torch.save(state, path), torch.load
    saves = [(path.unlink(missing_ok=True), timed(lambda: save(path)))[1] for _ in range(7)]
    return {"save": np.median(saves), "load": timed(lambda: load(path), 7)}


def steps(title="One step"):
    peers = ["PyTorch", "PyTorch compiled", "JAX"] if DEVICE == "cpu" else ["PyTorch"]
    results = compare(measure, ["workbench", *peers])
    ours = results["workbench"]
    rows = [
        [name, f"{ours[name] * 1e3:.3g}", *(f"{results[peer][name] / ours[name]:.2f}" for peer in peers)]
        for name in CASES
    ]
    table(title, ["", "ms", *(f"× {peer}" for peer in peers)], rows)


def one_thread():
    with one_core():
        steps("One step on one core")


def minilm():
    cached_paragraphs()
    ours, theirs = compare(fine_tune, ["workbench", "PyTorch"]).values()
    files = list(compare(checkpoint_times, ["workbench", "PyTorch"]).values())
    rows = [
        [
            "a step on 16 pairs",
            f"{ours['seconds']:.3f}",
            f"{theirs['seconds'] / ours['seconds']:.2f}",
            f"{ours['megabytes']:.0f} / {theirs['megabytes']:.0f}",
        ]
    ]
    rows += [
        [f"checkpoint {kind}", f"{files[0][kind]:.3f}", f"{files[1][kind] / files[0][kind]:.2f}", ""]
        for kind in ("save", "load")
    ]
    table("Fine-tuning MiniLM", ["", "s", "× PyTorch", "peak MB / PyTorch's"], rows)


if __name__ == "__main__":
    run(globals(), [steps, one_thread, minilm], [steps, minilm])
