"""Unlearning on Drebin beside scikit-learn's quickest cold and warm refits.

Run: python -m benchmarks.linear_drebin --data FOLDER
"""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import jaxunlearn as ju
from benchmarks.record import against, arguments, record
from jaxunlearn.experiment.timing import Timing, measure, timed

# The relative distance from the optimum that a refit must reach: the one that `Newton` guarantees here, and one that
# would do for predicting but leaves a trace of the rows in a warm start.
ACCURACIES = {"": 1e-12, " to 1e-6": 1e-6}
SOLVERS = ("newton-cg", "lbfgs", "liblinear", "newton-cholesky", "sag")
METHODS: dict[str, ju.Method] = {
    "Newton": ju.linear.Newton(),
    "stored step": ju.linear.SecondOrder("stored"),
    "corrected step": ju.linear.SecondOrder("corrected"),
    "first order": ju.linear.FirstOrder(1e-3),
}


class Peer(NamedTuple):
    start: LogisticRegression | None
    accuracy: float


def refit(data: ju.Dataset, solver: str, tol: float, start: LogisticRegression | None = None) -> LogisticRegression:
    estimator = LogisticRegression(fit_intercept=False) if start is None else copy.deepcopy(start)
    estimator.set_params(solver=solver, tol=tol, max_iter=1000, warm_start=start is not None, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(data.x, data.y)


def optimum_of(data: ju.Dataset) -> np.ndarray:
    """scikit-learn's, polished by Newton steps on a gradient in extended precision."""
    coef, x, signs = refit(data, "newton-cg", 1e-12).coef_[0].astype(np.longdouble), data.x, data.y
    wide = x.astype(np.longdouble)
    for _ in range(2):
        wrong = 1 / (1 + np.exp(signs * (wide @ coef)))
        curvature, gradient = (wrong * (1 - wrong)).astype(float), coef - wide.T @ (signs * wrong)
        hessian = LinearOperator((len(coef),) * 2, lambda v, c=curvature: x.T @ (c * (x @ v)) + v)
        coef -= cg(hessian, gradient.astype(float), rtol=1e-8)[0]
    return coef.astype(float)


def distance(coef: np.ndarray, optimum: np.ndarray) -> float:
    return float(np.linalg.norm(coef - optimum) / np.linalg.norm(optimum))


def loosest(
    data: ju.Dataset, optimum: np.ndarray, solver: str, peer: Peer, give_up: float = np.inf
) -> tuple[float, float]:
    """The seconds and the tolerance of the solver's first fit to reach the accuracy; infinite seconds if none does."""
    for tol in peer.accuracy * 10 ** -np.arange(-1 if solver == "liblinear" else 0, 6.5, 0.5):
        seconds, estimator = timed(partial(refit, data, solver, tol, peer.start))
        if distance(estimator.coef_, optimum) <= peer.accuracy:
            return seconds, float(tol)
        if seconds > give_up:
            break
    return np.inf, 0.0


def quickest(afters: list[ju.Dataset], optima: list[np.ndarray], peer: Peer) -> tuple[str, list[float]]:
    """The quickest solver on the first three requests, and a tolerance for each request, picked with hindsight."""
    totals: dict[str, float] = {}
    for solver in SOLVERS:
        give_up = min(totals.values(), default=np.inf)
        totals[solver] = sum(loosest(afters[k], optima[k], solver, peer, give_up / 2)[0] for k in range(3))
    best = min(totals, key=totals.__getitem__)
    return best, [loosest(after, optimum, best, peer)[1] for after, optimum in zip(afters, optima, strict=True)]


def compare(
    model: ju.linear.LinearModel, data: ju.Dataset, requests: list[Callable[[], ju.Request]]
) -> dict[str, dict[str, Any]]:
    afters = [request().resolve(data).after for request in requests]
    # This first read of .x keeps the cost of cutting the matrix out of scikit-learn's time.
    optima = [optimum_of(after) for after in afters]
    starts = {"cold refit": None, "warm refit": model.to_sklearn()}
    kinds = {name + to: Peer(start, accuracy) for to, accuracy in ACCURACIES.items() for name, start in starts.items()}
    peers = {name: quickest(afters, optima, peer) for name, peer in kinds.items()}
    errors: dict[str, list[float]] = {name: [] for name in [*METHODS, *peers]}

    def run(name: str, index: int) -> None:
        if name in METHODS:
            coef = ju.unlearn(model, data, requests[index](), METHODS[name]).model.coef
        else:
            coef = refit(afters[index], peers[name][0], peers[name][1][index], kinds[name].start).coef_
        errors[name].append(distance(coef, optima[index]))

    timings: dict[str, Timing] = {}
    for name in errors:
        # BLAS threads spin for a while after their work, and would slow whichever side ran next.
        time.sleep(0.5)
        timings |= measure({name: partial(run, name)}, repeats=len(requests) - 1)
    rows = {}
    for name, timing in timings.items():
        mean = statistics.mean(timing.samples)
        rows[name] = {**timing.as_json(), "mean": mean, "errors": errors[name], "solver": peers.get(name)}
        print(
            f"  {name:18} first {timing.first * 1e3:7.1f} ms, then mean {mean * 1e3:7.2f}, median "
            f"{timing.median * 1e3:7.2f}; error median {np.median(errors[name]):.1e}, worst {max(errors[name]):.1e}",
            peers[name][0] if name in peers else "",
        )
    rows["no update"] = {"errors": [distance(model.coef, optimum) for optimum in optima]}
    print(f"  no update: error median {np.median(rows['no update']['errors']):.1e}")
    return rows


def load(folder: Path, split: str) -> ju.Dataset:
    x = normalize(scipy.sparse.load_npz(folder / "drebin" / f"x_{split}.npz").astype(np.float64))
    return ju.Dataset(x, np.load(folder / "drebin" / f"y_{split}.npy"))


def main() -> None:
    parser = arguments(__doc__, "linear_drebin", data="drebin/", repeats=20)
    args = parser.parse_args()

    data, urls = load(args.data, "train"), np.load(args.data / "drebin" / "url_columns.npy")
    model = ju.linear.fit(data, intercept=False)
    inverse = measure({"inverse": lambda _: ju.linear.refresh(model, data)}, repeats=3)["inverse"]
    print(f"The inverse Hessian takes {inverse.median:.2f} s, once.")

    rng = np.random.default_rng(0)
    sizes = [100, *rng.integers(50, 151, args.repeats)]
    figures = {}
    for kind, make, pool in (("rows", ju.Request.rows, data.ids), ("columns", ju.Request.features, urls)):
        print(kind)
        figures[kind] = compare(model, data, [partial(make, rng.choice(pool, size, replace=False)) for size in sizes])

    checks = [(kind, "Newton", "cold refit", 15, 50) for kind in figures]
    checks += [(kind, "Newton", "warm refit", 7, 20) for kind in figures]
    checks += [("rows", "stored step", "cold refit to 1e-6", 200, 300)]
    targets = [
        against(
            f"{kind}: {ours} against a {peer}", figures[kind][peer]["mean"] / figures[kind][ours]["mean"], must, aim
        )
        for kind, ours, peer, must, aim in checks
    ]
    record(args.out, {"inverse": inverse.as_json(), **figures, "targets": targets})


if __name__ == "__main__":
    main()
