from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import workbench as wb
from peers import ask

pytestmark = pytest.mark.parity
PROMPTS = [
    "translate English to German: The old bridge was closed for repairs.",
    "Once",
    "summarize: The council met on Monday and agreed, after a long debate, to replace every street lamp in the town.",
]
GENERATE = """
sys.path.insert(0, folder)
import torch, transformers as t
from reference_search import generate
kind = t.AutoModelForSeq2SeqLM if t.AutoConfig.from_pretrained(name).is_encoder_decoder else t.AutoModelForCausalLM
model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), t.AutoTokenizer.from_pretrained(name)
answer = [[generate(model, tokenizer(text).input_ids, beams, 16) for text in prompts] for beams in (1, 4, 16)]
"""


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "facebook/bart-large-cnn",
    ],
)
def test_hub_models(name):
    generator = wb.SequenceGenerator(name)
    answers = ask(GENERATE, name=name, prompts=PROMPTS, folder=str(Path(__file__).parents[1]))
    for size, found in zip((1, 4, 16), answers, strict=True):
        for prompt, listed, expected in zip(PROMPTS, generator.generate(PROMPTS, size, 16), found, strict=True):
            for beams in (listed, generator.generate(prompt, size, 16)):
                assert [each.ids for each in beams] == [ids for ids, _ in expected]
                assert_allclose([each.score for each in beams], [score for _, score in expected], rtol=0, atol=1e-4)
