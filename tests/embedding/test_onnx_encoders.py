"""Users' own ONNX files, against NumPy."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tiny
import workbench as wb
from graphs import model, normal

WORDS, TYPES, PLACES = normal(len(tiny.WORDS), 4), normal(2, 4), normal(16, 4)
POOL = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "first": lambda x: x[0], "last": lambda x: x[-1]}
IDS = np.array([[5, 6, 7], [8, 9, 10]])


def lookup(signature="int64[b,t] input_ids", opset=18):
    return model(f"({signature}) => (float[b,t,4] y) {{ y = Gather(words, input_ids) }}", opset, words=WORDS)


def bert_like(kind="int64"):
    """Its first output is a pooler, and it leaves NaN at the padding."""
    inputs = ", ".join(
        f"{kind}[b,t] {name}" for name in ("position_ids", "input_ids", "token_type_ids", "attention_mask")
    )
    body = """
        w = Gather(words, input_ids) t = Gather(types, token_type_ids) p = Gather(places, position_ids)
        s = Sum(w, t, p) f = Cast<to=1>(attention_mask) m = Unsqueeze(f, two) one = Div(m, m)
        anything = Mul(s, one) first = Gather<axis=1>(s, zero) pooler_output = Tanh(first)"""
    text = f"({inputs}) => (float[b,4] pooler_output, float[b,t,4] anything) {{ {body} }}"
    return model(text, words=WORDS, types=TYPES, places=PLACES, two=[2], zero=0)


@pytest.fixture(scope="module", params=["int64", "int32"])
def encoder(request):
    return wb.EmbeddingModel(bert_like(request.param).SerializeToString())


@given(st.sampled_from(list(POOL)), st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=5))
def test_padding_never_enters_pooling(encoder, pooling, mask):
    mask = np.array(mask)
    ids, types = np.arange(mask.size).reshape(mask.shape), np.arange(mask.size).reshape(mask.shape) % 2
    tokens = WORDS[ids] + TYPES[types] + PLACES[:6]
    expected = [POOL[pooling](row[real]) if real.any() else np.zeros(4) for row, real in zip(tokens, mask, strict=True)]
    encoder.pooling = pooling
    assert_allclose(encoder.forward(ids, mask, types), expected, atol=1e-6)


def test_defaults_are_mean_ones_zeros_and_counting():
    encoder = wb.EmbeddingModel(bert_like())
    assert (encoder.pooling, encoder.dimension, encoder.supports_token_types) == ("mean", 4, True)
    assert_allclose(encoder.forward(IDS), (WORDS[IDS] + TYPES[0] + PLACES[:3]).mean(1), atol=1e-6)
    with pytest.raises(ValueError, match="no tokenizer"):
        encoder.encode("cat")


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
@pytest.mark.parametrize("shape", ["b,t", "1,t", "3,8"])
def test_old_opsets_and_fixed_shapes(opset, shape):
    encoder = wb.EmbeddingModel(lookup(f"int64[{shape}] input_ids", opset), pooling="max")
    assert not encoder.supports_token_types
    assert_allclose(encoder.forward(IDS, [[1, 1, 0], [0, 1, 1]]), [WORDS[5:7].max(0), WORDS[9:11].max(0)], atol=1e-6)


def test_a_pooled_model_is_used_as_it_is(tmp_path):
    text = "(int64[b,t] x) => (float[b,4] y) { w = Gather(words, x) y = ReduceMin<keepdims=0>(w, one) }"
    encoder = wb.EmbeddingModel(model(text, words=WORDS, one=[1]))
    assert encoder.pooling is None
    assert_allclose(encoder.forward(IDS), WORDS[IDS].min(1))
    assert_allclose(wb.EmbeddingModel(encoder.export(tmp_path)).forward(IDS), WORDS[IDS].min(1))
    with pytest.raises(ValueError, match="already pooled"):
        encoder.pooling = "mean"


def test_a_file_with_external_weights_and_a_tokenizer_beside_it(tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(tiny.WORDS), encoding="utf-8-sig")
    onnx.save(lookup(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert_allclose(wb.EmbeddingModel(tmp_path / "m.onnx").encode("Cat"), WORDS[[2, 6, 3]].mean(0), atol=1e-6)
    (tmp_path / "w.bin").write_bytes((2 * WORDS).tobytes())
    assert_allclose(wb.EmbeddingModel(tmp_path).encode("Cat"), 2 * WORDS[[2, 6, 3]].mean(0), atol=1e-6)


def test_a_stray_word_list_beside_a_file_is_no_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    onnx.save(lookup(), tmp_path / "m.onnx")
    assert_allclose(wb.EmbeddingModel(tmp_path / "m.onnx").forward(IDS), WORDS[IDS].mean(1), atol=1e-6)


def test_a_scale_for_the_whole_batch_cannot_mix_texts():
    text = """(int64[b,t] input_ids) => (float[b,t,4] y) {
        w = Gather(words, input_ids) q, s, z = DynamicQuantizeLinear(w) y = DequantizeLinear(q, s, z) }"""
    encoder = wb.EmbeddingModel(model(text, words=WORDS))
    assert_allclose(encoder.forward(IDS), np.vstack([encoder.forward(IDS[:1]), encoder.forward(IDS[1:])]))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([[1, 999]],), ValueError, r"input_ids\[0, 1\] is 999"),
        (([[-1]],), ValueError, "is -1"),
        (([1, 2],), ValueError, "shape"),
        (([[1], [1, 2]],), ValueError, "differ in length"),
        (([[1.5]],), TypeError, "integers"),
        (([[1, 2]], [[1]]), ValueError, "attention_mask has the shape"),
        (([[1]], [[2]]), ValueError, "0 or 1"),
        (([[1]], None, [[2]]), ValueError, "token_type_ids"),
        (([[1] * 17],), ValueError, "at most 16"),
    ],
)
def test_forward_names_the_mistake(encoder, arguments, error, message):
    with pytest.raises(error, match=message):
        encoder.forward(*arguments)


def test_graphs_that_are_not_encoders():
    with pytest.raises(ValueError, match="takes 'pixels'"):
        wb.EmbeddingModel(model("(float[b,3] pixels) => (float[b,3] y) { y = Relu(pixels) }"))
    with pytest.raises(ValueError, match="No output"):
        wb.EmbeddingModel(model("(int64[b,t] input_ids) => (int64[b,t] y) { y = Neg(input_ids) }"))
