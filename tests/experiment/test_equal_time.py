"""The short retrain as the baseline of equal time, on a clock that only epochs and methods move."""

import dataclasses
import json
import sys
import types

import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.experiment import timing
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.results.summary import introduction, summary
from jaxunlearn.experiment.run import Experiment
from jaxunlearn.training import retrain

RNG = np.random.default_rng(0)
Y = np.arange(240) % 3
X = (RNG.normal(size=(240, 3)) + 2 * np.eye(3)[Y]).astype(np.float32)
DATA, HOLDOUT = ju.Dataset(X[:120], Y[:120]), ju.Dataset(X[120:], Y[120:], ids=range(120, 240))
REQUEST = ju.Request.rows([0, 1])
CLOCK = types.SimpleNamespace()


def scores(weights, x):
    return x @ weights


def net(classes=3, *, key):
    return ju.Model.from_fn(scores, jax.random.normal(key, (3, classes)))


RECIPE = ju.Recipe(lambda key: net(key=key), optax.sgd(0.2), epochs=20, batch_size=32)
# It starts from the worst weights, and no run of it gets anywhere.
WORST = (RNG.normal(0, 0.1, (3, 3)) - np.eye(3)).astype(np.float32)
CRAWLING = ju.Recipe(lambda key: ju.Model.from_fn(scores, WORST), optax.sgd(1e-5), epochs=20, batch_size=32)


@dataclasses.dataclass(frozen=True)
class Takes:
    """Gives the best weights that there are, or with a sign of -1 the worst."""

    seconds: float
    sign: float = 1.0
    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        CLOCK.now += self.seconds
        return ju.Outcome(model.replace(params=self.sign * np.eye(3, dtype=np.float32)))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    CLOCK.now, CLOCK.overhead, CLOCK.trained = 0.0, 0.0, []

    def train(recipe, data, **options):
        CLOCK.now += 1.25 * recipe.epochs + CLOCK.overhead if recipe.is_shortened else recipe.epochs
        CLOCK.trained.append(recipe.epochs)
        return ju.train(recipe, data, **options)

    monkeypatch.setattr(timing, "perf_counter", lambda: CLOCK.now)
    monkeypatch.setattr(retrain, "train", train)


def shorts(recipe, methods, request=REQUEST):
    timings = ju.benchmark(recipe, DATA, request, methods, holdout=HOLDOUT, repeats=0, progress=False)
    return [each["short_retrain"] for each in timings.records], " ".join(str(timings).split())


def test_each_method_meets_a_retrain_of_its_own_time_and_the_table_says_who_lost():
    methods = {"bad": Takes(5, -1), "twin": Takes(5.2, -1), "quick": Takes(0.7), "slow": Takes(50, -1)}
    (bad, twin, quick, slow, full), text = shorts(RECIPE, methods)
    assert CLOCK.trained == [20, 4]
    assert (bad["epochs"], bad["seconds"], bad["wins"], slow["epochs"]) == (4, 5, True, 20)
    assert (twin["accuracy"], quick, full) == (bad["accuracy"], None, None)
    right = ju.train(RECIPE.shortened(0.2), DATA[2:]).predict(HOLDOUT) == Y[120:]
    leads = 1.0 * right - (X[120:].argmin(axis=1) == Y[120:])
    expected = right.mean(), leads.mean(), leads.std() / np.sqrt(120)
    assert (bad["accuracy"], bad["lead"], bad["lead_error"]) == pytest.approx(expected)
    assert "The short retrain wins" in text
    assert [f"{name} at 120 rows" in text for name in methods] == [True, True, False, True]


def test_it_does_not_win_against_a_better_model_and_is_not_run_against_an_exact_one():
    (good, exact, _), text = shorts(CRAWLING, [Takes(5), ju.Retrain(CRAWLING.shortened(0.1))])
    assert (good["wins"], good["lead"] < -0.1, exact) == (False, True, None)
    assert "wins" not in text


@pytest.mark.parametrize(("overhead", "epochs", "wins"), [(3, 2, True), (30, 1, False)])
def test_it_wins_only_within_the_time_that_was_measured(overhead, epochs, wins):
    CLOCK.overhead = overhead
    (short, _), _ = shorts(RECIPE, Takes(5, -1))
    assert (short["epochs"], short["seconds"], short["wins"]) == (epochs, 1.25 * epochs + overhead, wins)


def test_forgotten_classes_do_not_count_against_it():
    (short, _), _ = shorts(RECIPE, Takes(5), ju.Request.classes([0]))
    model, others = ju.train(RECIPE.shortened(0.2), DATA[DATA.y != 0]), HOLDOUT[HOLDOUT.y != 0]
    assert short["accuracy"] == np.mean(model.predict(others) == others.y)


def test_one_that_diverges_is_shown_and_stops_nothing(monkeypatch):
    def train(recipe, data, **options):
        if recipe.is_shortened:
            raise ju.SolverError("Training diverged.")
        return whole(recipe, data, **options)

    whole = retrain.train
    monkeypatch.setattr(retrain, "train", train)
    (short, _), text = shorts(RECIPE, Takes(5, -1))
    assert (short["accuracy"], short["wins"], "diverged in 4 epochs" in text) == (None, False, True)


@pytest.mark.usefixtures("quick_reports")
def test_a_run_says_where_it_wins_in_the_results_the_summary_and_the_page(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(net=net, Takes=Takes))
    config = Config(
        repeats=0,
        data={"kind": "arrays", "x": "data.npz:x", "y": "data.npz:y"},
        model={"kind": "network", "name": "mine:net", "epochs": 20, "batch_size": 32},
        requests=[{"kind": "rows", "count": 2}],
        methods=[{"name": "mine:Takes", "label": "bad", "settings": {"seconds": 5, "sign": -1}}],
        audit={"references": 0, "internals": False},
    )
    results = json.loads(json.dumps(Experiment.load(config, tmp_path).run().results, allow_nan=False))
    assert ["short_retrain" in row for row in results["methods"]] == [False, True, False]
    bad = results["methods"][1]
    assert bad["short_retrain"]["epochs"] == 4
    assert bad["short_retrain"]["accuracy"] == pytest.approx(bad["accuracy"] + bad["short_retrain"]["lead"])
    for text in (" ".join(summary(results).split()), introduction(results)):
        assert "The short retrain wins. In the same time it is exact, and as good on holdout rows as 'bad' (+" in text
