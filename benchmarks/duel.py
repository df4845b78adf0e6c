"""One method against retraining, by `ju.benchmark`, in the form that the results' pages read."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

import jaxunlearn as ju
from jaxunlearn.experiment.timing import Timing


def duels(trainer: Any, data: ju.Dataset, request: Any, method: Any = None, **options: Any) -> list[dict[str, Any]]:
    """The figures of each point of the sweep."""
    timings = ju.benchmark(trainer, data, request, [method], progress=False, **options)
    print(timings, flush=True)
    points = groupby(timings.records, lambda each: (each["rows"], each["mesh"], each["request"]))
    return [_figures(*records) for _, records in points]


def _figures(ours: dict[str, Any], *retrains: dict[str, Any]) -> dict[str, Any]:
    if ours["seconds"] is None:
        raise SystemExit(f"{ours['method']} did not run: {ours['note']}")
    (theirs,) = (each for each in retrains if each["baseline"])
    quality = {"accuracy": ours["accuracy"], "retrained_accuracy": theirs["accuracy"]}
    quality |= {"forgotten_class_accuracy": ours["forgotten_class_accuracy"], **(ours["metrics"] or {})}
    return {
        "unlearn": _timing(ours),
        "retrain": _timing(theirs),
        "retrained_by": theirs["method"],
        "slower_retrains": {each["method"]: _timing(each) for each in retrains if each is not theirs},
        "speed_up": ours["speedup"],
        "status": ours["status"],
        "quality": {name: value for name, value in quality.items() if value is not None},
    }


def _timing(record: dict[str, Any]) -> dict[str, Any]:
    return Timing(record["first_seconds"], tuple(record["samples"])).as_json()


def already(model: ju.Model) -> Callable[[ju.Dataset, int], ju.Model]:
    """In place of a trainer, where the request or the metrics needed the model first."""
    return lambda data, seed: model


def accuracy(model: ju.Model, rows: ju.Dataset) -> float:
    return float(np.mean(model.predict(rows) == rows.y))


def class_removal(trainer: Any, parts: tuple[ju.Dataset, ...], method: Any, repeats: int) -> dict[str, Any]:
    """A duel over class 0, given the training, validation and holdout rows."""
    data, validation, holdout = parts
    options = {"validation": validation, "holdout": holdout, "retrain": {"the recipe": trainer}, "repeats": repeats}
    return duels(trainer, data, ju.Request.classes([0]), method, **options)[0]
