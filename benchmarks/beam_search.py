"""Beam search beside transformers, CTranslate2 and onnxruntime-genai."""

import json
import subprocess
from itertools import groupby

import numpy as np

from corpus import cached_paragraphs
from harness import CORES, DEVICE, PEERS, WORK, call, compare, one_core, run, table, timed

GPT2, T5, SMOL = "distilbert/distilgpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder(tool, name):
    return WORK / f"{tool}-{name.rpartition('/')[2]}"


def prepare(contender, name):
    """Converts the model, and writes the prompts for all to read."""
    from transformers import AutoTokenizer

    if DEVICE == "cpu" and not folder("ctranslate2", name).exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(folder("ctranslate2", name)), quantization="float32")
    tokenizer = AutoTokenizer.from_pretrained(name)
    prose = [text for text in cached_paragraphs() if len(text) > 200 and sum(map(str.isalpha, text)) > 0.78 * len(text)]
    lead = "translate English to German: " if name == T5 else ""
    rows = [tokenizer(lead + " ".join(prose[start::16][:12])).input_ids[:200] for start in range(16)]
    folder("ids", name).write_text(json.dumps(rows))
    texts = {length: [tokenizer.decode(row[:length]) for row in rows] for length in (16, 200)}
    folder("prompts", name).write_text(json.dumps(texts))
    tokenizer.backend_tokenizer.save(str(folder("tokenizer", name)))
    return {}


def workbench(name, precision, count):
    import workbench as wb

    generator = wb.SequenceGenerator(name, precision=precision, device=DEVICE)
    return lambda texts, beams, new: generator.generate(texts, beams, new, n_best=1, min_new_tokens=new)


def transformers(name, precision, count):
    import transformers as t

    kind = t.AutoModelForSeq2SeqLM if name == T5 else t.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=precision).to(DEVICE)
    tokenizer = t.AutoTokenizer.from_pretrained(name, padding_side="right" if name == T5 else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(texts, beams, new):
        feeds = tokenizer(texts, return_tensors="pt", padding=True).to(DEVICE)
        return tokenizer.batch_decode(model.generate(**feeds, num_beams=beams, min_new_tokens=new, max_new_tokens=new))

    return generate


def ctranslate2(name, precision, count):
    """One worker on all cores for one prompt, and a worker on each core for a list."""
    import ctranslate2 as ct
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder("tokenizer", name)))
    threads = {"inter_threads": CORES, "intra_threads": 1} if count > 1 else {"intra_threads": CORES}
    model = (ct.Translator if name == T5 else ct.Generator)(
        str(folder("ctranslate2", name)), compute_type=precision, **threads
    )

    def generate(texts, beams, new):
        tokens, options = (
            [row.tokens for row in tokenizer.encode_batch(texts)],
            {"beam_size": beams, "max_batch_size": 8},
        )
        if name == T5:
            return model.translate_batch(tokens, min_decoding_length=new, max_decoding_length=new, **options)
        results = model.generate_batch(
            tokens, min_length=new, max_length=new, include_prompt_in_result=False, **options
        )
        assert len(results[0].sequences_ids[0]) == new
        return tokenizer.decode_batch([result.sequences_ids[0] for result in results])

    return generate


def genai(name, precision, count):
    import onnxruntime_genai as og

    model = og.Model(str(folder("genai", name)))
    tokenizer = og.Tokenizer(model)

    def generate(texts, beams, new):
        ids, settings = tokenizer.encode_batch(texts), og.GeneratorParams(model)
        total = ids.shape()[1] + new
        sharing = {"past_present_share_buffer": beams == 1}
        settings.set_search_options(
            batch_size=len(texts), num_beams=beams, min_length=total, max_length=total, **sharing
        )
        generator = og.Generator(model, settings)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        return tokenizer.decode(generator.get_sequence(0))

    return generate


def measure(contender, name, cases):
    """Seconds for each case of (prompts, prompt tokens, new tokens, beams). All have one number of prompts."""
    tool, precision = contender.split()
    generate, texts = globals()[tool](name, precision, cases[0][0]), json.loads(folder("prompts", name).read_text())
    generate(texts["16"][: cases[0][0]], 4, 2)
    return {
        str(index): timed(
            lambda n=count, k=str(length), b=beams, t=new: generate(texts[k][:n], b, t),
            3 if DEVICE != "cpu" or (count * new * beams <= 2048 and new == 32 and tool != "transformers") else 1,
        )
        for index, (count, length, new, beams) in enumerate(cases)
    }


def rows_for(name, peers, cases, title=""):
    """Our times, then each peer's time over ours at the same precision."""
    call(prepare, "peers", name)
    precisions, rows = ["float32", "int8" if DEVICE == "cpu" else "float16"], []
    ours = [f"workbench {precision}" for precision in precisions]
    # CTranslate2 is set up for one prompt or for a list.
    groups = [list(group) for _, group in groupby(cases, lambda case: DEVICE == "cpu" and case[0] > 1)]
    for group in groups:
        results = compare(measure, [*ours, *peers], name, group)
        for index, case in enumerate(group):
            seconds = {contender: result[str(index)] for contender, result in results.items()}
            ratios = [f"{seconds[peer] / seconds['workbench ' + peer.split()[1]]:.2f}" for peer in peers]
            rows.append([*case, *(f"{seconds[each]:.3g}" for each in ours), *ratios])
    header = ["prompts", "prompt tokens", "new tokens", "beams", *(f"{precision}, s" for precision in precisions)]
    table(name + title, [*header, *(f"× {peer}" for peer in peers)], rows)


CT2 = ["ctranslate2 float32", "ctranslate2 int8"]


def gpt2():
    cases = [(1, length, 32, beams) for length in (16, 200) for beams in (1, 4, 16)]
    rows_for(GPT2, ["transformers float32", *CT2], [*cases, (1, 16, 256, 4)])


def gpt2_long():
    rows_for(GPT2, CT2, [(1, 200, 256, 1), (1, 200, 256, 16)], ", long")


def gpt2_lists():
    cases = [(16, 16, 32, beams) for beams in (1, 4, 16)]
    rows_for(GPT2, CT2, [*cases, (16, 200, 32, 4), (16, 16, 256, 4)], ", lists")


def t5():
    rows_for(T5, ["transformers float32", *CT2], [(1, 16, 32, 4), (1, 200, 32, 4), (16, 16, 32, 4)])


def smollm2():
    """onnxruntime-genai's builder has no GPT-2 or T5."""
    if not folder("genai", SMOL).exists():
        options = [
            "-m",
            SMOL,
            "-o",
            folder("genai", SMOL),
            "-p",
            "fp32",
            "-e",
            "cpu",
            "--extra_options",
            "hf_token=false",
        ]
        subprocess.run(
            [PEERS, "-m", "onnxruntime_genai.models.builder", *options], check=True, capture_output=True, cwd=WORK
        )
    rows_for(SMOL, ["genai float32", *CT2], [(1, 16, 32, 1), (1, 16, 32, 4), (1, 200, 32, 16)])


def memory():
    for name, peers in ((GPT2, ["transformers float32", *CT2]), (SMOL, ["genai float32", *CT2])):
        contenders = ["workbench float32", "workbench int8", *peers]
        peaks = [f"{call(measure, each, name, [(1, 200, 33, 16)])['megabytes']:.0f}" for each in contenders]
        table(f"Peak MB of {name}: 16 beams, 200-token prompt", contenders, [peaks])


def perplexity():
    """Of real text, by forcing the search along it."""
    import workbench as wb

    def log_probs(generator, ids):
        found = []

        def follow(scores, so_far):
            token = ids[1 + so_far.shape[1]]
            found.append(scores[0, token])
            return np.where(np.arange(scores.shape[1]) == token, scores, -np.inf)

        generator.generate(ids[:1], 1, len(ids) - 1, adjust=follow)
        return found

    rows = []
    for name in (GPT2, SMOL):
        call(prepare, "peers", name)
        texts, values = json.loads(folder("ids", name).read_text()), []
        for precision in ("float32", "int8"):
            generator = wb.SequenceGenerator(name, precision=precision)
            values.append(np.exp(-np.mean([p for ids in texts for p in log_probs(generator, ids[:100])])))
        rows.append([name, f"{values[0]:.2f}", f"{values[1]:.2f}", f"{values[1] / values[0] - 1:+.2%}"])
    table("Perplexity of 1,600 tokens", ["", "float32", "int8", "change"], rows)


def one_thread():
    with one_core():
        rows_for(GPT2, CT2, [(1, 16, 32, 4)], ", on one core")


def on_cuda():
    cases = [(1, 16, 32, 1), (1, 16, 32, 4), (1, 200, 32, 16), (16, 16, 32, 4)]
    for name in (GPT2, T5):
        rows_for(name, ["transformers float32", "transformers float16"], cases, ", on CUDA")


if __name__ == "__main__":
    run(globals(), [gpt2, gpt2_long, gpt2_lists, t5, smollm2, one_thread, memory, perplexity], [on_cuda])
