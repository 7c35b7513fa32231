"""Record the reference libraries' answers for the tests. Runs in the peers' environment: `make references`."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from reference_search import generate


def rounded(array):
    return np.asarray(array, np.float64).round(7).tolist()


def seeded_model(auto_class, config):
    model = auto_class.from_config(transformers.AutoConfig.for_model(**config)).eval()
    shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
    model.load_state_dict({name: torch.tensor(w) for name, w in tiny.seeded_weights(shapes).items()}, strict=False)
    return model, shapes


def encoders():
    recorded = {}
    for model_type, config in tiny.ENCODERS.items():
        model, shapes = seeded_model(transformers.AutoModel, config | {"model_type": model_type})
        ids, mask, types = map(torch.tensor, tiny.padded_batch(model.config.pad_token_id))
        tokens = model(ids, attention_mask=mask, **({"token_type_ids": types} if model_type == "bert" else {}))[0]
        mean = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        recorded[model_type] = {"shapes": shapes, "pad": model.config.pad_token_id, "mean": rounded(mean)}
    return recorded


def sentences():
    recorded = {"MiniLM": rounded(SentenceTransformer(tiny.MINILM).encode(tiny.REAL_TEXTS))}
    for name, options in tiny.SENTENCE_FOLDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = SentenceTransformer(str(tiny.sentence_folder(Path(folder), **options)))
            recorded[name] = rounded(model.encode(tiny.TEXTS))
    return recorded


def decoders():
    recorded = {}
    for name, config in tiny.DECODERS.items():
        has_encoder = "decoder_start_token_id" in config
        auto_class = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        shapes = seeded_model(auto_class, json.loads(json.dumps(config)))[1]
        shapes |= {"lm_head.weight": shapes["shared.weight"]} if name == "flan-t5" else {}
        with tempfile.TemporaryDirectory() as folder:
            model = auto_class.from_pretrained(tiny.checkpoint(Path(folder), config, shapes))
            found = [[generate(model, prompt, **options) for prompt in tiny.PROMPTS] for options in tiny.SEARCHES]
        recorded[name] = {"shapes": shapes, "found": found}
    return recorded


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")("The old bridge").input_ids
    return {"The old bridge": generate(model, prompt, max_new_tokens=12)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for recorder in (encoders, sentences, decoders, distilgpt2):
        if recorder.__name__ in sys.argv[1:] or not sys.argv[1:]:
            lines = [f"{json.dumps(name)}: {json.dumps(content)}" for name, content in recorder().items()]
            (tiny.REFERENCES / f"{recorder.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
