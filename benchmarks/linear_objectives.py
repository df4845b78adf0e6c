"""A request beside the quicker refit, for class weights, least squares and the log links.

Run: python -m benchmarks.linear_objectives
"""

from typing import Any

import numpy as np
import scipy.sparse

import jaxunlearn as ju
from benchmarks.generated import random_rows
from benchmarks.record import arguments, positive, record
from benchmarks.refits import race, speed_up

OBJECTIVES: dict[str, dict[str, Any]] = {
    "LogisticRegression, balanced": {"loss": "logistic", "class_weight": "balanced"},
    "LinearSVC, balanced": {"loss": "squared_hinge", "class_weight": "balanced", "penalize_intercept": True},
    "RidgeClassifier, balanced": {"loss": "squared_signs", "class_weight": "balanced"},
    "LinearRegression": {"loss": "squared", "l2": 0.0},
    "PoissonRegressor": {"loss": "poisson", "l2": 1e-3},
    "GammaRegressor": {"loss": "gamma", "l2": 1e-3},
}
SHAPES = ("dense", "one-hot")
_FEATURES, _LEVELS = 100, (2, 3, 5, 10, 20, 40, 80, 140)
_FORGOTTEN = 10


def problem(shape: str, loss: str, rows: int) -> ju.Dataset:
    """Correlated numbers, or whole one-hot blocks whose categories follow Zipf's law."""
    rng = np.random.default_rng(0)
    x: Any
    if shape == "dense":
        x = rng.standard_normal((rows, _FEATURES)) + rng.standard_normal((rows, 1)) / 2
    else:
        chances = [1 / np.arange(1, levels + 1) for levels in _LEVELS]
        codes = [rng.choice(len(each), rows, p=each / each.sum()) for each in chances]
        blocks = [scipy.sparse.eye_array(levels, format="csr")[own] for levels, own in zip(_LEVELS, codes, strict=True)]
        x = scipy.sparse.hstack(blocks, "csr")
    z = x @ rng.standard_normal(x.shape[1])
    z = (z - z.mean()) / z.std()
    targets = {
        "squared": z + rng.standard_normal(rows),
        "poisson": rng.poisson(np.exp(z / 2)),
        "gamma": rng.gamma(2.0, np.exp(z / 2)),
    }
    return ju.Dataset(x, targets.get(loss, (2 * z + rng.logistic(size=rows) > 3).astype(int)))


def main() -> None:
    parser = arguments(__doc__, "linear_objectives", repeats=3)
    parser.add_argument("--rows", type=positive, default=200_000)
    parser.add_argument("--objectives", type=positive, default=len(OBJECTIVES), help="how many of them to run")
    args, points = parser.parse_args(), []
    for name, settings in list(OBJECTIVES.items())[: args.objectives]:
        for shape in SHAPES:
            data = problem(shape, settings["loss"], args.rows)
            figures = race(data, random_rows(data, _FORGOTTEN, seed=0), args.repeats, **settings)
            about = {"objective": name, "shape": shape, "features": data.x.shape[1]}
            points.append(about | {"figures": figures, "speed_up": speed_up(figures)})
            times = {key: round(each["median"], 3) for key, each in figures.items() if isinstance(each, dict)}
            print(name, shape, f"{speed_up(figures):.2f}x", times, flush=True)
    record(args.out, {"rows": args.rows, "forgotten": _FORGOTTEN, "points": points}, "scikit-learn")


if __name__ == "__main__":
    main()
