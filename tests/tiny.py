"""Tiny checkpoints with seeded weights. tools/record_references.py gives the same ones to the reference libraries."""

import json
import string
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCES = Path(__file__).parent / "references"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "dog", "sat", "ran", "query", ":", "."]
WORDS += [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
TEXTS = ["the cat sat.", "The Dog", "", "zebras ran " * 9, "  dog \n"]
REAL_TEXTS = [
    "The quick brown fox.",
    "",
    "  Ünïcödé, 你好 and emoji 🙂\tstay\ntext  ",
    "[SEP] <s> <pad> $x$ \\n",
    "long " * 300 + "tail " * 400,
]

_BERT = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"intermediate_size": 48, "max_position_embeddings": 40}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": _BERT | {"type_vocab_size": 1, "pad_token_id": 1, "hidden_act": "gelu_new"},
    "mpnet": _BERT | {"relative_attention_num_buckets": 32},
    "distilbert": {"vocab_size": len(WORDS), "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
}
_DENSE = {"in_features": 32, "out_features": 8, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
_PROMPTS = {"prompts": {"query": "query: ", "document": ""}, "default_prompt_name": "query"}
# name -> the arguments of sentence_folder
SENTENCE_FOLDERS = {
    "old flags": {"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "length": 12},
    "old subfolder": {"subfolder": "0_Transformer", "after": [("Normalize", None)]},
    "cased": {"cased": True},
    "lower-cased by the module": {"cased": True, "lower": True},
    "last": {"pooling": {"pooling_mode": "lasttoken"}},
    "concatenated": {"pooling": {"pooling_mode": ["weightedmean", "max", "mean_sqrt_len_tokens"]}},
    "default prompt": {"settings": _PROMPTS, "length": 12},
    "prompt not pooled": {"settings": _PROMPTS, "pooling": {"pooling_mode": "mean", "include_prompt": False}},
    "dense": {"after": [("Dense", _DENSE), ("Normalize", None)]},
    "normalize, then a residual dense": {"after": [("Normalize", None), ("Dense", _DENSE | {"use_residual": True})]},
    "truncated": {"after": [("Normalize", None)], "settings": {"truncate_dim": 5}},
}

_TOKENS = {"vocab_size": 24, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_LLAMA = _TOKENS | {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}
_T5 = _TOKENS | {"model_type": "t5", "d_model": 16, "d_kv": 3, "d_ff": 24, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_STRETCH = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_BART = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
DECODERS = {
    "gpt2": _TOKENS | {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 96},
    "llama": _LLAMA | {"eos_token_id": [2, 7], "tie_word_embeddings": True},
    "llama3": _LLAMA | {"head_dim": 8, "rope_theta": 100.0, "rope_scaling": _STRETCH | {"rope_type": "llama3"}},
    "t5": _T5,
    "flan-t5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    "bart": _TOKENS
    | {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _BART.items()}
    | {"model_type": "bart", "d_model": 16, "max_position_embeddings": 96, "scale_embedding": True}
    | {"decoder_start_token_id": 2, "forced_bos_token_id": 0, "forced_eos_token_id": 2},
}
PROMPTS = [[3, 4, 5], [9], [*range(3, 24), *range(20, 5, -1)]]
SEARCHES = [
    {"beam_size": 1, "max_new_tokens": 10},
    {"beam_size": 4, "max_new_tokens": 10},
    {"beam_size": 3, "max_new_tokens": 12, "length_penalty": 0.0, "early_stopping": True},
    {"beam_size": 3, "max_new_tokens": 12, "length_penalty": 2.0, "early_stopping": "never"},
    {"beam_size": 3, "max_new_tokens": 12, "length_penalty": -0.5, "min_new_tokens": 4},
    {"beam_size": 8, "n_best": 2, "max_new_tokens": 40, "min_new_tokens": 30, "no_repeat_ngram_size": 2},
    {"beam_size": 2, "max_new_tokens": 10, "repetition_penalty": 1.5, "banned": [[5], [4, 4]]},
]


def decoder_folder(folder, name):
    return checkpoint(folder, DECODERS[name], reference("decoders")[name]["shapes"])


def reference(name):
    return json.loads((REFERENCES / f"{name}.json").read_text())


def seeded_weights(shapes):
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = (is_gain + 0.25 * noise).astype(np.float32)
    return weights


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def checkpoint(folder, config, shapes):
    write(folder / "config.json", config)
    save_file(seeded_weights(shapes), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def encoder_folder(folder, model_type="bert", cased=False):
    checkpoint(folder, ENCODERS[model_type] | {"model_type": model_type}, reference("encoders")[model_type]["shapes"])
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    write(folder / "tokenizer_config.json", {"do_lower_case": not cased, "tokenizer_class": "BertTokenizer"})
    return folder


def sentence_folder(folder, pooling=None, after=(), settings=None, length=None, subfolder="", cased=False, lower=False):
    encoder_folder(folder / subfolder, cased=cased)
    write(folder / subfolder / "sentence_bert_config.json", {"max_seq_length": length, "do_lower_case": lower})
    write(folder / "config_sentence_transformers.json", settings or {})
    pooling = {"word_embedding_dimension": 32} | (pooling or {"pooling_mode_mean_tokens": True})
    paths = [("Transformer", subfolder)]
    for index, (kind, config) in enumerate([("Pooling", pooling), *after], 1):
        paths.append((kind, f"{index}_{kind}"))
        if kind == "Dense":
            shapes = {"linear.weight": (8, 32), "linear.bias": (8,)}
            checkpoint(
                folder / paths[-1][1], config, shapes | ({"residual.weight": (8, 32)} if len(config) > 4 else {})
            )
        elif config:
            write(folder / paths[-1][1] / "config.json", config)
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths)
    ]
    write(folder / "modules.json", modules)
    return folder


def padded_batch(pad):
    """A full row, one padded on the right and one padded on the left."""
    ids = np.random.RandomState(0).randint(5, len(WORDS), (3, 30))
    mask = np.ones_like(ids)
    mask[1, 11:] = mask[2, :7] = 0
    return np.where(mask, ids, pad), mask, (np.arange(30) > 20) * mask
