"""Unlearning against retraining: both timed in turns, and the one model judged beside the other."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import jaxunlearn as ju
from jaxunlearn.experiment.timing import measure

# From the number of the call, which picks its request.
Side = Callable[[int], ju.Result]
# From the unlearned and the retrained model.
Quality = Callable[[Any, Any], dict[str, float]]


def duel(unlearn: Side, retrains: Mapping[str, Side], quality: Quality, repeats: int) -> dict[str, Any]:
    """Of several ways to retrain, the quickest counts. Quality is that of the first calls' models."""
    timings = measure({"unlearn": unlearn, **retrains}, repeats=repeats)
    ours = timings.pop("unlearn")
    name, theirs = min(timings.items(), key=lambda item: item[1].median)
    figures = {
        "unlearn": ours.as_json(),
        "retrain": theirs.as_json(),
        "retrained_by": name,
        "slower_retrains": {other: timing.as_json() for other, timing in timings.items() if other != name},
        "speed_up": theirs.median / ours.median,
        "status": ours.value.status,
        "quality": quality(ours.value.model, theirs.value.model),
    }
    print(f"Unlearn {ours.median:.3g} s, retrain {theirs.median:.3g} s: {figures['quality']}", flush=True)
    return figures


def side(model: ju.Model, data: ju.Dataset, request: Callable[[int], ju.Request], method: Any, **options: Any) -> Side:
    return lambda index: ju.unlearn(model, data, request(index), method, **options, throw=False)


def accuracy(model: ju.Model, rows: ju.Dataset) -> float:
    return float(np.mean(model.predict(rows) == rows.y))


def accuracies(holdout: ju.Dataset, unlearned: ju.Model, retrained: ju.Model) -> dict[str, float]:
    return {"accuracy": accuracy(unlearned, holdout), "retrained_accuracy": accuracy(retrained, holdout)}


def class_removal(
    model: ju.Model, parts: tuple[ju.Dataset, ...], method: Any, retrain: ju.Retrain, repeats: int
) -> dict[str, Any]:
    """A duel over class 0, given the training, validation and holdout rows."""
    data, validation, holdout = parts
    gone, others = holdout[holdout.y == 0], holdout[holdout.y != 0]

    def quality(unlearned: ju.Model, retrained: ju.Model) -> dict[str, float]:
        return accuracies(others, unlearned, retrained) | {"forgotten_class_accuracy": accuracy(unlearned, gone)}

    by = partial(side, model, data, lambda _: ju.Request.classes([0]))
    return duel(by(method, validation=validation), {"the recipe": by(retrain)}, quality, repeats)
