"""Users' ONNX models. Each is the same recurrence in another form, and NumPy gives the expected answer."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from graphs import model, normal

WORDS = ["<s>", "</s>", "a", "b", "ç", "$d$"]
TABLE, OUT, SOURCE = normal(6, 3), normal(3, 6), normal(1, 3)
WEIGHTS = {"table": TABLE, "out": OUT, "i0": [0], "i1": [1], "i2": [2], "i12": [1, 2], "one": 1}


def expected(prompt=(), start=0.0, source=0.0, **options):
    """The state is the sum of all tokens' vectors so far."""

    def step(tokens, total):
        total = total + TABLE[tokens]
        logits = np.sin(total + source) @ OUT
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), total

    ids = [0, *prompt]
    return wb.beam_search(step, np.zeros((1, 3)) + start + TABLE[ids[:-1]].sum(0), ids[-1], 1, WORDS, **options)


def assert_same(beams, wanted):
    assert [(each.ids, each.text) for each in beams] == [(each.ids, each.text) for each in wanted]
    assert_allclose([each.score for each in beams], [each.score for each in wanted], atol=1e-5)


STEP = "e = Gather(table, token) h_out = Add(h_in, e) t = Add(h_out, source) s = Sin(t) z = MatMul(s, out)"
RECURRENT = {
    "logits": ("int64[n] token, float[n,3] h_in, float[n,3] source", "Identity"),
    "probabilities": ("int32[n] token, float[n,3] h_in, float[1,3] source", "Softmax"),
    "layers first": ("int64[1,n] token, float[1,n,3] h_in, float[1,3] source", "LogSoftmax"),
    "one path": ("int64[1,1] token, float[1,1,3] h_in, float[1,3] source", "Identity"),
}


def untyped(text):
    proto = model(text, **WEIGHTS)
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize("form", RECURRENT)
def test_recurrent_models(tmp_path, form):
    signature, last = RECURRENT[form]
    (tmp_path / "words.txt").write_bytes(("\ufeff" + " \r\n".join(WORDS) + "\r\n\r\n").encode())
    proto = untyped(f"({signature}) => (float h_out, float y) {{ {STEP} y = {last}(z) }}")
    generator = wb.SequenceGenerator(
        proto, vocabulary=tmp_path / "words.txt", bos="<s>", eos=1, states={"h_in": "h_out"}
    )
    given = {"inputs": {"source": SOURCE}, "max_new_tokens": 6}
    assert_same(generator.generate(**given), expected(source=SOURCE, max_new_tokens=6))
    beams = generator.generate("a ç", state={"h_in": np.ones(3)}, candidates="per_path", **given)
    assert_same(beams, expected([2, 4], 1.0, SOURCE, max_new_tokens=6, candidates="per_path"))
    with pytest.raises(ValueError, match="'token', 'source'"):
        generator.generate()
    with pytest.raises(ValueError, match="5 words"):
        wb.SequenceGenerator(proto, vocabulary=WORDS[:5], states={"h_in": "h_out"}).generate(**given)


PAST, PRESENT = '"past_key_values.0.decoder.key"', '"present.0.decoder.key"'
CROSS_PAST, CROSS = '"past_key_values.0.encoder.key"', '"present.0.encoder.key"'


def optimum_decoder(past, encoder=False, cache=True, merged=False):
    """Its cache is every token's vector. A merged one gives a placeholder for the encoder's part, as real ones do."""
    inputs, outputs = ["int64[b,t] input_ids"], ["float logits"] + [f"float {PRESENT}"] * cache
    body = "e = Gather(table, input_ids) new = Unsqueeze(e, i1) own = CumSum(e, one)"
    if past:
        inputs.append(f"float[b,1,past,3] {PAST}")
        body += f" {PRESENT} = Concat<axis=2>({PAST}, new) r = ReduceSum<keepdims=0>({PAST}, i2) h = Add(own, r)"
    else:
        body += f" {PRESENT} = Identity(new) h = Identity(own)"
    inputs += [f"float[b,1,length,3] {CROSS_PAST}"] * (encoder and past) + ["bool[1] use_cache_branch"] * merged
    if encoder and (merged or not past):
        inputs.append("float[b,length,3] encoder_hidden_states")
        outputs.append(f"float {CROSS}")
        body += " k = Unsqueeze(encoder_hidden_states, i1)"
        body += (
            f" nothing = Sub(k, k) {CROSS} = Where(use_cache_branch, nothing, k)"
            if merged
            else f" {CROSS} = Identity(k)"
        )
    keys = [CROSS] * (merged or not past) + [CROSS_PAST] * past
    body += (
        f" both = Concat<axis=2>({', '.join(keys)}) c = ReduceSum<keepdims=0>(both, i2) t = Add(h, c)"
        if encoder
        else " t = Identity(h)"
    )
    return untyped(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} s = Sin(t) logits = MatMul(s, out) }}")


@pytest.mark.parametrize("encoder", [False, True])
@pytest.mark.parametrize("form", ["merged", "split", "no cache"])
def test_the_forms_that_optimum_writes(tmp_path, form, encoder):
    files = {
        "merged": {"decoder_model_merged": optimum_decoder(True, encoder, merged=True)},
        "split": {
            "decoder_model": optimum_decoder(False, encoder),
            "decoder_with_past_model": optimum_decoder(True, encoder),
        },
        "no cache": {"decoder_model": optimum_decoder(False, encoder, cache=False)},
    }[form]
    if encoder:
        files["encoder_model"] = untyped("(int64[b,t] input_ids) => (float y) { y = Gather(table, input_ids) }")
    (tmp_path / "onnx").mkdir()
    for name, proto in files.items():
        onnx.save(proto, tmp_path / "onnx" / f"{name}.onnx")
    tiny.write(tmp_path / "config.json", {"decoder_start_token_id": 0, "eos_token_id": 1})
    beams = wb.SequenceGenerator(tmp_path, vocabulary=WORDS).generate("<s> a b", max_new_tokens=6)
    given = {"source": TABLE[[0, 2, 3]].sum(0)} if encoder else {"prompt": [2, 3]}
    assert_same(beams, expected(**given, max_new_tokens=6))
