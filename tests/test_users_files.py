"""Every reader of text files, on the forms in which people save them."""

import numpy as np
import pytest

import tiny
import workbench as wb
from workbench import course

FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "no final newline": str.rstrip,
}


def vocabulary(path, **encoding):
    beams = wb.beam_search(
        lambda tokens, _: (np.log([[0.1, 0.2, 0.7]]), None), None, 0, 1, path, beam_size=1, **encoding
    )
    return beams[0].text


def corpus(path, **encoding):
    return wb.WordVectors.train(path, 2, min_count=1, seed=0, threads=1, subsample=0, **encoding).to_frame().to_dict()


READERS = {
    "texts": (course.read_lines, "the café\nis open\n"),
    "pairs": (lambda *path, **more: course.read_pairs(*path, **more).to_dict(), "query,passage\ncafé,open\n"),
    "vocabulary": (vocabulary, "<s>\n</s>\ncafé\n"),
    "corpus": (corpus, "the café\nis open\n"),
    "vectors": (lambda *path, **more: wb.WordVectors.load(*path, **more).to_frame().to_dict(), "2 1\ncafé 1\nb -2\n"),
}


@pytest.mark.parametrize("read, text", READERS.values(), ids=READERS)
def test_each_form_gives_the_clean_result(tmp_path, read, text):
    (path := tmp_path / "mes données.txt").write_bytes(text.encode())
    expected = read(path)
    assert "café" in str(expected)
    for name, form in FORMS.items():
        path.write_bytes(form(text).encode())
        assert read(path) == expected, name
    for encoding in ("cp1252", "utf-16", "utf-16-le", "utf-16-be"):
        path.write_bytes(text.encode(encoding))
        assert read(path, encoding=encoding) == expected


@pytest.mark.parametrize("read, text", READERS.values(), ids=READERS)
def test_another_encoding_is_named(tmp_path, read, text):
    plain = text.replace("é", "e")  # whose UTF-16 is also valid UTF-8
    for content in (text.encode("cp1252"), *map(plain.encode, ("utf-16", "utf-16-le", "utf-16-be"))):
        (path := tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="encoding="):
            read(path)


def test_a_models_own_word_list(tmp_path):
    path = tiny.encoder_folder(tmp_path / "mon modèle") / "vocab.txt"
    text = path.read_text()

    def ids(content):
        path.write_bytes(content)
        return wb.EmbeddingModel(path.parent).tokenize("the cat")["input_ids"].tolist()

    for name, form in FORMS.items():
        assert ids(form(text).encode()) == [[2, 5, 6, 3]], name
    assert ids(text.replace("[MASK]", "").encode()) == [[2, 5, 6, 3]]  # the model has room for this blank line
    for encoding in ("utf-16", "utf-16-le"):
        with pytest.raises(ValueError, match=r"vocab\.txt.*as UTF-8"):
            ids(text.encode(encoding))
