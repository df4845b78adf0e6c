"""A linear model's influence scores beside real leave-one-out refits by scikit-learn.

Run: python -m benchmarks.influence_refits
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.sparse
from scipy.stats import spearmanr
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize, scale

import jaxunlearn as ju
from benchmarks.record import arguments, positive, record
from jaxunlearn.experiment.timing import timed

Table = tuple[Any, np.ndarray]
ROWS_A_SUBJECT = 10


def bundled(load: Callable[..., Table]) -> Table:
    x, y = load(return_X_y=True)
    return scale(x), y


def words() -> Table:
    rng = np.random.default_rng(0)
    x = normalize(scipy.sparse.random_array((4000, 20_000), density=0.002, rng=rng).tocsr())
    return x, (x @ rng.normal(size=x.shape[1]) + 0.3 * rng.logistic(size=x.shape[0]) > 0).astype(int)


def logistic(solver: str) -> Callable[[], Any]:
    return partial(LogisticRegression, solver=solver, tol=1e-10, warm_start=True)


CASES: dict[str, tuple[Callable[[], Table], Callable[[], Any], Literal["row", "subject"]]] = {
    "Ridge on diabetes": (partial(bundled, datasets.load_diabetes), Ridge, "row"),
    "Logistic on breast cancer": (partial(bundled, datasets.load_breast_cancer), logistic("newton-cholesky"), "row"),
    "Softmax on digits": (partial(bundled, datasets.load_digits), logistic("newton-cg"), "row"),
    "The same, ten rows a subject": (partial(bundled, datasets.load_digits), logistic("newton-cg"), "subject"),
    "Logistic on generated sparse rows": (words, logistic("newton-cg"), "row"),
}


def case(name: str, refits: int) -> dict[str, Any]:
    table, unfitted, by = CASES[name]
    (x, y), estimator, rng = table(), unfitted(), np.random.default_rng(0)
    train, rest = np.split(rng.permutation(len(y)), [len(y) * 2 // 3])
    data = ju.Dataset(x[train], y[train], subjects=np.arange(len(train)) // ROWS_A_SUBJECT)

    def loss_of(rows: np.ndarray) -> float:
        estimator.fit(x[rows], y[rows])
        if isinstance(estimator, Ridge):
            return np.mean((estimator.predict(x[rest]) - y[rest]) ** 2) / 2
        return log_loss(y[rest], estimator.predict_proba(x[rest]))

    whole = loss_of(train)
    score = partial(ju.influence, ju.linear.from_sklearn(estimator, data), data, ju.Dataset(x[rest], y[rest]), by=by)
    score()
    seconds, effect = timed(score)
    keys, chosen = data.ids if by == "row" else data.subjects, rng.permutation(len(effect.ids))[:refits]
    spent, true = timed(lambda: [whole - loss_of(train[keys != key]) for key in effect.ids[chosen]])
    return {
        "name": name,
        "shape": [len(train), x.shape[1]],
        "estimate": effect.estimate,
        "scores": len(effect.ids),
        "seconds": seconds,
        "refits": len(chosen),
        "seconds_a_refit": spent / len(chosen),
        "rank_correlation": spearmanr(effect.scores[chosen], true).statistic,
    }


def main() -> None:
    parser = arguments(__doc__, "influence_refits")
    parser.add_argument("--refits", type=positive, default=200, help="for each case, of rows drawn at random")
    args = parser.parse_args()
    cases = [case(name, args.refits) for name in CASES]
    print(*cases, sep="\n")
    record(args.out, {"cases": cases})


if __name__ == "__main__":
    main()
