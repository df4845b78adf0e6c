"""The default request beside the quicker refit, over the shapes of a linear problem.

Run: python -m benchmarks.linear_sweep
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

import jaxunlearn as ju
from benchmarks.generated import random_rows
from benchmarks.record import arguments, record
from benchmarks.refits import quicker_refit, race, speed_up

# Under this a refit is as good as free.
TRIVIAL_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Point:
    """
    Attributes:
        density: The share of entries that are not zero. Under 1 the matrix is sparse.
        request: A share of the rows, "row", "class" or "columns".
    """

    loss: str = "logistic"
    rows: int = 20_000
    features: int = 100
    classes: int = 2
    density: float = 1.0
    l2: float = 1.0
    request: float | str = 0.005


_SPARSE: dict[str, Any] = {"rows": 20_000, "features": 20_000, "density": 0.002}
_CHANGES: list[dict[str, Any]] = [
    {},
    {"rows": 400_000, "features": 10},
    {"rows": 5000, "features": 1000},
    {"rows": 500, "features": 3000},
    {"rows": 20_000, "features": 2000, "density": 0.01},
    _SPARSE,
    {"l2": 1e-3},
    {"l2": 1e3},
    {"request": "row"},
    {"request": 0.45},
    {"request": 0.9},
    {"request": "columns"},
]
# A ridge refit is so quick that it needs more rows to take any time.
_ROWS = {"logistic": 20_000, "squared": 100_000, "squared_hinge": 20_000}
POINTS = [
    *(Point(loss, **{"rows": rows} | change) for loss, rows in _ROWS.items() for change in _CHANGES),
    *(Point(rows=200_000, request=request) for request in (0.005, 0.6, 0.9)),
    *(Point(classes=10, request=request) for request in (0.005, 0.45, "class", "columns")),
    Point(classes=10, l2=1e-3),
    Point(classes=5, **_SPARSE),
    Point(rows=5000, features=300, classes=50),
    Point(rows=5000, features=300, classes=50, request="class"),
    Point("squared_hinge", classes=10),
    Point("squared_hinge", classes=10, request="class"),
]


def problem(point: Point) -> ju.Dataset:
    """Rows of about unit length, in columns of unequal scale that are correlated if they are dense."""
    rng, shape = np.random.default_rng(0), (point.rows, point.features)
    scales = np.geomspace(0.3, 3, point.features) / (2 * point.features * point.density) ** 0.5
    x: Any
    if point.density < 1:
        x = scipy.sparse.random_array(shape, density=point.density, rng=rng).multiply(scales).tocsr()
    else:
        x = (rng.standard_normal(shape) + rng.standard_normal((point.rows, 1)) / 2) * scales
    z = x @ rng.standard_normal((point.features, point.classes))
    z = 3 * (z - z.mean(axis=0)) / z.std() + rng.gumbel(size=z.shape)
    return ju.Dataset(x, z[:, 0] if point.loss == "squared" else z.argmax(axis=1))


def request_of(point: Point, data: ju.Dataset) -> ju.Request:
    if point.request == "class":
        return ju.Request.classes([0])
    if point.request == "columns":
        return ju.Request.features(range(0, point.features, 10))
    return random_rows(data, 1 if point.request == "row" else round(float(point.request) * point.rows), seed=0)


def main() -> None:
    parser = arguments(__doc__, "linear_sweep", repeats=3)
    parser.add_argument("--points", type=int, nargs="+", default=range(len(POINTS)), help="by their positions")
    args, points = parser.parse_args(), []
    for index in args.points:
        data, point = problem(POINTS[index]), POINTS[index]
        settings = {"loss": point.loss, "l2": point.l2, "penalize_intercept": point.loss == "squared_hinge"}
        figures = race(data, request_of(point, data), args.repeats, **settings)
        trivial = quicker_refit(figures) < TRIVIAL_SECONDS
        points.append(
            {**dataclasses.asdict(point), "figures": figures, "speed_up": speed_up(figures), "trivial": trivial}
        )
        times = {name: round(each["median"], 3) for name, each in figures.items() if isinstance(each, dict)}
        print(index, *dataclasses.astuple(point), f"{speed_up(figures):.2f}x", times, flush=True)
    record(args.out, {"points": points}, "scikit-learn")


if __name__ == "__main__":
    main()
