import dataclasses

import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.settings import Settings

pytestmark = pytest.mark.usefixtures("quick_reports")


def logits(case, model):
    return model.logits(case.data[:120]), model.logits(case.holdout)


def test_logits_give_the_same_checks_as_the_models(rows_case):
    case, labels = rows_case, (rows_case.data.y[:120], rows_case.holdout.y)
    references = [logits(case, each) for each in case.references]
    for model, verdict in ((case.honest.model, "no_leak_detected"), (case.original, "leak")):
        pairs = logits(case, case.original), logits(case, model)
        report = ju.audit.evaluate_scores(*pairs, references=references, labels=labels)
        assert report.verdict == verdict
        assert report.attacks["lira_offline"] == case.audit(model).attacks["lira_offline"]


def simulated(rng, hardness, boost=0.0, shared=0.0):
    """Losses of a model that fits the first 100 rows better by `boost`, and those rows better or worse as one."""
    signal = hardness + rng.normal(size=len(hardness))
    signal[:100] += boost + shared * rng.normal()
    return tuple(np.split(np.logaddexp(0, -signal), [100]))


@pytest.mark.parametrize("shared", [0.0, 0.5])
def test_honest_models_are_rarely_failed_and_leaks_are_found(shared, verdict_only):
    rng, verdicts = np.random.default_rng(0), {0.0: [], 5.0: []}
    for _ in range(60):
        hardness = rng.normal(2, 3, 400)
        original = simulated(rng, hardness, 5.0, shared)
        references = [simulated(rng, hardness, 0.0, shared) for _ in range(8)]
        for boost, found in verdicts.items():
            model = simulated(rng, hardness, boost, shared)
            found.append(ju.audit.evaluate_scores(original, model, references=references).verdict)
    assert verdicts[0.0].count("no_leak_detected") >= 48
    assert verdicts[0.0].count("no_leak_detected") + verdicts[0.0].count("inconclusive") >= 54
    assert verdicts[5.0].count("leak") >= 54


def test_a_pass_names_a_check_that_would_fail_alone(verdict_only):
    rng, seen = np.random.default_rng(0), set()
    hardness = rng.normal(2, 3, 400)
    original, references = simulated(rng, hardness, 5.0), [simulated(rng, hardness) for _ in range(8)]
    for boost in np.linspace(0, 0.5, 12):
        report = ju.audit.evaluate_scores(original, simulated(rng, hardness, boost), references=references)
        if report.verdict == "no_leak_detected":
            seen.add(named := "nearest to failing" in report.findings[-1])
            near = [check for check in report.checks if check.p_value <= 0.05]
            assert not named or any(
                f"{each.title}, with p = {each.p_value:.2g}." in report.findings[-1] for each in near
            )
    assert seen == {False, True}


def test_losses_of_training_with_no_randomness_are_judged_by_their_distance():
    hardness = np.random.default_rng(0).normal(2, 3, 400)
    original, exact, *references = (simulated(np.random.default_rng(1), hardness, boost) for boost in (5, 0, 0, 0))
    passed, failed = (ju.audit.evaluate_scores(original, each, references=references) for each in (exact, original))
    assert (passed.verdict, failed.verdict) == ("no_leak_detected", "leak")
    assert [check.failure for check in failed.checks if check.name == "distance_deleted"] == ["leak"]


@pytest.mark.parametrize("audit", [ju.audit.evaluate, ju.audit.evaluate_scores])
def test_every_audit_has_the_same_default_limits(audit):
    defaults = dataclasses.asdict(Settings())
    assert {"alpha", "max_drop", "max_loss_increase"} <= audit.__kwdefaults__.keys()
    assert all(defaults.get(name, value) == value for name, value in audit.__kwdefaults__.items())


PAIR = (np.ones(20), np.ones(30))
LOGITS = (np.ones((20, 3)), np.ones((30, 3)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unlearned": np.ones(20)}, "pair of arrays"),
        ({"unlearned": PAIR[::-1]}, "unlike the original's"),
        ({"unlearned": (-PAIR[0], PAIR[1])}, "negative"),
        ({"unlearned": (["a"] * 20, PAIR[1])}, "array of numbers"),
        ({"references": [PAIR]}, "its own training"),
        ({"original": LOGITS, "unlearned": LOGITS}, "Logits need labels"),
        ({"labels": (np.zeros(20, int), np.zeros(30, int))}, "leave labels out"),
        ({"original": LOGITS, "unlearned": LOGITS, "labels": (np.full(20, 3), np.zeros(30, int))}, "0 to 2"),
        ({"classes": [1]}, "classes needs logits"),
        ({"ids": [1]}, "20 forget rows but 1 ids"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(ju.InputError, match=message):
        ju.audit.evaluate_scores(**{"original": PAIR, "unlearned": PAIR} | arguments)
