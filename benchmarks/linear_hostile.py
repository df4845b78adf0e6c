"""Is "exact" true on badly conditioned linear problems, and can an erased row be read back from the weights?

Run: python -m benchmarks.linear_hostile
"""

import decimal
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import jaxunlearn as ju
from benchmarks.decimal_newton import DIGITS, Objective, exactly
from benchmarks.record import arguments, positive, record
from jaxunlearn.core.data.batches import dense

MODELS = (("logistic", 2), ("logistic", 3), ("squared", 1), ("squared", 2), ("squared_hinge", 2), ("squared_hinge", 3))
REQUESTS = ("row", "row", "row", "subjects", "classes", "features", "values", "labels")
COLUMNS = 8
# A row counts as recovered if the gradient is within this angle of it, in radians.
RECOVERED = 0.1


class Case(NamedTuple):
    data: ju.Dataset
    settings: dict[str, Any]
    request: ju.Request
    kind: str


def case(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    (loss, classes), kind = MODELS[seed % len(MODELS)], str(rng.choice(REQUESTS))
    rows = int(rng.choice([12, 40, 120]))
    x = rng.normal(size=(rows, COLUMNS))
    scores = x @ rng.normal(size=(COLUMNS, classes)) + rng.choice([0, 1, 3]) * rng.normal(size=(rows, classes))
    if loss == "squared":
        y = (scores * 10.0 ** rng.integers(-3, 7) + rng.choice([0, 0, 1e6])).squeeze()
    else:
        y = scores.argmax(axis=1)
        y[-2 * classes :] = np.arange(2 * classes) % classes
    if rng.random() < 0.6:
        x *= 10 ** rng.uniform(-6, 6, COLUMNS)
    for column in rng.choice(COLUMNS, rng.integers(0, 5), replace=False):
        x[:, column] = _awkward(x, column, rng)

    weights = 10 ** rng.uniform(-2, 2, rows) if rng.random() < 0.25 else None
    subjects = np.arange(rows) // 3
    data = ju.Dataset(scipy.sparse.csr_array(x) if rng.random() < 0.25 else x, y, subjects=subjects, weights=weights)
    intercept = rng.choice(["free", "free", "penalised", "none"])
    settings = {"loss": loss, "l2": 10 ** rng.uniform(-8, 8) if rng.random() < 0.7 else 1.0}
    settings |= {"intercept": bool(intercept != "none"), "penalize_intercept": bool(intercept == "penalised")}
    kind = "subjects" if kind == "classes" and (loss == "squared" or classes == 2) else kind
    request = {
        "row": lambda: ju.Request.rows([0]),
        "subjects": lambda: ju.Request.subjects([0, 1]),
        "classes": lambda: ju.Request.classes([rng.integers(classes)]),
        "features": lambda: ju.Request.features(rng.choice(COLUMNS, 2, replace=False)),
        "values": lambda: ju.Request.corrections([0, 1], x=x[-2:]),
        "labels": lambda: ju.Request.corrections([0, 1], y=y[-2:]),
    }[kind]()
    return Case(data, settings, request, kind)


def _awkward(x: np.ndarray, column: int, rng: np.random.Generator) -> np.ndarray:
    own, first, second = x[:, column], x[:, column - 1], x[:, column - 2]
    offset, in_first_row = rng.choice([-1, 1]) * 1.7 * 10.0 ** rng.integers(3, 10), np.arange(len(x)) == 0
    choices = (
        own + offset,
        np.full(len(x), offset),
        offset + 85_000 * in_first_row,
        own * in_first_row,
        own * np.where(in_first_row, 1e6, 1),
        first,
        first + second,
        first * (1 + 10.0 ** rng.integers(-14, -3) * rng.normal(size=len(x))),
    )
    return choices[rng.integers(len(choices))]


def trial(seed: int) -> dict[str, Any]:
    data, settings, request, kind = case(seed)
    found: dict[str, Any] = {"seed": seed, "solved": False}
    try:
        model = ju.linear.fit(data, **settings)
        result = ju.unlearn(model, data, request, throw=False)
    except ju.SolverError:
        return found
    if result.guarantee.kind != "exact":
        return found
    with decimal.localcontext(DIGITS):
        after, theta = result.data, _weights(result.model)
        penalty = [settings["l2"]] * COLUMNS + [settings["l2"] * settings["penalize_intercept"]] * settings["intercept"]
        weights = np.ones(len(after)) if after.weights is None else after.weights
        objective = Objective(settings["loss"], _rows(after, theta), after.y, weights, np.array(penalty))
        optimum = objective.optimum(theta)
        distance, size = (np.linalg.norm(each.astype(float)) for each in (exactly(theta) - optimum, optimum))
        found |= {"solved": True, "claim": result.guarantee.tolerance, "error": distance / size if distance else 0.0}
        unused = ~dense(after.x).any(axis=0)
        found["trace"] = bool(np.atleast_2d(result.model.coef)[:, unused].any())
        if kind == "row":
            models = {"original": model, "unlearned": result.model, "refit": ju.linear.fit(after, **settings)}
            found["angles"] = {
                name: _angle(objective, _weights(each), _rows(data, theta)) for name, each in models.items()
            }
    return found


def _weights(model: ju.linear.LinearModel) -> np.ndarray:
    coef = np.atleast_2d(model.coef)
    return coef if model.intercept_l2 is None else np.column_stack([coef, np.atleast_1d(model.intercept)])


def _rows(data: ju.Dataset, theta: np.ndarray) -> np.ndarray:
    return np.column_stack([dense(data.x), np.ones(len(data))])[:, : theta.shape[1]]


def _angle(objective: Objective, theta: np.ndarray, rows: np.ndarray) -> float:
    """Between the erased row, which is the first, and the nearest of the outputs' gradients on the remaining rows.

    The columns are centred and scaled first. Otherwise one that is large would put any vector beside every row.
    """
    vectors, centre = np.vstack([exactly(rows[:1]), objective.gradient(exactly(theta))]), np.median(rows, axis=0)
    if rows.shape[1] > COLUMNS:
        vectors[:, :-1] -= vectors[:, -1:] * exactly(centre[:-1])
        rows = rows - np.append(centre[:-1], 0)
    scales = np.median(np.abs(rows), axis=0)
    row, *gradients = vectors.astype(float)[:, scales > 0] / scales[scales > 0]
    # An outlier is capped, since it alone would be most of the row's length.
    caps = np.maximum(np.abs(row) / 3, 1)
    row, gradients = row / caps, [gradient / caps for gradient in gradients if gradient.any()]
    cosines = [abs(row @ each) / np.linalg.norm(row) / math.hypot(*each) for each in gradients]
    return math.acos(min(max(cosines, default=0.0), 1.0))


def summary(trials: list[dict[str, Any]]) -> dict[str, Any]:
    solved = [each for each in trials if each["solved"]]
    angles = [each["angles"] for each in solved if "angles" in each]
    return {
        "problems": len(trials),
        "unsolved": [each["seed"] for each in trials if not each["solved"]],
        "false_exact": [each["seed"] for each in solved if not each["error"] <= each["claim"]],
        "traces": [each["seed"] for each in solved if each["trace"]],
        "median_error": float(np.median([each["error"] for each in solved])),
        "worst_error": max(each["error"] for each in solved),
        "worst_share_of_claim": max(each["error"] / each["claim"] for each in solved),
        "attacked": len(angles),
        "recovered": {name: sum(each[name] < RECOVERED for each in angles) for name in angles[0]},
        "median_angle": {name: float(np.median([each[name] for each in angles])) for name in angles[0]},
    }


def main() -> None:
    parser = arguments(__doc__, "linear_hostile")
    parser.add_argument("--problems", type=positive, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    figures = summary([trial(seed) for seed in range(args.first_seed, args.first_seed + args.problems)])
    print(figures)
    record(args.out, figures)


if __name__ == "__main__":
    main()
