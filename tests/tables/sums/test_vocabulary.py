import json

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

from jaxunlearn.tables.sums.vocabulary import Vocabulary, count_terms, renumbered, weighted


def texts(seed, rows=60):
    rng = np.random.default_rng(seed)
    return [" ".join(f"{'wé語'[k % 3]}{k}" for k in rng.zipf(1.2, rng.integers(0, 15))) for _ in range(rows)]


def vocabulary(texts):
    return Vocabulary.of(*count_terms(map(str.split, texts)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("smooth", "sublinear", "norm"), [(True, False, "l2"), (False, True, "l1"), (True, True, None)]
)
def test_tfidf_after_texts_come_and_go_is_that_of_scikit_learn(seed, smooth, sublinear, norm):
    given = texts(seed)
    parts = [vocabulary(given[start:stop]) for start, stop in ((0, 1), (1, 1), (1, 3), (3, 59), (59, 60))]
    saved = json.loads(json.dumps([each.to_json() for each in parts]))
    found, left = Vocabulary.merged(map(Vocabulary.from_json, saved)).minus(parts[2]), given[:1] + given[3:]
    assert found == vocabulary(left) != vocabulary(given)
    reference = TfidfVectorizer(smooth_idf=smooth, sublinear_tf=sublinear, norm=norm).fit(left)
    assert found.terms.tolist() == reference.get_feature_names_out().tolist()
    terms, counts = count_terms(map(str.split, given))
    counts = renumbered(counts, found.positions(terms), len(found))
    ours = weighted(counts, found.idf(smooth), sublinear=sublinear, norm=norm)
    np.testing.assert_allclose(ours.toarray(), reference.transform(given).toarray(), rtol=1e-14)


@pytest.mark.parametrize("kind", [CountVectorizer, TfidfVectorizer])
def test_the_frequent_terms_are_those_of_scikit_learn_even_among_ties(kind):
    given = texts(0, 300)
    reference, found = kind(min_df=2, max_df=50, max_features=70).fit(given), vocabulary(given)
    assert found.terms[found.frequent(2, 50, 70, reference.dtype)].tolist() == sorted(reference.vocabulary_)


def test_no_texts_and_texts_with_no_terms():
    assert Vocabulary.merged([]) == vocabulary([]) == vocabulary(["a b"]).minus(vocabulary(["a b"]))
    assert Vocabulary.merged([vocabulary([""]), vocabulary(["", ""])]).rows == 3
    assert vocabulary([""]).positions(["a"]).tolist() == [-1]
    with pytest.raises(ValueError, match="not among"):
        vocabulary(["a", "b"]).minus(vocabulary(["c"]))
