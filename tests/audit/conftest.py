from types import SimpleNamespace

import numpy as np
import optax
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.settings import Settings
from tests.audit.browser import browser, visit  # noqa: F401
from tests.audit.shortcuts import quick_reports, verdict_only  # noqa: F401
from tests.networks import images, plain_mlp

OVERFITS = ju.Recipe(plain_mlp, optax.adam(1e-2), epochs=40, batch_size=100)


def _case(request, noise):
    data, holdout = ju.Dataset(*images(600, noise=noise)), ju.Dataset(*images(1000, seed=1, noise=noise))
    case = SimpleNamespace(data=data, holdout=holdout, request=request, recipe=OVERFITS)
    case.original = ju.train(OVERFITS, data)
    case.references = ju.audit.references(OVERFITS, data, request, count=8)
    case.honest = ju.unlearn(case.original, data, request, ju.Retrain(OVERFITS))

    auditor = Auditor(case.original, data, request, holdout, case.references, Settings())

    def audit(unlearned, **options):
        if not options:
            return auditor.report(unlearned)  # which looks inside the original and the references only once
        options = {"holdout": holdout, "references": case.references} | options
        return ju.audit.evaluate(case.original, unlearned, data, request, **options)

    case.audit = audit
    return case


@pytest.fixture(scope="session")
def rows_case():
    """A network that has memorised its noisy rows is to forget 120 of them."""
    return _case(ju.Request.rows(range(120)), noise=4.0)


@pytest.fixture(scope="session")
def class_case():
    return _case(ju.Request.classes([2]), noise=1.5)


@pytest.fixture(scope="session")
def table():
    """Rows for linear models, of the one shape that their solver is then compiled for."""
    x, y = images(500, noise=3.0)
    return ju.Dataset(x[:200].reshape(200, -1), np.array(list("abcd"))[y[:200]])
