"""The test of each person, and the shadows behind it. Most models here are tables of errors whose law is known."""

import dataclasses
import json
import re
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.scoring.rows import Groups
from jaxunlearn.audit.scoring.scores import RowScores, Scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict import people
from tests.audit.conftest import OVERFITS
from tests.networks import images

pytestmark = pytest.mark.usefixtures("verdict_only")

ROWS = {"ann": [0, 1, 2], "bob": [3], "cy": [4, 5], "dee": [6]}
SUBJECTS = np.array([name for name, rows in ROWS.items() for _ in rows] + ["other"] * 93)
EVERY = ju.Dataset(np.arange(400), np.zeros(400), subjects=np.resize(SUBJECTS, 400))
DATA, HOLDOUT, ANN = EVERY[:100], EVERY[100:], ju.Request.subjects(["ann"])
# What training on each row takes off its error, in standard deviations. It leaves no trace of bob, and little of dee.
EFFECTS = np.array([12, 12, 12, 0, 12, 12, 3.5] + [7] * 393)
USUAL = np.random.default_rng(0).uniform(20, 60, 400)


def look_up(params, x):
    return params[x]


def squared(outputs, y):
    return (outputs - y) ** 2


def table(seed, known=0.0):
    errors = USUAL + np.random.default_rng(seed).normal(size=400) - known * EFFECTS
    return ju.Model.from_fn(look_up, errors.astype(np.float32), loss=squared)


def trainer(data, seed):
    return table(seed, np.isin(np.arange(400), data.x))


def knowing(rows, share=1.0):
    return table(1, share * np.isin(np.arange(400), rows))


@dataclasses.dataclass
class Claims:
    """Does nothing, or retrains, and says that this is certified."""

    honest: bool
    needs = frozenset()

    def check(self, model, change):
        pass

    def apply(self, model, change, context):
        guarantee = ju.Guarantee("certified", epsilon=0.1, delta=1e-4, budget_left=1)
        return ju.Outcome(trainer(change.after, context.seed + 1) if self.honest else model, guarantee=guarantee)


def auditor(request, count=16, references=8, method=None):
    options = {
        "references": ju.audit.references(trainer, DATA, request, count=references),
        "shadows": ju.audit.shadows(trainer, DATA, request, holdout=HOLDOUT, count=count, method=method),
    }
    return lambda model, **more: ju.audit.evaluate(
        trainer(DATA, 0), model, DATA, request, holdout=HOLDOUT, **options | more
    )


def standings(found):
    return {each.id: each.standing for each in found.named}


def test_one_person_is_cleared_only_if_little_of_them_is_left():
    audit = auditor(ANN)
    report = audit(table(1))
    assert (report.verdict, report.people.no_longer_exposed) == ("no_leak_detected", 1)
    assert report.people.power > 0.99
    assert "ann" not in json.dumps(report.to_dict()).replace("cannot", "")
    assert "count=16" in audit(table(1), shadows=None).advice[0]
    half = audit(knowing(ROWS["ann"], 0.5), name_rows=True)
    assert half.verdict == "leak"
    assert half.people.named[0].signal_left == pytest.approx(0.5, abs=0.15)
    one = audit(knowing([1]), name_rows=True)
    assert (one.verdict, one.each_row.named[0].id, one.each_row.still_exposed) == ("leak", 1, 1)
    assert audit(knowing(ROWS["ann"], -0.7)).verdict == "over_forgotten"


def test_each_of_several_people_gets_a_standing():
    report = auditor(ju.Request.subjects(list(ROWS)), count=32)(knowing(ROWS["cy"]), name_rows=True)
    expected = {"cy": "still_exposed", "dee": "undecided", "ann": "no_longer_exposed", "bob": "never_exposed"}
    assert list(standings(report.people).items()) == list(expected.items())
    assert report.verdict == "leak"


def test_without_a_positive_control_nobody_is_cleared():
    report = auditor(ju.Request.subjects(["bob"]), count=32)(table(1))
    assert (report.verdict, report.people.never_exposed) == ("inconclusive", 1)
    assert "exact method" in report.advice[0]


def test_the_advice_names_the_models_that_settle_it():
    reports = ((row, auditor(ju.Request.rows([row]), count=4, references=2)(table(1))) for row in range(7, 20))
    advice = ((row, re.findall(r"\d+", each.advice[0])) for row, each in reports if each.verdict == "inconclusive")
    row, (references, count) = next(each for each in advice if each[1])
    assert auditor(ju.Request.rows([row]), 2 * int(count), 2 * int(references))(table(1)).people.no_longer_exposed


def test_a_change_to_every_row_neither_hides_a_person_nor_exposes_one():
    audit, kept = auditor(ANN), knowing(ROWS["ann"])
    shift = float(np.mean(table(1).params[:3] - kept.params[:3]))
    assert audit(kept.replace(params=kept.params + shift)).people.still_exposed == 1
    noisy = USUAL + np.random.default_rng(2).normal(0, 6, 400) - 8 * (np.arange(400) < 3)
    assert audit(kept.replace(params=noisy.astype(np.float32))).people.undecided == 1


def test_the_stated_rates_hold_for_people_with_correlated_rows():
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(10), np.arange(10) % 5 + 1)
    scale, effect = rng.uniform(0.5, 2, 10)[owners], rng.uniform(2, 6, 10)[owners]
    members = np.stack([side for half in rng.random((8, 10)) < 0.5 for side in (half, ~half)])[:, owners]

    def signals(had):
        return scale * (0.8 * rng.normal(size=10)[owners] + 0.6 * rng.normal(size=30) + had * effect)

    def scores(had):
        groups = (signals(had), np.linspace(-50, 50, 200) + rng.normal(size=200), None)
        return Scores(Groups(*(RowScores(None, signal, None) for signal in groups)), None)

    def tested():
        shadows = SimpleNamespace(members=members, trained=np.stack(list(map(signals, members))), subjects=owners)
        models, roles = [scores(had) for had in (0, 1, *[0] * 8)], SimpleNamespace(ids=np.arange(30))
        return people.tested(models, roles, shadows, Settings(alpha=0.4, name_rows=True)).people

    found = [tested() for _ in range(120)]
    assert 0 < np.mean([each.still_exposed / 10 for each in found]) <= found[0].false_alarm_rate
    assert np.mean([each.still_exposed > 0 for each in found]) <= 0.2
    caught = np.mean([person.signal_left is not None for each in found for person in each.named])
    assert 0.2 < caught < 0.9
    assert caught == pytest.approx(np.mean([each.power for each in found]), abs=0.06)


def test_a_network_that_memorised_one_person():
    x, y = images(600, noise=4.0)
    y[:3] = (y[:3] + 1) % 4
    data, holdout = ju.Dataset(x, y, subjects=np.arange(600) // 3), ju.Dataset(*images(1000, seed=1, noise=4.0))
    original, request = ju.train(OVERFITS, data), ju.Request.subjects([0])
    honest, *references = ju.audit.references(OVERFITS, data, request, count=9)
    options = {"references": references, "shadows": ju.audit.shadows(OVERFITS, data, request, holdout=holdout, count=8)}
    reports = [
        ju.audit.evaluate(original, each, data, request, holdout=holdout, **options) for each in (honest, original)
    ]
    assert [report.verdict for report in reports] == ["no_leak_detected", "leak"]


@pytest.mark.parametrize("honest", [True, False])
def test_a_false_certificate_fails_on_the_bound(honest):
    result = ju.unlearn(trainer(DATA, 0), DATA, ANN, Claims(honest))
    report = auditor(ANN, count=32, method=result.method)(result)
    # No error in 12 counted shadows and 8 references, at 2.5 % each.
    most = np.log((0.025 ** (1 / 8) - 1e-4) / (1 - 0.025 ** (1 / 12)))
    assert dataclasses.astuple(report.epsilon) == pytest.approx((0 if honest else most, most, 0.1, 1e-4, 0.95, most))
    assert [check.failure for check in report.checks if check.name == "epsilon"] == [None if honest else "leak"]


@pytest.mark.parametrize("spare", [300, 4, 1])
def test_a_person_is_in_or_out_whole_and_in_half_of_the_shadows(spare):
    shadows = ju.audit.shadows(trainer, DATA, ju.Request.subjects(list(ROWS)), holdout=HOLDOUT[:spare], count=8)
    assert (shadows.members.sum(axis=0) == 4).all()
    assert all((shadows.members[:, rows] == shadows.members[:, rows[:1]]).all() for rows in ROWS.values())
    assert spare < 7 or set(shadows.members.sum(axis=1)) == {7}
    assert ((shadows.trained[:, 0] > 6 - USUAL[0]) == shadows.members[:, 0]).all()


def test_several_methods_share_one_training():
    seeds, methods = [], [Claims(True), None, Claims(False)]

    def counted(data, seed):
        seeds.append(seed)
        return trainer(data, seed)

    found = ju.audit.shadows(counted, DATA, ANN, holdout=HOLDOUT, count=4, method=methods)
    assert len(seeds) == 4
    for method, shared in zip(methods, found, strict=True):
        alone = ju.audit.shadows(trainer, DATA, ANN, holdout=HOLDOUT, count=4, method=method)
        np.testing.assert_array_equal(shared.unlearned, alone.unlearned)
    for wrong in ([], [Claims(True), "finetune"], "finetune"):
        with pytest.raises(ju.InputError, match="method"):
            ju.audit.shadows(counted, DATA, ANN, holdout=HOLDOUT, count=4, method=wrong)
    assert len(seeds) == 4


def test_shadows_reach_the_disk_only_through_the_cache(rows_case, tmp_path, monkeypatch):
    case, recipe = rows_case, dataclasses.replace(OVERFITS, epochs=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    given = {"data": case.data, "request": case.request, "holdout": case.holdout, "count": 4}
    written = tmp_path.stat().st_mtime_ns
    ju.audit.shadows(recipe, **given, method=[Claims(False)] * 2)

    def own(data, seed):
        return ju.train(recipe, data, seed=seed, checkpoints="own")

    ju.audit.shadows(own, **given)
    ju.audit.references(own, case.data, case.request, count=2)
    assert tmp_path.stat().st_mtime_ns == written
    ju.audit.shadows(recipe, **given, cache="named")
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["named"] * 4


def test_a_cached_model_knows_its_recipe_as_a_new_one_does(rows_case, tmp_path):
    case, recipe = rows_case, dataclasses.replace(OVERFITS, epochs=1)
    for _ in range(2):
        references = ju.audit.references(recipe, case.data, case.request, count=2, cache=tmp_path)
        assert all(model.trained_by.build is recipe.build for model in references)
