import json

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.tables import encoder
from jaxunlearn.tables.encoder import Encoder

pa = pytest.importorskip("pyarrow")

TRAINING = pa.table({"age": [20.0, 40.0, None], "city": ["Rome", "Bonn", None], "none": [None] * 3, "same": [0.1] * 3})


def test_later_rows_use_the_training_statistics():
    later = pa.table({"age": [60.0, None, 30.0], "city": ["Rome", "Oslo", None], "same": [0.1, 1.1, 0.1]})
    fitted, expected = Encoder.fit(TRAINING), [[3, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    np.testing.assert_allclose(fitted.encode(later), expected, atol=1e-12)
    sparse = fitted.encode(later, sparse=True)
    np.testing.assert_allclose(sparse.toarray(), expected, atol=1e-12)
    assert sparse.has_canonical_format
    assert sparse.nnz == 3
    assert fitted.unseen(later) == {"city": 1}
    assert Encoder.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted != Encoder.fit(TRAINING[:1])


@pytest.mark.parametrize("values", [(0.0, 1e300), (-1.7e308, 1.7e308), (2e7 - 1, 2e7 + 1), (1e-300, 3e-300)])
def test_extreme_and_near_constant_columns_keep_their_spread(values):
    table = pa.table({"x": values})
    np.testing.assert_allclose(Encoder.fit(table).encode(table), [[-1], [1]], rtol=1e-12)


def test_a_mistyped_value_is_not_taken_for_an_erasure():
    fitted = Encoder.fit(TRAINING)
    assert fitted.encode_value("city", "").tolist() == [0, 0]
    with pytest.raises(ju.InputError, match="Did you mean 'Rome'"):
        fitted.encode_value("city", "rome")
    with pytest.raises(ju.InputError, match="holds numbers"):
        fitted.encode_value("age", "old")


def test_limits(monkeypatch):
    with pytest.raises(ju.InputError, match=r"'name' has 1,001 different values.*as id"):
        Encoder.fit(pa.table({"name": np.arange(1001).astype(str)}))
    monkeypatch.setattr(encoder, "MOST_VALUES", 11)
    with pytest.raises(ju.InputError, match="3 rows of 4 encoded columns"):
        Encoder.fit(TRAINING).encode(TRAINING)
