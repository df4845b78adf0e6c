"""Independent answers: scikit-learn's solvers, and a dense Newton method in NumPy for the squared hinge.

Problems of 8 columns and at most 256 rows share their compiled kernels, so keep to that shape where it will do.
"""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

import jaxunlearn as ju
from jaxunlearn.core.data.batches import dense


def problem(loss="logistic", classes=2, rows=200, columns=8, *, seed=0, unscaled=False):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.7)
    scores = x @ rng.normal(size=(columns, classes)) + rng.normal(size=(rows, classes))
    y = scores[:, 0] + 3 if loss == "squared" else scores.argmax(axis=1)
    if unscaled:
        x = x * np.logspace(-2, 4, columns)
        x[:, 3] += 1990
    return x, y


def refit(data, loss="logistic", l2=1.0, intercept=True):
    """Coefficients and intercepts side by side, one row an output."""
    x, y = dense(data.x), data.y
    if loss == "squared_hinge":
        labels = np.unique(y)
        positives = labels[1:] if len(labels) == 2 else labels
        return np.array([_svm(x, np.where(y == label, 1, -1), data.weights, l2, intercept) for label in positives])
    if loss == "squared":
        estimator = Ridge(alpha=l2, fit_intercept=intercept, solver="svd")
    else:
        estimator = LogisticRegression(
            C=1 / l2, fit_intercept=intercept, solver="newton-cholesky", tol=1e-13, max_iter=500
        )
    # Centring only moves a free intercept, and lets scikit-learn converge on features far from zero.
    mean = x.mean(axis=0) * intercept
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(x - mean, y, sample_weight=data.weights)
    return side_by_side(estimator.coef_, estimator.intercept_ - estimator.coef_ @ mean)


def _svm(x, signs, weights, l2, intercept):
    x = np.column_stack([x, np.full(len(x), float(intercept))])
    weights = np.ones(len(x)) if weights is None else weights
    penalty = np.append(np.full(x.shape[1] - 1, l2), 0.0 if intercept else 1.0)

    def value(w):
        return weights @ np.maximum(1 - signs * (x @ w), 0) ** 2 + penalty @ w**2 / 2

    w = np.zeros(x.shape[1])
    for _ in range(200):
        active = signs * (x @ w) < 1
        weighted = 2 * x[active].T * weights[active]
        target = np.linalg.solve(weighted @ x[active] + np.diag(penalty), weighted @ signs[active])
        if np.array_equal(active, signs * (x @ target) < 1):
            return target
        w = min((w + (target - w) / 2**k for k in range(30)), key=value)
    raise AssertionError("the oracle did not converge")


def side_by_side(coef, intercept):
    coef = np.atleast_2d(coef)
    return np.column_stack([coef, np.resize(intercept, len(coef))])


def error(model, expected):
    return np.linalg.norm(side_by_side(model.coef, model.intercept) - expected) / np.linalg.norm(expected)


def request_of(kind, data, rng):
    ids = rng.choice(data.ids, 4, replace=False)
    donors = data[rng.choice(len(data), 4, replace=False)]
    if kind == "combined":
        return ju.Request.combine(request_of(part, data, rng) for part in ("subjects", "features", "values", "labels"))
    return {
        "rows": lambda: ju.Request.rows(ids),
        "subjects": lambda: ju.Request.subjects([rng.choice(data.subjects)]),
        "classes": lambda: ju.Request.classes([data.y[0]]),
        "features": lambda: ju.Request.features([rng.choice(np.flatnonzero(dense(data.x).any(axis=0)))]),
        "values": lambda: ju.Request.corrections(ids, x=donors.x * 1.5),
        "labels": lambda: ju.Request.corrections(ids, y=donors.y),
    }[kind]()
