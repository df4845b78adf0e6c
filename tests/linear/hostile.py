"""Badly conditioned problems for class weights, log links and models without a penalty, with their decimal optima."""

import decimal
from typing import NamedTuple

import numpy as np

import jaxunlearn as ju
from benchmarks import linear_hostile
from benchmarks.decimal_newton import DIGITS, Objective, exactly
from jaxunlearn.core.data.batches import dense
from tests.linear.oracles import side_by_side

PENALISED = [("poisson", 0), ("gamma", 0), ("squared_signs", 3), ("logistic", 2), ("logistic", 3), ("squared_hinge", 3)]
UNPENALISED = [("squared", 0), ("squared", 0), ("squared_signs", 3), ("poisson", 0), ("gamma", 0), ("logistic", 2)]


class Found(NamedTuple):
    tolerance: float
    distance: float
    verified: bool | None


def penalised(seed):
    rng, (loss, classes) = np.random.default_rng([seed, 1]), PENALISED[seed % 6]
    data, settings, _, _ = linear_hostile.case(seed)
    settings |= {"loss": loss, "class_weight": ["balanced", {0: 1e3, 1: 0.01}][seed // 6 % 2] if classes else None}
    return _case(dense(data.x), data.weights, settings, classes, rng)


def unpenalised(seed):
    """Columns of few bits, so that those which are combinations of others are so exactly."""
    rng, (loss, classes) = np.random.default_rng([seed, 2]), UNPENALISED[seed % 6]
    rows = int(rng.choice([6, 40, 120] if loss == "squared" else [120, 200]))
    x = np.round(rng.normal(size=(rows, 8)) * 256) * 2.0 ** (rng.integers(-18, 3, 8) if rng.random() < 0.6 else -8)
    if rng.random() < 0.6:
        x[:, :3] = np.eye(3)[rng.integers(3, size=rows)]
    for column in rng.choice(range(3, 8), rng.integers(0, 4), replace=False):
        own, first, second, offset = *x[:, [column, column - 1, column - 2]].T, 2.0 ** rng.integers(5, 25)
        choices = own + offset, np.full(rows, offset), first, 3 * first - second, own * (np.arange(rows) < 2)
        x[:, column] = choices[rng.integers(5)] if rng.random() < 0.9 else first + own * 2.0**-12
    weights = 10 ** rng.uniform(-1, 1, rows) if rng.random() < 0.3 else None
    return _case(x, weights, {"loss": loss, "l2": 0.0, "intercept": bool(rng.random() < 0.8)}, classes, rng)


def _case(x, weights, settings, classes, rng):
    plain = np.clip((x - np.median(x, axis=0)) / (x.std(axis=0) + 1e-12 * np.abs(x).max(axis=0) + 1e-300), -3, 3)
    scores = plain @ rng.normal(size=(8, classes or 1)) / 3 + rng.normal(size=(len(x), classes or 1))
    mean, y = np.exp(scores[:, 0]) * 10.0 ** rng.choice([0, 0, 3, 9]), scores.argmax(axis=1)
    if classes:
        y[-2 * classes :] = np.arange(2 * classes) % classes
    else:
        y = rng.poisson(mean) if settings["loss"] == "poisson" else mean * 10.0 ** rng.choice([0, -9])
    new = ju.Dataset(x[-2:] * 2, y[-2:], ids=[900, 901], weights=None if weights is None else weights[-2:])
    requests = [
        ju.Request.rows([0, 1]),
        ju.Request.features(rng.choice(8, 2, replace=False)),
        ju.Request.corrections([0, 1], x=x[-2:]),
        ju.Request.additions(new),
        ju.Request.classes([1]) if classes > 2 else ju.Request.corrections([0, 1], y=y[-2:]),
    ]
    return ju.Dataset(x, y, weights=weights), settings, requests[rng.integers(5)]


def trial(data, settings, request):
    """None if nothing was claimed."""
    try:
        model = ju.linear.fit(data, **settings)
        result = ju.unlearn(model, data, request, throw=False)
    except ju.SolverError:
        return None
    if result.guarantee.kind != "exact":
        return None
    after, loss, width = result.data, settings["loss"], 8 + settings["intercept"]
    theta = side_by_side(result.model.coef, result.model.intercept)[:, :width]
    weights = np.ones(len(after)) if after.weights is None else after.weights
    # A penalty this faint only chooses among the weights that tie.
    l2 = settings["l2"] * (weights.sum() if loss in ("poisson", "gamma") else 1) or 1e-42
    penalty = np.array([l2] * 8 + [l2 * settings.get("penalize_intercept", False)])[:width]
    x = np.column_stack([dense(after.x), np.ones(len(after))])[:, :width]
    with decimal.localcontext(DIGITS):
        weights = _weighed(loss, after.y, weights, settings.get("class_weight"))
        optimum = Objective(loss, x, after.y, weights, penalty).optimum(theta)
        distance, size = (np.linalg.norm(each.astype(float)) for each in (exactly(theta) - optimum, optimum))
    verified = model.verify(result.model, request.resolve(data), None).holds
    return Found(result.guarantee.tolerance, distance / size, verified)


def _weighed(loss, y, weights, class_weight):
    if class_weight is None:
        return weights
    member = y[:, None] == (labels := np.unique(y))
    totals = member.sum(axis=0) if loss == "squared_signs" else weights @ member
    factors = totals.mean() / totals if class_weight == "balanced" else [class_weight.get(k, 1) for k in labels]
    if loss == "squared_hinge" and len(labels) > 2:
        return weights[:, None] * np.where(member, factors, 1)
    return weights * (member @ factors)
