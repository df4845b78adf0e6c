"""Sharded scikit-learn estimators: whether requests are exact, what sharding costs in quality, and what it saves.

A request erases one row. It is timed beside one model's refit and the ensemble's fresh fit. One model is also given
just the request's time, in two ways: with fewer trees, and with as few rows as a shard has.

Run: python -m benchmarks.sisa_estimators --data FOLDER
Without --data, it runs on generated rows alone. With --resume, it keeps the seeds that the result file has.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from sklearn.svm import LinearSVC

import jaxunlearn as ju
from benchmarks import banking77
from benchmarks.record import arguments, positive, record
from jaxunlearn.experiment.timing import measure, timed

SHARDS = 5
_ADULT = "age work weight education years marriage job relation race sex gain loss hours country income"


class Task(NamedTuple):
    title: str
    read: Callable[[Any], tuple[Any, np.ndarray]]
    build: Callable[[int], Any]


def adult(folder: Path, target: str) -> tuple[Any, np.ndarray]:
    frame = pd.read_csv(folder / "adult" / "adult.data", names=_ADULT.split(), skipinitialspace=True, na_values="?")
    y = np.array(frame.pop(target).tolist())
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")), y


def messages(folder: Path) -> tuple[Any, np.ndarray]:
    texts, labels = banking77.read(folder, "train")
    return pd.Series(texts), labels


def forest(seed: int) -> Any:
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer((codes, make_column_selector(dtype_include="category")), remainder="passthrough")
    return make_pipeline(columns, ensemble.RandomForestClassifier(random_state=seed))


TASKS = {
    "boosting": Task(
        "Adult, histogram gradient boosting",
        lambda args: adult(args.data, "income"),
        lambda seed: ensemble.HistGradientBoostingClassifier(random_state=seed),
    ),
    "forest": Task("Adult, random forest", lambda args: adult(args.data, "income"), forest),
    "regression": Task(
        "Adult's ages, boosted regression",
        lambda args: adult(args.data, "age"),
        lambda seed: ensemble.HistGradientBoostingRegressor(random_state=seed),
    ),
    "texts": Task(
        "BANKING77, TF-IDF and a linear SVM",
        lambda args: messages(args.data),
        lambda seed: make_pipeline(TfidfVectorizer(), LinearSVC(random_state=seed)),
    ),
    "generated": Task(
        "Generated, histogram gradient boosting",
        lambda args: datasets.make_classification(
            args.rows, 30, n_informative=15, n_clusters_per_class=8, random_state=0
        ),
        lambda seed: ensemble.HistGradientBoostingClassifier(random_state=seed),
    ),
}


def taken(x: Any, rows: np.ndarray) -> Any:
    if isinstance(x, pd.Series):
        return x.iloc[rows].tolist()
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame) else x[rows]


def with_fewer_trees(estimator: Any, fitted: Any, share: float) -> Any | None:
    """Boosting makes up for them with a higher rate."""
    if isinstance(fitted, ensemble.HistGradientBoostingClassifier | ensemble.HistGradientBoostingRegressor):
        rounds = max(1, int(share * fitted.n_iter_))
        rate = min(0.5, fitted.learning_rate * fitted.n_iter_ / rounds)
        return clone(estimator).set_params(max_iter=rounds, learning_rate=rate, early_stopping=False)
    if isinstance(fitted[-1], ensemble.RandomForestClassifier):
        return clone(estimator).set_params(randomforestclassifier__n_estimators=max(1, int(share * len(fitted[-1]))))
    return None


def run(task: Task, x: Any, y: np.ndarray, seed: int, repeats: int) -> dict[str, Any]:
    rng, estimator = np.random.default_rng(seed), task.build(seed)
    test, train = np.split(rng.permutation(len(y)), [len(y) // 5])
    x_train, y_train, x_test = taken(x, train), y[train], taken(x, test)

    def score(model: Any) -> float:
        """Accuracy, or R²."""
        predicted = model.predict(x_test)
        if is_classifier(estimator):
            return float(np.mean(predicted == y[test]))
        return float(1 - np.mean((predicted - y[test]) ** 2) / y[test].var())

    data = ju.Dataset(x_train, y_train)
    model, erased = ju.sisa.fit(estimator, data, shards=SHARDS, seed=seed), rng.permutation(len(train))
    sharded = score(model)

    def request(index: int) -> None:
        nonlocal model, data
        result = ju.unlearn(model, data, ju.Request.rows([erased[index]]))
        model, data = result.model, result.data

    timings = measure({"request": request, "one": lambda _: clone(estimator).fit(x_train, y_train)}, repeats=repeats)
    allowed, one = timings["request"].typical, timings["one"]
    # From new arrays, so that the two fits share nothing.
    left = np.sort(erased[repeats + 1 :])
    remaining = ju.Dataset(taken(x, train[left]), y_train[left], ids=left)
    seconds, fresh = timed(lambda: ju.sisa.fit(estimator, remaining, shards=SHARDS, seed=seed))
    equal = np.array_equal(model.params["digests"], fresh.params["digests"])
    figures: dict[str, Any] = {
        "seed": seed,
        "exact": bool(equal and np.array_equal(model.logits(x_test), fresh.logits(x_test))),
        "seconds": {"request": allowed, "one model": one.typical, "fresh fit": seconds},
        "score": {"sharded": sharded, "one model": score(one.value), "fewer rows": score(model.member(0))},
    }
    share = allowed / one.typical
    for _ in range(3):
        if (short := with_fewer_trees(estimator, one.value, min(share, 1))) is None:
            break
        seconds, _ = timed(partial(short.fit, x_train, y_train))
        figures["seconds"]["fewer trees"], figures["score"]["fewer trees"] = seconds, score(short)
        if seconds <= 1.1 * allowed:
            break
        share *= (allowed / seconds) ** 1.5
    return figures


def summary(task: Task, rows: int, runs: list[dict[str, Any]]) -> dict[str, Any]:
    gaps = [each["score"]["one model"] - each["score"]["sharded"] for each in runs]
    return {
        "title": task.title,
        "rows": rows,
        "exact": all(each["exact"] for each in runs),
        "seconds": {name: statistics.median(each["seconds"][name] for each in runs) for name in runs[0]["seconds"]},
        "score": {name: statistics.mean(each["score"][name] for each in runs) for name in runs[0]["score"]},
        "gap": {"mean": statistics.mean(gaps), "least": min(gaps), "most": max(gaps)},
        "runs": runs,
    }


def main() -> None:
    parser = arguments(__doc__, "sisa_estimators", repeats=2)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds adult/ and banking77/")
    parser.add_argument("--seeds", type=positive, default=5)
    parser.add_argument("--rows", type=positive, default=100_000, help="of the generated task")
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    tasks = json.loads(args.out.read_text())["tasks"] if args.resume and args.out.exists() else {}
    for name in TASKS if args.data else ["generated"]:
        x, y = TASKS[name].read(args)
        runs = tasks.get(name, {}).get("runs", [])
        for seed in range(len(runs), args.seeds):
            runs.append(run(TASKS[name], x, y, seed, args.repeats))
            tasks[name] = summary(TASKS[name], len(y) - len(y) // 5, runs)
            record(args.out, {"shards": SHARDS, "tasks": tasks}, "scikit-learn")
            print(name, runs[-1], flush=True)


if __name__ == "__main__":
    main()
