"""The direct check of a linear model, in both directions, against a real fit with and without one row."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st

import jaxunlearn as ju

LOSSES = [("logistic", 2), ("logistic", 3), ("squared", 1), ("squared_hinge", 2)]
SHAPES = {
    "plain": lambda x, random: x,
    "scales": lambda x, random: x * 10 ** random.uniform(-4, 5, 6),
    "offsets": lambda x, random: x + 10 ** random.uniform(1, 7, 6) * (random.random(6) < 0.5),
    "collinear": lambda x, random: np.column_stack([x[:, :5], x[:, 0] + 10 ** random.uniform(-9, -3) * x[:, 5]]),
}


def verified(original, unlearned, data, ids):
    return original.verify(unlearned, ju.Request.rows(ids).resolve(data), None)


def weights(model):
    return np.append(model.coef, model.intercept)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from(LOSSES), st.sampled_from(list(SHAPES)), st.floats(-6, 2))
def test_honest_results_pass_and_a_kept_row_passes_only_if_it_is_said_to_make_no_difference(seed, task, shape, power):
    (loss, outputs), random = task, np.random.default_rng(seed)
    x = random.normal(size=(120, 6))
    scores = x @ random.normal(size=(6, outputs)) + random.normal(size=(120, outputs))
    data = ju.Dataset(SHAPES[shape](x, random), scores[:, 0] if loss == "squared" else scores.argmax(axis=1))
    options = {"loss": loss, "l2": 10**power}
    original = ju.linear.fit(data, **options)
    order = np.argsort(ju.audit.per_sample_loss(original, data))
    ids = order[[random.choice([0, 30, 60]), -2, -1]]
    result = ju.unlearn(original, data, ju.Request.rows(ids))
    fresh, kept = (ju.linear.fit(data[~np.isin(data.ids, gone)], **options) for gone in (ids, ids[1:]))
    assert verified(original, result.model, data, ids).holds
    assert verified(original, fresh, data, ids).holds
    if (found := verified(original, kept, data, ids)).holds is not False:
        assert "no difference" in found.account
        assert np.linalg.norm(weights(kept) - weights(fresh)) < 1e-10 * np.linalg.norm(weights(fresh))


@pytest.mark.parametrize(("margin", "holds"), [(10, False), (28, False), (60, True)])
def test_a_well_fitted_row_is_told_apart_until_it_has_no_effect(margin, holds):
    random = np.random.default_rng(0)
    x = random.normal(size=(120, 6))
    y = x[:, 0] + random.normal(size=120) > 0
    coef = ju.linear.fit(ju.Dataset(x[1:], y[1:])).coef[0]
    x[0], y[0] = margin * coef / (coef @ coef), True
    original = ju.linear.fit(data := ju.Dataset(x, y))
    found = verified(original, original.replace(counts=None), data, [0])
    assert (found.holds, "original would pass too" in found.account) == (holds, holds)
    assert verified(original, ju.unlearn(original, data, ju.Request.rows([0])).model, data, [0]).holds


def test_weights_that_the_gradient_cannot_see_are_checked_too():
    random = np.random.default_rng(0)
    x = random.normal(size=(120, 6))
    x[:, 1] = x[:, 0] = 1e4 * x[:, 0]
    data = ju.Dataset(x, x[:, 2] + x[:, 0] / 1e4 + random.normal(size=120))
    original = ju.linear.fit(data, loss="squared", l2=1e-6, intercept=False)
    honest = ju.unlearn(original, data, ju.Request.rows([0])).model
    assert verified(original, honest, data, [0]).holds
    along_twins = honest.replace(params=honest.params | {"coef": honest.coef + np.array([1e-6, -1e-6, 0, 0, 0, 0])})
    assert "of their size from the optimum" in verified(original, along_twins, data, [0]).account
    shifted = honest.replace(params=honest.params | {"intercept": np.array(1e-3)})
    assert verified(original, shifted, data, [0]).holds is False


def test_a_long_sum_of_equal_terms_is_no_false_alarm():
    data = ju.Dataset(np.full((300_000, 12), 0.1), np.arange(300_000) >= 150_000)
    original, ids = ju.linear.fit(data), [0, 1]
    results = (ju.unlearn(original, data, ju.Request.rows(gone)).model for gone in (ids, ids[:1]))
    assert [verified(original, each, data, ids).holds for each in results] == [True, False]


def test_sparse_weighted_rows():
    random = np.random.default_rng(0)
    x = scipy.sparse.random_array((120, 40), density=0.2, rng=random, format="csr")
    data = ju.Dataset(x, random.integers(2, size=120), weights=random.uniform(0.1, 3, 120))
    original = ju.linear.fit(data)
    results = (ju.unlearn(original, data, ju.Request.rows(ids)).model for ids in ([0, 1], [0]))
    assert [verified(original, each, data, [0, 1]).holds for each in results] == [True, False]
