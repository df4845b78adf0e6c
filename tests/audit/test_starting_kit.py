import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import jaxunlearn as ju
from jaxunlearn.audit import AttackResult, loss_attack

LOW, HIGH = np.linspace(0, 1, 50), np.linspace(5, 6, 50)


def test_two_normals_give_the_bayes_accuracy_and_auc():
    rng = np.random.default_rng(0)
    result = loss_attack(rng.normal(0, 1, 20_000), rng.normal(1, 1, 30_000))
    assert result.accuracy == pytest.approx(norm.cdf(1 / 2), abs=0.02)
    assert result.auc == pytest.approx(norm.cdf(1 / np.sqrt(2)), abs=0.02)


def test_the_auc_uses_every_row_and_counts_ties_as_scikit_learn_does():
    rng = np.random.default_rng(1)
    forget, holdout = rng.integers(5, size=30), rng.integers(7, size=500)
    expected = roc_auc_score(np.repeat([1, 0], [30, 500]), -np.concatenate([forget, holdout]))
    assert loss_attack(forget, holdout).auc == pytest.approx(expected, abs=1e-12)


def test_over_forgetting_is_not_flipped():
    assert loss_attack(LOW, HIGH) == AttackResult(accuracy=1, auc=1)
    assert loss_attack(HIGH, LOW) == AttackResult(accuracy=1, auc=0)


@pytest.mark.parametrize("sizes", [(300, 6000), (6000, 300)])
def test_unequal_sides_do_not_reward_guessing_the_larger(sizes):
    rng = np.random.default_rng(2)
    assert loss_attack(*map(rng.exponential, (1, 1), sizes)).accuracy == pytest.approx(0.5, abs=0.07)


def test_the_seed_decides_the_result():
    sides = np.random.default_rng(3).normal(size=(2, 200))
    first, again, other = (loss_attack(sides[0], sides[1, :90], seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert (first.accuracy != other.accuracy, first.auc == other.auc) == (True, True)


def test_infinite_losses_rank_last_and_tie_with_each_other():
    never = np.full(50, np.inf)
    assert loss_attack(never, HIGH) == AttackResult(accuracy=1, auc=0)
    assert loss_attack(never, never) == AttackResult(accuracy=0.5, auc=0.5)
    assert loss_attack(never, [*LOW, *never]).auc == 0.25


def test_the_fewest_rows_that_are_allowed_work():
    assert loss_attack(LOW[:6], HIGH) == AttackResult(accuracy=1, auc=1)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"forget_losses": LOW[:5]}, "forget_losses has 5 rows, too few"),
        ({"holdout_losses": []}, "holdout_losses has 0 rows"),
        ({"forget_losses": [*LOW, np.nan]}, "NaN or -inf at positions 50"),
        ({"holdout_losses": [-np.inf, *LOW]}, "positions 0"),
        ({"forget_losses": LOW[:, None]}, r"shape \(50, 1\)"),
        ({"forget_losses": ["low"] * 9}, "array of numbers"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**32}, "seed"),
    ],
)
def test_bad_input_is_named(wrong, message):
    with pytest.raises(ju.InputError, match=message):
        loss_attack(**{"forget_losses": LOW, "holdout_losses": HIGH} | wrong)
