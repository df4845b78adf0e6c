import numpy as np
import pytest
from scipy import special, stats

import jaxunlearn as ju

TRUTH = np.repeat([[1.0], [0.0]], 400, axis=1)
# Each has ε = 1 exactly, at its δ.
MECHANISMS = {
    "randomised response": (lambda rng: (rng.random(TRUTH.shape) < special.expit(-1)) != TRUTH, 0),
    "Laplace": (lambda rng: rng.laplace(TRUTH), 0),
    "Gaussian": (lambda rng: rng.normal(TRUTH), special.ndtr(-0.5) - np.e * special.ndtr(-1.5)),
}


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_bound_stays_under_a_known_epsilon_and_is_not_empty(name):
    (draw, delta), rng = MECHANISMS[name], np.random.default_rng(0)
    bounds = np.array([ju.audit.epsilon_bound(*draw(rng), delta=delta, confidence=0.8) for _ in range(80)])
    assert np.mean(bounds > 1) <= 0.2
    assert np.median(bounds) > 0.3


def test_the_threshold_is_chosen_on_the_first_half_and_the_errors_are_counted_on_the_second():
    ins, outs = [1] * 100 + [1] * 90 + [0] * 10, [0] * 100 + [0] * 70 + [1] * 30
    fnr, fpr = (stats.binomtest(errors, 100).proportion_ci().high for errors in (10, 30))
    assert ju.audit.epsilon_bound(ins, outs, delta=0.01) == pytest.approx(np.log((0.99 - fpr) / fnr))
    assert ju.audit.epsilon_bound(np.negative(outs), np.negative(ins)) == pytest.approx(np.log((1 - fpr) / fnr))
    assert ju.audit.epsilon_bound([1] * 100 + [3] * 100, [0] * 100 + [2] * 100) == 0


@pytest.mark.parametrize("wrong", [{"with_rows": [1]}, {"without_rows": [0, np.nan]}, {"delta": 1}, {"confidence": 95}])
def test_mistakes_are_named(wrong):
    with pytest.raises(ju.InputError, match=next(iter(wrong))):
        ju.audit.epsilon_bound(**{"with_rows": [1, 1], "without_rows": [0, 0]} | wrong)
