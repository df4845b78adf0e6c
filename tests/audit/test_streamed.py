"""An audit of rows that stay in their source."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxunlearn as ju
from jaxunlearn.audit.verdict.internals import Inspector
from tests.core.forms import Records


def first_columns(params, x):
    return x[:, :2] * params


def test_shadows_get_the_same_rows_from_a_source_and_never_hold_them_all(monkeypatch):
    monkeypatch.setattr("jaxunlearn.core.data.inputs._SCAN_VALUES", 1 << 14)
    x, y = np.random.default_rng(0).normal(size=(4000, 500)), np.arange(4000) % 2
    holdout, request = ju.Dataset(x[:20] + 1, y[:20]), ju.Request.rows(range(0, 100, 5))

    def trainer(data, seed):
        # A weight that depends on every row, and on their order.
        firsts = np.concatenate([rows[:, 0].copy() for _, rows in data[::-1].chunks(64)])
        return ju.Model.from_fn(first_columns, np.float32(firsts @ np.linspace(0, 0.1, len(data))))

    held = ju.audit.shadows(trainer, ju.Dataset(x, y), request, holdout=holdout, count=4)
    tracemalloc.start()
    try:
        streamed = ju.audit.shadows(trainer, ju.Dataset(Records(x), y, threads=0), request, holdout=holdout, count=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(streamed.trained, held.trained)
    assert peak < x.nbytes / 2


def test_a_source_that_fails_inside_a_check_stops_the_audit(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(80, 2)), np.arange(80) % 2
    source, model = Records(list(x[:40])), ju.Model.from_fn(first_columns, np.ones(2, np.float32))

    def look_after_a_failure(self, group, unlearned, inside):
        source.records[1] = OSError("the disk is gone")
        self.data.read()

    monkeypatch.setattr(Inspector, "_feature_change", look_after_a_failure)
    with pytest.raises(ju.InputError, match="Record 1 of the source"):
        ju.audit.evaluate(
            model, model, ju.Dataset(source, y[:40]), ju.Request.classes([1]), holdout=ju.Dataset(x[40:], y[40:])
        )
