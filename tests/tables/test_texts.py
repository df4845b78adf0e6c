import json

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxunlearn as ju
from jaxunlearn.tables import texts
from jaxunlearn.tables.cells import Spelling
from jaxunlearn.tables.encoder import Encoder
from jaxunlearn.tables.reader import read_table
from jaxunlearn.tables.summary import Summary

pa = pytest.importorskip("pyarrow")

PIECES = [
    "the",
    "THE",
    "a",
    "can't",
    "Köln",
    "STRAßE",
    "İzmir",
    "ΟΔΟΣ",
    "слово",
    "x_1",
    "3.14",
    "배송",
    "شكرا",
    "🙂",
    "\n",
    "-",
]


def table(rng, rows):
    written = [" ".join(rng.choice(PIECES, rng.integers(0, 6))) if rng.random() < 0.9 else None for _ in range(rows)]
    columns = {"x": rng.normal(size=rows), "t": texts.term_lists(pa.array(written, pa.string()))}
    return pa.table(columns | {"c": rng.choice(["u", "v"], rows)}), [each or "" for each in written]


@pytest.mark.parametrize("seed", range(5))
def test_the_merged_parts_give_the_tfidf_of_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(texts, "_BATCH", 7)
    (training, written), (later, unseen) = (table(np.random.default_rng([seed, rows]), rows) for rows in (12, 40))
    parts = [Summary.of(training[at : at + 1]).to_json() for at in range(12)]
    merged = Summary.merged([Summary.from_json(each) for each in json.loads(json.dumps(parts))])
    assert merged == Summary.of(training)
    encoder, reference = Encoder.from_json(Encoder.of(merged).to_json()), TfidfVectorizer().fit(written)
    assert encoder.vocabularies["t"].terms.tolist() == reference.get_feature_names_out().tolist()
    dense = encoder.encode(later)
    np.testing.assert_allclose(dense[:, encoder.positions["t"]], reference.transform(unseen).toarray(), rtol=1e-14)
    np.testing.assert_array_equal(encoder.encode(later, sparse=True).toarray(), dense)


def test_scripts_that_scikit_learn_would_not_split_or_would_shred():
    assert texts.terms("iPhone很好用。OK") == ["iphone", "ok", "很", "好", "用", "很好", "好用"]
    assert texts.terms("ดี") == ["ด", "ี", "ดี"]
    assert texts.terms("किताब अच्छी है।") == ["किताब", "अच्छी", "है"]
    assert texts.terms("Ko\u0308ln") == ["köln"]


def test_a_texts_bits_are_fixed_and_its_own():
    bits = texts.hashed_terms(texts.term_lists(pa.array(["late", "", "refund late late", None, "refund"])))
    expected = [[474], [], [474, 1296], [], [1296]]
    assert [np.flatnonzero(each).tolist() for each in np.unpackbits(bits, axis=1, bitorder="little")] == expected


@pytest.mark.parametrize(
    "values",
    [
        [f"parcel {number} came late" for number in range(30)],
        [f"我的包裹{number}来得太晚了" for number in range(30)],
        [f"the parcel of week {number % 60} came far too late" for number in range(600)],
        ["5", "2020-01-01", *(f"the parcel of week {number} came far too late" for number in range(6))],
        [f"word{chr(0x61 + number % 26) * (1 + number // 26)}" for number in range(1001)],
    ],
)
def test_free_text_must_be_listed(values):
    with pytest.raises(ju.InputError, match="--text"):
        Encoder.fit(pa.table({"c": read_table({"c": values}, expect=["c"]).feature("c")}))
    assert read_table({"c": values}, expect=["c"], spelling=Spelling(text=["C"])).feature("c").to_pylist() == values


def test_long_answers_that_repeat_are_categories():
    values = [f"I {verb} with this statement about my work" for verb in ("agree", "disagree", "struggle", "live")] * 5
    assert read_table({"c": values}, expect=["c"]).feature("c").to_pylist() == values
