import json

import numpy as np
import pandas as pd
import pytest

from jaxunlearn.tables.sums.counts import Counts


def test_counts_follow_rows_that_come_and_go():
    rng = np.random.default_rng(0)
    for _ in range(20):
        values = rng.choice(["b", "a", "É", "", "10", "9"], 12).tolist()
        parts = [Counts.of(values[at : at + 4], missing=at) for at in (0, 4, 8)]
        saved = json.loads(json.dumps([each.to_json() for each in parts]))
        left, expected = Counts.merged(map(Counts.from_json, saved)).minus(parts[1]), pd.Series(values[:4] + values[8:])
        assert list(left.counts.items()) == list(expected.value_counts().sort_index().items())
        assert (left.missing, left.most_frequent) == (8, expected.mode()[0])


def test_what_was_not_counted_cannot_be_taken_away():
    with pytest.raises(ValueError, match="not among"):
        Counts.of("ab").minus(Counts.of("c"))
