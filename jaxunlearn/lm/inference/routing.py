"""Choosing among shards by the words of a prompt: log-entropy weights on hashed runs of one to three tokens.

Stored ensembles and exported routers depend on the hash, so the constants are fixed.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

BUCKETS = 1_048_573
_LONGEST, _MULTIPLIER = 3, 1_000_003
# Weights are whole numbers, so that their sums, and with them the choice, are the same in any order and any library.
_STEPS = 128


class Router(NamedTuple):
    """
    Attributes:
        shards: The numbers of those that have rows. A tie goes to the first.
        weights: [buckets, shards]
    """

    shards: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, counts: Mapping[int, np.ndarray]) -> "Router":
        """From `counted` of each shard's rows.

        A run of tokens weighs log(1 + count) for a shard, times how far its spread over the shards is from even
        (Dumais, 1991). So what all rows have, such as a chat template, weighs nothing.
        """
        table = np.stack(list(counts.values()), axis=1)
        seen = table[used := table.any(axis=1)].astype(np.float64)
        rates = seen / table[0]
        shares = rates / rates.sum(axis=1, keepdims=True)
        unevenness = (shares * np.log(np.where(shares > 0, shares * len(counts), 1))).sum(axis=1, keepdims=True)
        weights = np.zeros(table.shape, np.int16)
        weights[used] = np.rint(_STEPS * np.log1p(seen) * unevenness)
        return cls(np.array(list(counts), np.int32), weights)

    def after_each(self, tokens: Any) -> np.ndarray:
        """For each token, the shard of the prompt that ends with it. No later token has a say."""
        buckets, firsts = np.unique(_buckets(tokens), return_index=True)
        gains = np.zeros((len(tokens), len(self.shards)), np.int64)
        np.add.at(gains, firsts // _LONGEST, self.weights[buckets])
        return self.shards[gains.cumsum(axis=0).argmax(axis=1)]


def counted(rows: Iterable[np.ndarray]) -> np.ndarray:
    """For each bucket, how many of the rows have a run of tokens in it. Every row has bucket 0."""
    counts = np.zeros(BUCKETS, np.int32)
    for tokens in rows:
        counts[np.unique(_buckets(tokens))] += 1
    return counts


def _buckets(tokens: Any) -> np.ndarray:
    """[tokens, 3]: of the runs that end at each token, and 0 where one would begin before the first."""
    buckets = np.zeros((len(tokens), _LONGEST), np.int64)
    buckets[:, 0] = (numbers := np.asarray(tokens, np.int64) + 1) % BUCKETS
    for extra in range(1, _LONGEST):
        buckets[extra:, extra] = (buckets[extra - 1 : -1, extra - 1] * _MULTIPLIER + numbers[extra:]) % BUCKETS
    return buckets


def router_of(model: Any) -> Router | None:
    """None for one network. A model with a router also has `member(shard)`."""
    return getattr(model, "router", None)
