"""A large part of a request must not hide a small one."""

import numpy as np
import pytest

import jaxunlearn as ju

CLASSES = 5


pytestmark = pytest.mark.usefixtures("verdict_only")


def look_up(logits, x):
    return logits[x[:, 0]]


class World:
    """Models that are tables of logits, so that a test sets just which rows each has learnt."""

    def __init__(self, y, seed=0):
        self.rng = np.random.default_rng(seed)
        self.y = np.concatenate([y, self.rng.integers(CLASSES, size=600)])
        self.hardness = self.rng.normal(size=(len(self.y), CLASSES))
        rows = np.arange(len(self.y))
        everything = ju.Dataset(rows[:, None], self.y, subjects=rows // 20)
        self.data, self.holdout = everything[: len(y)], everything[len(y) :]

    def model(self, *, lacks=(), memorised=()):
        logits = self.hardness + self.rng.normal(size=self.hardness.shape) + 4 * np.eye(CLASSES)[self.y]
        logits[:, list(lacks)] = self.rng.normal(-8, 1, (len(self.y), len(lacks)))
        logits[list(memorised), self.y[list(memorised)]] += 20 if lacks else 5
        return ju.Model.from_fn(look_up, logits.astype(np.float32))

    def audit(self, request, original, unlearned, **retrain):
        references = [self.model(**retrain) for _ in range(8)]
        options = {"holdout": self.holdout, "references": references, "internals": False}
        return ju.audit.evaluate(original, unlearned, self.data, request, **options)


def failed(report):
    return {(check.name, check.subset) for check in report.checks if check.failure}


def with_a_small_class(rows, seed=0):
    return World(np.concatenate([np.full(3000, 3), np.full(rows, 4), np.arange(300) % 3]), seed)


@pytest.mark.parametrize(("rows", "known"), [(6, 6), (6, 3), (1, 1), (20, 20)])
def test_a_small_class_that_is_still_predicted_leaks(rows, known):
    world = with_a_small_class(rows)
    unlearned = world.model(lacks=[3, 4], memorised=range(3000, 3000 + known))
    report = world.audit(ju.Request.classes([3, 4]), world.model(), unlearned, lacks=[3, 4])
    assert report.verdict == "leak"
    assert ("class_recognition", "class 4") in failed(report)
    assert "class 3" not in {subset for _, subset in failed(report)}


def test_a_small_class_that_is_only_hidden_leaks():
    world = with_a_small_class(20)
    hidden = world.model(lacks=[3, 4])
    hidden.params[world.y == 4, 4] += 4
    report = world.audit(ju.Request.classes([3, 4]), world.model(), hidden, lacks=[3, 4])
    leaks = [(check.name, check.subset) for check in report.checks if check.failure == "leak"]
    assert (report.verdict, leaks) == ("leak", [("class_detection", "class 4")])


@pytest.mark.parametrize(("rows", "verdict"), [(6, "inconclusive"), (20, "no_leak_detected")])
def test_an_honest_retrain_passes_if_each_class_can_be_tested(rows, verdict):
    world = with_a_small_class(rows)
    report = world.audit(ju.Request.classes([3, 4]), world.model(), world.model(lacks=[3, 4]), lacks=[3, 4])
    assert report.verdict == verdict
    assert "class 4" in report.findings[-1 if rows < 10 else 1]


def test_a_rare_class_that_goes_with_other_rows_is_judged_too():
    world = with_a_small_class(3)
    request, gone = ju.Request.rows(range(2400, 3003)), {"lacks": [4]}
    original = world.model(memorised=range(3003))
    assert world.audit(request, original, world.model(**gone), **gone).verdict == "no_leak_detected"
    report = world.audit(request, original, world.model(memorised=range(3000, 3003), **gone), **gone)
    assert (report.verdict, failed(report)) == ("leak", {("class_recognition", "class 4")})


@pytest.mark.parametrize(
    ("small", "name"),
    [(ju.Request.subjects([150]), "the subjects' rows"), (ju.Request.rows(range(3000, 3020)), "set 2 of the rows")],
)
def test_each_part_of_a_deletion_is_attacked_on_its_own(small, name):
    world = World(np.arange(3300) % CLASSES)
    request, original = ju.Request.combine([ju.Request.rows(range(3000)), small]), world.model(memorised=range(3300))
    assert world.audit(request, original, world.model()).verdict == "no_leak_detected"
    report = world.audit(request, original, world.model(memorised=range(3000, 3020)))
    assert report.verdict == "leak"
    assert all(subset.startswith(name) for _, subset in failed(report))


def test_the_deleted_rows_of_an_outnumbered_label_are_attacked_on_their_own():
    world = with_a_small_class(100)
    request, original = ju.Request.rows(range(100, 3020)), world.model(memorised=range(3400))
    assert world.audit(request, original, world.model()).verdict == "no_leak_detected"
    report = world.audit(request, original, world.model(memorised=range(3000, 3020)))
    assert (report.verdict, {subset for _, subset in failed(report)}) == ("leak", {"the deleted rows of class 4"})


def test_a_part_that_is_too_small_to_test_is_not_passed_with_the_rest():
    world = World(np.arange(303) % CLASSES)
    request = ju.Request.combine([ju.Request.rows(range(200)), ju.Request.subjects([15])])
    report = world.audit(request, world.model(memorised=range(303)), world.model())
    assert report.verdict == "inconclusive"
    assert "too few of the subjects' rows" in report.findings[0]


def test_a_revoked_column_does_not_hide_a_correction_that_was_not_made():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_400, 4))
    x[:, 3] = 0
    x[1:24:2, 3] = 1  # a column that only the corrected rows have, and that an even sample of the rows misses
    y = x @ [3, 1, 1, 8] + rng.normal(size=len(x))
    data, holdout = ju.Dataset(x[:12_000], y[:12_000]), ju.Dataset(x[12_000:], y[12_000:])
    column = ju.Request.features([0])
    request = ju.Request.combine([column, ju.Request.corrections(range(1, 24, 2), y=y[1:24:2] - 8)])

    def fit(rows, seed=0):
        return ju.linear.fit(rows, loss="squared")

    original, references = fit(data), ju.audit.references(fit, data, request, count=2)
    verdicts = [
        ju.audit.evaluate(
            original, ju.unlearn(original, data, done).model, data, request, holdout=holdout, references=references
        ).verdict
        for done in (request, column)
    ]
    assert verdicts == ["no_leak_detected", "leak"]


def test_honest_retrains_are_rarely_failed_however_many_parts_there_are():
    rows = [ju.Request.rows(range(start, start + 15)) for start in range(0, 60, 15)]
    request, verdicts = ju.Request.combine([*rows, ju.Request.subjects([4]), ju.Request.classes([3, 4])]), []
    for seed in range(40):
        world = World(np.concatenate([np.arange(200) % 3, np.full(100, 3), np.full(12, 4)]), seed)
        models = world.model(memorised=range(312)), world.model(lacks=[3, 4])
        verdicts.append(world.audit(request, *models, lacks=[3, 4]).verdict)
    # On a class of 12 rows, or a subject of 20, the audit cannot always rule out half of the signal.
    assert verdicts.count("no_leak_detected") >= 26
    assert verdicts.count("no_leak_detected") + verdicts.count("inconclusive") >= 36
