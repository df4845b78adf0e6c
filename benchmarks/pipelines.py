"""Requests on whole scikit-learn pipelines, beside the pipeline's own `fit` and a tight refit.

Requests take turns to erase a person and to add three rows, and each is followed by one `fit` at scikit-learn's default
tolerance. After the chain, the probabilities of unseen rows are compared with those of a refit to rounding error.

Run: python -m benchmarks.pipelines --data FOLDER
Without --data, it runs on generated rows alone. With --resume, it keeps the tasks that the result file has.
"""

import json
import pickle
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxunlearn as ju
from benchmarks import sisa_estimators, tickets
from benchmarks.record import arguments, positive, record

ADDED, UNSEEN = 3, 100


class Task(NamedTuple):
    title: str
    read: Callable[[Any], tuple[Any, np.ndarray]]
    build: Callable[[], Pipeline]
    needs_data: bool = False


def last_step() -> LogisticRegression:
    return LogisticRegression(class_weight="balanced", max_iter=1000)


def census() -> Pipeline:
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (categories, make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, last_step())


def generated(args: Any, **shape: int) -> tuple[Any, np.ndarray]:
    return tickets.table(args.rows + UNSEEN + ADDED * args.repeats, **shape)


TASKS = {
    "short": Task(f"Tickets of {tickets.SHORT} words", generated, tickets.pipeline),
    "long": Task(f"Tickets of {tickets.LONG} words", partial(generated, words=tickets.LONG), tickets.pipeline),
    "classes": Task(f"Tickets of {tickets.SHORT} words, 5 classes", partial(generated, classes=5), tickets.pipeline),
    "adult": Task("Adult", lambda args: sisa_estimators.adult(args.data, "income"), census, needs_data=True),
    "banking77": Task(
        "BANKING77, 77 classes",
        lambda args: sisa_estimators.messages(args.data),
        lambda: make_pipeline(TfidfVectorizer(), last_step()),
        needs_data=True,
    ),
}


def run(task: Task, x: Any, y: np.ndarray, repeats: int, clock: Callable[[], float]) -> dict[str, Any]:
    def timed(function: Callable[..., Any], *given: Any) -> tuple[float, Any]:
        start = clock()
        value = function(*given)
        return clock() - start, value

    rng, pipeline = np.random.default_rng(0), task.build()
    people = x["person"].to_numpy(str) if "person" in getattr(x, "columns", ()) else np.arange(len(y)).astype(str)
    unseen, waiting, rows = np.split(rng.permutation(len(y)), [UNSEEN, UNSEEN + ADDED * repeats])
    count = len(rows := np.sort(rows))

    def dataset(rows: np.ndarray) -> ju.Dataset:
        return ju.Dataset(x.iloc[rows], y[rows], ids=rows, subjects=people[rows])

    def fit(estimator: Pipeline) -> Pipeline:
        return clone(estimator).fit(x.iloc[rows], y[rows])

    fitted, data = fit(pipeline), dataset(rows)
    adoption, model = timed(ju.linear.from_sklearn, fitted, data)
    seconds: dict[str, list[float]] = {"erase": [], "add": [], "fit": []}
    passes = []
    for new in np.split(waiting, repeats):
        person = rng.choice(np.setdiff1d(people[rows], people[waiting]))
        for kind, request in (("erase", ju.Request.subjects([person])), ("add", ju.Request.additions(dataset(new)))):
            taken, result = timed(ju.unlearn, model, data, request)
            model, data = result.model, result.data
            seconds[kind].append(taken)
            passes.append(result.diagnostics["passes"])
        rows = np.append(rows[people[rows] != person], new)
        taken, refitted = timed(fit, pipeline)
        seconds["fit"].append(taken)

    # scikit-learn's default number of iterations is quicker where it is too few, and a user may not mind.
    capped = clone(pipeline)
    capped[-1].set_params(max_iter=LogisticRegression().max_iter)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        seconds["capped fit"] = [timed(fit, capped)[0]]

    tight = clone(pipeline)
    tight[-1].set_params(solver="newton-cg", tol=1e-13)
    refit, expected = timed(fit, tight)
    export, ours = timed(model.to_sklearn)
    wanted = expected.predict_proba(x.iloc[unseen])
    # A pickle has none of the counts, as after ju.load.
    pickled = pickle.dumps(model)
    cold, _ = timed(ju.unlearn, pickle.loads(pickled), pickle.loads(pickle.dumps(data)), ju.Request.rows(rows[:1]))
    typical = {name: statistics.median(each) for name, each in seconds.items()}
    return {
        "title": task.title,
        "rows": count,
        "features": ours[-1].n_features_in_,
        "seconds": typical
        | {"first": seconds["erase"][0], "adoption": adoption, "tight refit": refit, "export": export, "cold": cold},
        "speed_up": {name: typical["fit"] / typical[name] for name in ("erase", "add")},
        "passes": passes,
        "difference": float(np.abs(ours.predict_proba(x.iloc[unseen]) - wanted).max()),
        "difference of fit": float(np.abs(refitted.predict_proba(x.iloc[unseen]) - wanted).max()),
        "same features": ours[:-1].get_feature_names_out().tolist() == expected[:-1].get_feature_names_out().tolist(),
    }


def main() -> None:
    parser = arguments(__doc__, "pipelines", repeats=5)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds adult/ and banking77/")
    parser.add_argument("--rows", type=positive, default=100_000, help="of the generated tasks")
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--processor-time", action="store_true", help="for one core that other work shares")
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    tasks = json.loads(args.out.read_text())["tasks"] if args.resume and args.out.exists() else {}
    for name in args.tasks or [name for name, task in TASKS.items() if args.data or not task.needs_data]:
        if name not in tasks:
            clock = time.process_time if args.processor_time else time.perf_counter
            tasks[name] = run(TASKS[name], *TASKS[name].read(args), args.repeats, clock)
            record(args.out, {"processor_time": args.processor_time, "tasks": tasks}, "scikit-learn")
            print(name, tasks[name], flush=True)


if __name__ == "__main__":
    main()
