"""Checkpoints that the first release wrote, from made-up numbers. They must keep opening, so never regenerate them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxunlearn as ju

SAMPLE = Path(__file__).with_name("format_1")
X = np.array([[1, 0, 2], [0, 0, 1], [3, 0, 0], [-1, 0, 0.5], [2, 0, -2]])
Y = ["no", "yes", "no", "yes", "yes"]
WEIGHTS = np.array([1, 2, 1, 0.5, 1])


def test_the_dataset():
    data = ju.load(SAMPLE / "dataset")
    assert data.x.toarray().tolist() == X.tolist()
    assert (data.y.tolist(), data.weights.tolist()) == (Y, WEIGHTS.tolist())
    assert (data.ids.tolist(), data.subjects.tolist()) == ([10, 11, 12, 13, 2**40], ["ann", "bo", "ann", "zoë", "bo"])
    assert (data.revoked, data.partial) == ((1,), False)


def test_the_linear_model_predicts_and_still_recognises_its_data():
    model, data = ju.load(SAMPLE / "linear"), ju.load(SAMPLE / "dataset")
    peer = LogisticRegression(C=2, solver="newton-cholesky", tol=1e-12)
    assert_allclose(model.coef, peer.fit(X, Y, WEIGHTS).coef_, atol=1e-6)
    assert_allclose(model.intercept, peer.intercept_, atol=1e-6)
    assert (model.predict(X).tolist(), model.revoked) == (Y, (1,))
    # This fails if the hash of the rows ever changes.
    result = ju.unlearn(model, data, ju.Request.rows([10]))
    assert_allclose(result.model.coef, peer.fit(X[1:], Y[1:], WEIGHTS[1:]).coef_, atol=1e-5)


def test_the_plain_model():
    params = {"w": jnp.zeros((3, 1)), "half": jnp.zeros(2, jnp.bfloat16), "key": jax.random.key(0), "scale": 0.0}
    like = ju.Model.from_fn(lambda params, x: params["scale"] * x @ params["w"], params)
    model = ju.load(SAMPLE / "model", like=like)
    assert model.logits([[1, 100, 1]]).tolist() == [[0.5 * (1 + 3)]]
    assert model.params["half"].tolist() == [1.5, -2]
    assert jax.random.key_data(model.params["key"]).tolist() == [0, 7]
    assert (model.guarantee, model.revoked) == (ju.Guarantee("exact", tolerance=0), (1,))
