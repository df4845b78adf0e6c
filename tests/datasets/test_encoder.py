import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.datasets import encoder

TRAINING = {"age": np.array([20.0, 40.0, np.nan]), "city": np.array(["Rome", "Bonn", ""]), "same": np.full(3, 0.1)}


def test_later_rows_use_the_training_statistics():
    later = {"age": np.array([60.0, np.nan]), "city": np.array(["Rome", "Oslo"]), "same": np.array([0.1, 1.1])}
    np.testing.assert_allclose(encoder.Encoder(TRAINING).encode(later), [[3, 0, 1, 0], [0, 0, 0, 1]], atol=1e-12)


def test_a_mistyped_value_is_not_taken_for_an_erasure():
    fitted = encoder.Encoder(TRAINING)
    assert fitted.encode_value("city", "").tolist() == [0, 0]
    with pytest.raises(ju.InputError, match="Did you mean 'Rome'"):
        fitted.encode_value("city", "rome")
    with pytest.raises(ju.InputError, match="holds numbers"):
        fitted.encode_value("age", "old")


def test_limits(monkeypatch):
    with pytest.raises(ju.InputError, match=r"'name' has 1,001 different values.*data\.id"):
        encoder.Encoder({"name": np.arange(1001).astype(str)})
    monkeypatch.setattr(encoder, "MOST_VALUES", 11)
    with pytest.raises(ju.InputError, match="3 rows of 4 encoded columns"):
        encoder.Encoder(TRAINING).encode(TRAINING)
