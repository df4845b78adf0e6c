"""Forget one person from an exact head, beside a refit on cached features and beside the whole fit.

With --data, the rows are BANKING77's texts and the encoder is all-MiniLM-L6-v2. Without, they are generated embeddings.
"""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import blas, cho_factor, cho_solve

import jaxunlearn as ju
from benchmarks import banking77
from benchmarks.record import against, arguments, peak_bytes, positive, record
from jaxunlearn.core.data import batches
from jaxunlearn.curvature.random_features import RandomFeatures
from jaxunlearn.curvature.ridge import LARGEST, product
from jaxunlearn.experiment.timing import measure, timed

ROWS_EACH, CLASSES, WIDTH = 7, 77, 384


def main() -> None:
    parser = arguments(__doc__, "pretrained_heads", repeats=3)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds banking77/")
    parser.add_argument("--rows", type=positive, default=100_000, help="to generate")
    parser.add_argument("--features", type=positive, default=4096)
    parser.add_argument("--requests", type=int, default=0, help="mixed ones, in a row")
    options = parser.parse_args()
    encoder, x, y, test_x, test_y = _generated(options.rows) if options.data is None else _real(options.data)
    people = np.random.default_rng(0).permutation(len(y)) // ROWS_EACH
    data = ju.Dataset(x, y, subjects=people)

    def fit(rows: ju.Dataset) -> Any:
        return ju.pretrained.fit(encoder, rows, features=options.features)

    fit_seconds, model = timed(lambda: fit(data))
    requests = measure({"": lambda at: ju.unlearn(model, data, ju.Request.subjects([at]))}, repeats=20)[""]
    figures = {"rows": len(y), "features": options.features, "fit_seconds": fit_seconds, "peak_bytes": peak_bytes()}
    figures |= {"request": requests.as_json(), "accuracy": float(np.mean(model.predict(test_x) == test_y))}
    refit = _refit(requests.value.model, options.repeats)
    figures |= {"refit": refit.as_json(), "speed_up": refit.typical / requests.median}
    against("A request against a refit on cached features", figures["speed_up"], 10, 50)

    def gap(result: ju.Result) -> float:
        return float(np.abs(result.model.logits(test_x) - fit(result.data).logits(test_x)).max())

    figures["gap"] = gap(requests.value)
    if options.requests:
        seconds, last = _mixed(model, data, x, y, options.requests)
        figures["mixed"] = {"requests": len(seconds), "mean_seconds": np.mean(seconds), "slowest": max(seconds)}
        figures["mixed"] |= {"rows": len(last.data), "gap": gap(last), "guarantee": str(last.guarantee)}
    if options.data is not None:
        figures["logistic"] = _logistic(ju.Dataset(model.cache.rows.x, y, subjects=people))
    print(figures)
    record(options.out, figures, "scipy")


def _real(folder: Path) -> tuple[Any, ...]:
    (x, y), (test_x, test_y) = banking77.read(folder, "train"), banking77.read(folder, "test")
    return ju.pretrained.load(banking77.MINI_LM), np.array(x, object), y, test_x, test_y


def _generated(rows: int) -> tuple[Any, ...]:
    random = np.random.default_rng(0)
    y = np.arange(rows + 1000) % CLASSES
    x = random.standard_normal((len(y), WIDTH), np.float32)
    x += 0.3 * random.standard_normal((CLASSES, WIDTH), np.float32)[y]
    return np.asarray, x[:rows], y[:rows], x[rows:], y[rows:]


def _refit(model: Any, repeats: int) -> Any:
    """The quickest that a user could do with even the random features kept: their Gram matrix and a Cholesky solve."""
    rows, features = model.cache.rows, RandomFeatures(model.state["directions"], model.state["phases"])
    kept = [features(batch, float(model.state["spread"])) / LARGEST for _, batch in rows.chunks(2048)]
    targets, width = (rows.y[:, None] == model.classes).astype(float), kept[0].shape[1]

    def solve(_: int) -> np.ndarray:
        gram, moments = np.asfortranarray(np.eye(width) * model.cache.solver.penalty / LARGEST**2), 0
        for span, chunk in zip(batches.spans(len(rows), 2048), kept, strict=True):
            gram = blas.dsyrk(1.0, chunk.T, beta=1.0, c=gram, overwrite_c=True)
            moments += product(chunk.T, targets[span])
        return cho_solve(cho_factor(gram, overwrite_a=True, check_finite=False), moments, check_finite=False)

    return measure({"": solve}, repeats=repeats)[""]


def _logistic(embeddings: ju.Dataset) -> dict[str, Any]:
    seconds, model = timed(lambda: ju.pretrained.fit(np.asarray, embeddings, head="logistic"))
    requests = measure({"": lambda at: ju.unlearn(model, embeddings, ju.Request.subjects([at]))}, repeats=3)[""]
    return {"fit_seconds": seconds, "request": requests.as_json()}


def _mixed(model: Any, data: ju.Dataset, x: np.ndarray, y: np.ndarray, count: int) -> tuple[list[float], ju.Result]:
    """People, rows, new labels, new inputs and additions in turn, and now and then a class."""
    random, seconds = np.random.default_rng(1), []
    for number in range(count):
        ids, other = random.choice(data.ids, 2, replace=False), random.integers(len(y), size=3)
        new_ids = len(y) + 3 * number + np.arange(3)
        kinds = [
            ju.Request.subjects([random.choice(data.subjects)]),
            ju.Request.rows(ids),
            ju.Request.corrections(ids, y=random.choice(data.y, 2)),
            ju.Request.corrections(ids, x=x[other[:2]]),
            ju.Request.additions(ju.Dataset(x[other], y[other], ids=new_ids, subjects=new_ids), allow_new=True),
        ]
        request = ju.Request.classes([random.choice(data.y)]) if number % 200 == 100 else kinds[number % len(kinds)]
        result = ju.unlearn(model, data, request)
        model, data = result.model, result.data
        seconds.append(result.seconds)
    return seconds, result


if __name__ == "__main__":
    main()
