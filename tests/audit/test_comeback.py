import jax
import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("verdict_only")


def failed(report):
    return {check.name for check in report.checks if check.failure}


def test_rows_that_were_only_hidden_come_back_on_retain_rows(rows_case):
    # A lean towards one class covers what the weights know, and training on any rows takes it off again.
    params = jax.tree.map(np.array, rows_case.original.params)
    params["last"]["w"][:, 0] += 0.15
    report = rows_case.audit(rows_case.original.replace(params=params))
    found = report.relearning["rows"]
    assert found.after.unlearned > found.before.unlearned + 0.04
    assert found.after.references == pytest.approx(0.5, abs=0.07)
    assert "rows_relearned" in failed(report)
    assert not failed(rows_case.audit(rows_case.honest))
    assert "not asked" in rows_case.audit(rows_case.honest, internals=False).not_computed["relearning"]


def test_a_class_does_not_come_back_in_a_retrain(class_case):
    report = class_case.audit(class_case.original)
    after = report.relearning["classes"].after
    assert (after.references, "classes_relearned" in failed(report)) == (0, True)
    assert class_case.audit(class_case.honest).relearning["classes"].after.unlearned == 0
