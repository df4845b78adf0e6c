import numpy as np
import pytest
from scipy.stats import rankdata

from jaxunlearn.store.models.ranks import quantiles_of, ranks_among


@pytest.mark.parametrize(
    "column",
    [[2009, 2010, 2010, 2011], [1e15, 1e15 + 1, 0, 1e300], [-1.7e308, 1.7e308], [0, 5e-324, 1e-323], [0] * 50 + [3, 9]],
)
def test_ranks_are_those_of_scipy_at_any_size(column):
    values = np.array(column, float)[:, None]
    dense = rankdata(column, "dense") - 1
    found = ranks_among(values, quantiles_of(values, np.zeros(len(column), int)))
    np.testing.assert_allclose(found[:, 0], 2 * dense / dense.max() - 1, atol=1e-7)


def test_later_values_lie_between_or_at_the_ends():
    quantiles = quantiles_of(np.array([[0, 7, np.nan], [10, 7, np.nan], [1000, 7, np.nan]]), np.zeros(3, int))
    later = np.array([[5], [505], [-1e308], [1e308], [np.nan]]).repeat(3, axis=1)
    assert ranks_among(later, quantiles).T.tolist() == [[-0.5, 0.5, -1, 1, 0], [0] * 5, [0] * 5]


def test_a_later_slice_is_read_only_if_the_first_says_too_little():
    values = np.stack(
        [np.arange(120.0), np.arange(120) // 60, np.where(np.arange(120) < 20, np.nan, np.arange(120))], 1
    )
    quantiles = quantiles_of(values, np.arange(120) // 40)
    assert quantiles.max(axis=1, where=quantiles < np.inf, initial=0).tolist() == [39, 1, 79]
