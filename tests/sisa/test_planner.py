import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.sisa.layout import stage_epochs


def test_known_chances():
    assert [ju.sisa.plan(20, rows=rows).all_hit for rows in (50, 100, 150)] == pytest.approx(
        [0.164180, 0.886537, 0.990915], abs=1e-6
    )
    assert ju.sisa.plan(20, rows=50).shards_hit == pytest.approx(18.461100, abs=1e-5)
    assert ju.sisa.plan(3, rows=3).all_hit == pytest.approx(6 / 27)
    assert ju.sisa.plan(20, rows=19).all_hit == 0
    # The coupon collector's limit, where floats would have cancelled to noise.
    assert ju.sisa.plan(5000, rows=round(5000 * np.log(5000))).all_hit == pytest.approx(np.exp(-1), abs=0.002)


def test_known_epochs_and_cost():
    assert stage_epochs(20, 5) == [6, 7, 7, 6, 7]
    assert stage_epochs(10, 4) == [4, 4, 4, 4]
    assert stage_epochs(1, 4) == [1, 1, 1, 1]
    assert ju.sisa.plan(20, 5).cost == pytest.approx(11 / 15 / 20)


def test_the_cost_matches_a_simulation():
    rng, work = np.random.default_rng(0), np.array([6, 7, 7, 6, 7]) * np.arange(1, 6) / (5 * 20 * 8)
    firsts = np.full((4000, 8), 5)
    np.minimum.at(firsts, (np.arange(4000)[:, None], rng.integers(8, size=(4000, 6))), rng.integers(5, size=(4000, 6)))
    simulated = np.mean([sum(work[first:].sum() for first in request) for request in firsts])
    assert ju.sisa.plan(8, 5, 6, epochs=20).cost == pytest.approx(simulated, rel=0.02)


def test_where_retraining_wins_and_the_storage():
    plan = ju.sisa.plan(20, 5, model_bytes=1000)
    assert ju.sisa.plan(20, 5, plan.retrain_from - 1).cost <= 0.9 < ju.sisa.plan(20, 5, plan.retrain_from).cost
    assert ju.sisa.plan(1).retrain_from == 1
    assert plan.storage_bytes == 140_000
