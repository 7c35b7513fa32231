"""The NCE loss beside PyTorch, and skip-gram beside gensim. Needs Debian's dict-gcide, or its path in GCIDE."""

import gzip
import os
import re

import numpy as np

from harness import CORES, WORK, call, compare, run, table, timed

CORPUS = WORK / "gcide.txt"


def loss_times(contender):
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, np.float32) / 9 for shape in ((1024, 128), (100_000, 128)))
    bias, labels = np.zeros(100_000, np.float32), random.integers(100_000, size=1024)
    if contender == "workbench":
        import workbench as wb

        def forward():
            return wb.nce_loss(x, labels, weight, bias, num_negatives=20, seed=random)

        return {
            "loss": timed(forward, 200),
            "with sparse gradients": timed(lambda: forward().gradients(sparse=True), 100),
        }
    import torch
    from torch.nn.functional import embedding, softplus

    x, weight, bias = (torch.tensor(array, requires_grad=True) for array in (x, weight, bias[:, None]))
    signs = torch.tensor([-1.0] + [1.0] * 20)

    def cost():
        ids = torch.cat([torch.tensor(labels)[:, None], torch.randint(100_000, (1024, 20))], 1)
        z = (embedding(ids, weight, sparse=True) @ x[:, :, None] + embedding(ids, bias, sparse=True))[..., 0]
        return softplus((z - np.log(20 / 100_000)) * signs).sum(1)

    def gradients():  # coalesced, so that each class comes once, as ours do
        return [each.coalesce() for each in torch.autograd.grad(cost().sum(), [x, weight, bias])[1:]]

    return {"loss": timed(torch.no_grad()(cost), 200), "with sparse gradients": timed(gradients, 40)}


def loss():
    ours, theirs = compare(loss_times, ["workbench", "PyTorch"]).values()
    rows = [
        [name, f"{ours[name] * 1e3:.2f}", f"{theirs[name] / ours[name]:.1f}"]
        for name in ("loss", "with sparse gradients")
    ]
    table("Batch 1,024, dimension 128, 100,000 classes, k = 20", ["", "ms", "× PyTorch"], rows)


def session():
    import workbench as wb
    from workbench.course.networks import dense_stack

    def step_time(classes):
        trainer, random = (
            wb.TrainingSession(dense_stack([128, 128]), wb.NCE(classes, num_negatives=20)),
            np.random.default_rng(0),
        )
        x = random.standard_normal((128, 128), np.float32)

        def step():
            trainer.train_step(x, random.integers(classes, size=128))
            trainer.optimizer_step()
            trainer.lazy_reset_grad()

        timed(step, 300)
        return timed(step, 300)

    seconds = {classes: step_time(classes) for classes in (10_000, 100_000, 1_000_000)}
    rows = [[f"{classes:,}", f"{time * 1e3:.2f}", f"{time / seconds[10_000]:.2f}"] for classes, time in seconds.items()]
    table("A TrainingSession step with wb.NCE: batch 128, k = 20", ["classes", "ms", "× the first"], rows)


def train(contender, epochs=5):
    trained = []
    if contender == "workbench":
        import workbench as wb

        seconds = timed(lambda: trained.append(wb.WordVectors.train(CORPUS, epochs=epochs)))
        trained[0].save(WORK / f"{contender}.bin", binary=True)
    else:
        from gensim.models import Word2Vec

        seconds = timed(lambda: trained.append(Word2Vec(corpus_file=str(CORPUS), sg=1, workers=CORES, epochs=epochs)))
        trained[0].wv.save_word2vec_format(str(WORK / f"{contender}.bin"), binary=True)
    return {"seconds": seconds}


def quality(contender, trained_by):
    from gensim.models import KeyedVectors
    from gensim.test.utils import datapath

    vectors = KeyedVectors.load_word2vec_format(str(WORK / f"{trained_by}.bin"), binary=True)
    return {"spearman": float(vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))[1][0])}


def skipgram():
    if not CORPUS.exists():
        with gzip.open(os.environ.get("GCIDE", "/usr/share/dictd/gcide.dict.dz"), "rt", encoding="latin-1") as file:
            entries = re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\", " ", file.read().lower()).split("\n\n")
        CORPUS.write_text("\n".join(" ".join(re.findall("[a-z]+", entry)) for entry in entries))
    call(train, "workbench", 1)  # compiles
    results = compare(train, ["workbench", "gensim"])
    rows = [
        [
            name,
            f"{result['seconds']:.2f}",
            f"{results['gensim']['seconds'] / result['seconds']:.1f}",
            f"{call(quality, 'gensim', name)['spearman']:.3f}",
            f"{result['megabytes']:.0f}",
        ]
        for name, result in results.items()
    ]
    words = len(CORPUS.read_text().split())
    table(
        f"Skip-gram, five epochs of {words:,} words from the file",
        ["", "s", "× gensim", "WordSim-353", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    run(globals(), [loss, session, skipgram])
