"""Embeddings beside sentence-transformers, fastembed and OpenVINO."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from corpus import cached_paragraphs
from harness import CORES, DEVICE, WORK, call, compare, one_core, run, table, timed

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_COPY = WORK / "minilm-onnx"  # Xenova's export of the same model, cut at the same 256 tokens
QUERY = "how do I sort an array in place"
CONTENDERS = ["workbench float32", "workbench int8", "sentence-transformers", "fastembed"]
CONTENDERS += ["OpenVINO float32", "OpenVINO bfloat16"]


def prepare():
    from huggingface_hub import snapshot_download

    cached_paragraphs()
    if not ONNX_COPY.exists():
        shutil.copytree(
            snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]), ONNX_COPY
        )
        settings = ONNX_COPY / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": 256}))
    for contender in CONTENDERS[:3]:
        call(first_vector, contender)


def workbench(precision, name):
    import workbench as wb

    return wb.EmbeddingModel(name, precision=precision, device=DEVICE).encode


def sentence_transformers(name, half):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=DEVICE, local_files_only=True)
    return partial((model.half() if half else model).encode, batch_size=32 if DEVICE == "cpu" else 256)


def fastembed():
    """It does not sort by length itself. Sorted batches of 16 are several times faster than its defaults."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
    TextEmbedding.add_custom_model("local/minilm", PoolingType.MEAN, normalization=True, sources=source, dim=384)
    model = TextEmbedding("local/minilm", threads=CORES, specific_model_path=str(ONNX_COPY))

    def encode(texts):
        order = np.argsort([len(text) for text in texts])
        return np.array(list(model.embed([texts[i] for i in order], batch_size=16)))[np.argsort(order)]

    return encode


def openvino(hint, precision):
    """Batches of about 512 tokens, sorted by token count, on one stream per core."""
    import openvino as ov
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(ONNX_COPY / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": precision}
    settings |= {"NUM_STREAMS": CORES} if hint == "THROUGHPUT" else {}
    queue = ov.AsyncInferQueue(ov.Core().compile_model(ONNX_COPY / "onnx" / "model.onnx", "CPU", settings))

    def pool(request, job):
        vectors, chosen, mask = job
        sums = (mask[:, None, :].astype(np.float32) @ request.get_output_tensor(0).data)[:, 0]
        vectors[chosen] = sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def encode(texts):
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        vectors = np.empty((len(rows), 384), np.float32)
        while order:
            count = max(1, 512 // len(rows[order[0]]))
            chosen, order = order[:count], order[count:]
            ids = np.zeros((len(chosen), len(rows[chosen[0]])), np.int64)
            for row, index in enumerate(chosen):
                ids[row, : len(rows[index])] = rows[index]
            mask = (ids > 0).astype(np.int64)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            queue.start_async(feeds, (vectors, chosen, mask))
        queue.wait_all()
        return vectors

    queue.set_callback(pool)
    return encode


def load(contender, bulk=False, name=MINILM):
    if contender.startswith("workbench"):
        return workbench(contender.split()[1], name)
    if contender.startswith("OpenVINO"):
        return openvino("THROUGHPUT" if bulk else "LATENCY", "f32" if "float32" in contender else "bf16")
    return fastembed() if contender == "fastembed" else sentence_transformers(name, "float16" in contender)


def throughput(contender, count, name=MINILM):
    encode, texts = load(contender, True, name), cached_paragraphs()
    encode(texts[-64:])
    seconds = timed(lambda: np.save(WORK / f"{contender}.npy", encode(texts[:count])))
    return {"rate": count / seconds}


def extremes(contender):
    encode, texts = load(contender, bulk=True), cached_paragraphs()
    cases = {
        "3 words": [" ".join(text.split()[:3]) for text in texts[:2000]],
        "2,000 words": [" ".join(texts[i : i + 80]) for i in range(60)],
    }
    encode(texts[-64:])
    return {name: timed(lambda each=each: encode(each)) for name, each in cases.items()}


def one_query(contender):
    encode = load(contender)
    return {"seconds": timed(lambda: encode([QUERY]), 300)}


def bulk_and_query(contender, count):
    encode, texts = load(contender), cached_paragraphs()[:count]
    np.save(WORK / f"{contender}.npy", encode(texts))
    return {"rate": count / timed(lambda: encode(texts), 3), "seconds": timed(lambda: encode([QUERY]), 300)}


def first_vector(contender):
    load(contender)([QUERY])
    return {}


def stream(contender, count):
    import workbench as wb

    texts = cached_paragraphs()
    model = wb.EmbeddingModel(MINILM, precision="int8")
    seconds = timed(lambda: model.encode(f"{texts[i % len(texts)]} {i}" for i in range(count)))
    return {"rate": count / seconds, "result": count * model.dimension * 4 / 2**20}


def agreement(contender):
    reference, vectors = (np.load(Path(WORK, f"{name}.npy")) for name in ("sentence-transformers", contender))
    cosines = (reference * vectors).sum(1) / np.linalg.norm(reference, axis=1) / np.linalg.norm(vectors, axis=1)
    return f"{cosines.mean():.5f}, {cosines.min():.5f}"


def minilm():
    prepare()
    bulk, query, cold = (
        compare(throughput, CONTENDERS, 2000),
        compare(one_query, CONTENDERS),
        compare(first_vector, CONTENDERS),
    )
    header = [
        "",
        "texts/s",
        "× fastembed",
        "cosine: mean, worst",
        "one query, ms",
        "process to first vector, s",
        "peak MB",
    ]
    rows = [
        [
            name,
            f"{bulk[name]['rate']:.0f}",
            f"{bulk[name]['rate'] / bulk['fastembed']['rate']:.2f}",
            agreement(name),
            f"{query[name]['seconds'] * 1e3:.2f}",
            f"{cold[name]['process']:.2f}",
            f"{bulk[name]['megabytes']:.0f}",
        ]
        for name in CONTENDERS
    ]
    table("all-MiniLM-L6-v2, 2,000 paragraphs", header, rows)


def other_models():
    rows = []
    for name, count in (("all-mpnet-base-v2", 200), ("paraphrase-multilingual-MiniLM-L12-v2", 600)):
        results = compare(throughput, CONTENDERS[:3], count, f"sentence-transformers/{name}")
        peer = results["sentence-transformers"]["rate"]
        ratios = [f"{results[ours]['rate'] / peer:.1f}" for ours in CONTENDERS[:2]]
        rows.append([name, f"{peer:.0f}", *ratios, agreement("workbench int8")])
    table(
        "Other encoders",
        ["", "sentence-transformers, texts/s", "float32 ×", "int8 ×", "int8 cosine: mean, worst"],
        rows,
    )


def lengths():
    prepare()
    results = compare(extremes, [*CONTENDERS[:2], *CONTENDERS[3:]])
    rows = [
        [name, *(f"{results['fastembed'][case] / result[case]:.2f}" for case in ("3 words", "2,000 words"))]
        for name, result in results.items()
    ]
    table("Very short and very long texts, × fastembed", ["", "3 words", "2,000 words"], rows)


def memory():
    rows = []
    for count in (1, 10_000, 100_000):
        result = call(stream, "workbench", count)
        rows.append([f"{count:,}", f"{result['rate']:.0f}", f"{result['result']:.0f}", f"{result['megabytes']:.0f}"])
    table("int8, texts from a generator", ["texts", "texts/s", "result, MB", "peak MB"], rows)


def one_thread():
    prepare()
    with one_core():
        results = compare(throughput, CONTENDERS, 600)
    table("One core, texts/s", CONTENDERS, [[f"{result['rate']:.0f}" for result in results.values()]])


def on_cuda():
    contenders = ["workbench float32", "workbench float16", "sentence-transformers", "sentence-transformers float16"]
    results = compare(bulk_and_query, contenders, min(10_000, len(cached_paragraphs())))
    rows = [
        [name, f"{result['rate']:,.0f}", f"{result['seconds'] * 1e3:.2f}", agreement(name)]
        for name, result in results.items()
    ]
    table("all-MiniLM-L6-v2 on CUDA", ["", "texts/s", "one query, ms", "cosine: mean, worst"], rows)


if __name__ == "__main__":
    run(globals(), [minilm, lengths, other_models, one_thread, memory], [on_cuda])
