"""Where a number lies among those of one shard. A rank tells 2009 from 2010, and no outlier can squash it.

A shard takes its quantiles from its own rows, so a row reaches no other. It takes them from its first slices, so a
row in a later one changes no earlier stage. Stored models depend on this, so the constants are fixed.
"""

import numpy as np

_QUANTILES = 65
# With fewer values than this, or only one distinct value, the next slice is read too.
_ENOUGH = 32


def quantiles_of(values: np.ndarray, slices: np.ndarray) -> np.ndarray:
    """For each column of one shard's values, evenly ranked ones of its distinct values, followed by ∞.

    Counting each value once keeps a column that is mostly zeros from spending its quantiles on them.
    """
    quantiles = np.full((values.shape[1], _QUANTILES), np.inf)
    for column, own in zip(values.T, quantiles, strict=True):
        if (present := ~np.isnan(column)).any():
            distinct = np.unique(_earliest(column[present], slices[present]))
            count = min(len(distinct), _QUANTILES)
            own[:count] = distinct[np.arange(count) * (len(distinct) - 1) // max(count - 1, 1)]
    return quantiles


def ranks_among(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """From −1 at a column's least quantile to 1 at its greatest, and linear between each two. 0 where missing."""
    ranks = np.zeros(values.shape, np.float32)
    for at, padded in enumerate(quantiles):
        if len(own := padded[padded < np.inf]) > 1:
            column = np.clip(values[:, at], own[0], own[-1])
            below = np.clip(own.searchsorted(column) - 1, 0, len(own) - 2)
            low, high = own[below], own[below + 1]
            # Halving keeps the difference of two vast numbers finite.
            unit = np.where(high > 1, 0.5, 1.0)
            share = (column * unit - low * unit) / (high * unit - low * unit)
            ranks[:, at] = np.nan_to_num(2 * (below + share) / (len(own) - 1) - 1)
    return ranks


def _earliest(values: np.ndarray, slices: np.ndarray) -> np.ndarray:
    """Those of as few of the first slices as are enough."""
    for last in np.flatnonzero(np.bincount(slices).cumsum() >= _ENOUGH):
        if (chosen := values[slices <= last]).min() < chosen.max():
            return chosen
    return values
