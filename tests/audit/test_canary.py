import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxunlearn as ju
from benchmarks import lm_canary
from jaxunlearn.audit import exposure


def skewed(skew):
    """A sample with no sampling noise."""
    return stats.skewnorm.ppf((np.arange(400) + 0.5) / 400, skew, 200, 3)


@pytest.mark.parametrize(("rank", "bits"), [(1, 10), (512, 1), (1024, 0)])
def test_t14_exact(rank, bits):
    everyone = np.arange(1.0, 1025)
    found = exposure(rank, everyone[everyone != rank][::-1], method="exact", candidates=1024)
    assert (found.bits, found.ceiling, found.above_ceiling) == (bits, 10, False)


def test_t14_sampled():
    assert float(exposure(8.5, np.arange(1000))) == pytest.approx(6.643856, abs=1e-6)


def test_a_sample_bounds_the_exposure_on_both_sides():
    others = [*range(1, 1000), math.inf]
    assert exposure(0, others).bits == exposure(0, others).ceiling == math.log2(1000)
    assert exposure(math.inf, others).bits == pytest.approx(math.log2(1000 / 1001))


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_a_model_that_cannot_tell_candidates_apart_exposes_nothing(method):
    assert exposure(33.2, np.full(999, 33.2), method=method).bits == pytest.approx(0, abs=0.002)


def test_narrow_device_arrays_are_taken():
    assert exposure(jnp.bfloat16(2.5), jnp.arange(16, dtype=jnp.bfloat16)).bits == 2


@pytest.mark.parametrize("skew", [-3, 4])
@pytest.mark.parametrize("bits", [0.1, 1, 6])
def test_extrapolation_recovers_the_quantiles_of_a_skew_normal(skew, bits):
    own = stats.skewnorm.ppf(2.0**-bits, skew, 200, 3)
    found = exposure(own, skewed(skew), method="extrapolated", candidates=10**30)
    assert found.bits == pytest.approx(bits, rel=0.02)
    assert not found.above_ceiling


@pytest.mark.parametrize("z", [-2, -5, -60])
@pytest.mark.parametrize("skew", [-1, 0, 1])
def test_the_far_tail_matches_closed_forms_and_is_flagged(monkeypatch, skew, z):
    monkeypatch.setattr(stats.skewnorm, "fit", lambda sample: (skew, 0.0, 1.0))
    others, normal = np.linspace(1000, 1010, 50), special.log_ndtr(z)
    # With these skews the CDF is Φ(2 − Φ), Φ and Φ².
    expected = -{-1: normal + math.log(2 - math.exp(normal)), 0: normal, 1: 2 * normal}[skew] / math.log(2)
    found = exposure(others.mean() + z * others.std(), others, method="extrapolated", candidates=2**15)
    assert found.bits == pytest.approx(expected, rel=1e-8)
    assert found.above_ceiling == (z < -2)


@pytest.mark.parametrize(
    ("own", "others", "options", "message"),
    [
        (1, [2], {"method": "rank"}, "method must be one of"),
        (-3.5, [2], {}, "log_perplexity holds -3.5"),
        (1, [2, math.nan], {}, "others holds nan"),
        (1, [], {}, "at least one number"),
        (1, [[2, 3]], {}, "Sum over each candidate"),
        ([1, 2], [2], {}, "must be one number"),
        ("secret", [2], {}, "must be one number"),
        (1, [2], {"candidates": 1}, "candidates must be"),
        (1, [2, 3], {"method": "exact", "candidates": 100}, "others holds 2"),
        (1, range(20), {"method": "extrapolated"}, "Pass candidates"),
        (1, [2] * 20, {"method": "extrapolated", "candidates": 100}, "10 distinct values"),
        (1, [*range(20), math.inf], {"method": "extrapolated", "candidates": 100}, "up to inf"),
    ],
)
def test_mistakes_are_explained(own, others, options, message):
    with pytest.raises(ju.InputError, match=message):
        exposure(own, others, **options)


@pytest.fixture
def corpus():
    return lm_canary.Corpus.of("the queen of hearts, she made some tarts.\n\n  " * 20, 600, copies=2)


def test_the_benchmark_corrects_every_window_that_holds_a_digit(corpus):
    change = corpus.correction(["not there "] * 2).resolve(corpus.data())
    digits = corpus.encoded(lm_canary.DIGITS)
    # 33 windows a copy have a digit in their input, and one more only as its label.
    assert len(change.forget) == 2 * 34
    assert not np.isin(change.after.x, digits).any()
    assert not np.isin(change.after.y, digits).any()


def test_the_benchmark_scores_each_number_after_its_own_digits(corpus):
    size = len(corpus.alphabet)
    table = np.random.default_rng(0).dirichlet(np.ones(size), size).astype(np.float32)
    bigram = ju.Model.from_fn(lambda params, x: jnp.log(params)[x[:, -1]], table)
    numbers = [lm_canary.SECRET, "9090155512"]
    paths = [corpus.encoded(" " + number) for number in numbers]
    expected = [-np.log2(table[path[:-1], path[1:]]).sum() for path in paths]
    np.testing.assert_allclose(lm_canary.log_perplexities(bigram, corpus, numbers), expected, rtol=1e-5)
