"""Train, unlearn with each method, retrain and compare."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax.monitoring
import numpy as np

from jaxunlearn import audit
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnlearningError, listed
from jaxunlearn.core.keys import among
from jaxunlearn.core.method import Method
from jaxunlearn.core.request import Change, Request
from jaxunlearn.core.retrain import Retrain
from jaxunlearn.core.unlearn import Result, unlearn
from jaxunlearn.experiment import requests
from jaxunlearn.experiment.config import Config
from jaxunlearn.experiment.environment import environment
from jaxunlearn.experiment.methods import NO_UPDATE, RETRAIN, NoUpdate
from jaxunlearn.experiment.scores import NotComputed, Scorer
from jaxunlearn.experiment.split import Split
from jaxunlearn.experiment.timing import Timing, measure, timed

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Comparison(NamedTuple):
    """The contents of results.json, and each model's loss on each holdout row."""

    results: dict[str, Any]
    losses: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    split: Split
    request: Request
    change: Change

    @classmethod
    def load(cls, config: Config, folder: Path) -> Self:
        """Read the data and resolve the request, so that a mistake in either shows before any training."""
        split = config.data.load(folder, requests.named(config.requests, folder), config.seed)
        request = requests.combined(config.requests, split, folder, config.seed)
        change = request.resolve(split.training)
        if config.model.classifies:
            _check_labels(change, split.holdout)
        return cls(config, split, request, change)

    def run(self) -> Comparison:
        config, training, holdout = self.config, self.split.training, self.split.holdout
        methods = {entry.title: entry.build() for entry in config.methods} | {RETRAIN: Retrain(config.model.retrain)}
        with _cache_hits() as hits:
            log.info("Training on %s rows", f"{len(training):,}")
            training_seconds, original = timed(partial(config.model.train, training, config.seed))
            calls = {title: partial(self._unlearn, original, title, method) for title, method in methods.items()}
            timings = measure(calls, repeats=config.repeats)

        log.info("Comparing on %s holdout rows", f"{len(holdout):,}")
        outcomes = {NO_UPDATE: unlearn(original, training, self.request, NoUpdate())}
        outcomes |= {title: timing.value for title, timing in timings.items()}
        score = Scorer(config.model, self.change, holdout, outcomes[RETRAIN].model, config.seed)
        results = {
            "format_version": FORMAT_VERSION,
            "config": config.model_dump(mode="json", exclude_none=True),
            **environment(),
            "data": {"training_rows": len(training), "holdout_rows": len(holdout), "columns": training.x.shape[1]},
            "request": _request_record(self.change),
            "training_seconds": training_seconds,
            "programs_from_disk_cache": len(hits),
            "methods": [
                _record(title, result, {**_speed(timings.get(title), timings[RETRAIN]), **score(result.model)})
                for title, result in outcomes.items()
            ],
        }
        losses = {title: np.asarray(audit.per_sample_loss(each.model, holdout)) for title, each in outcomes.items()}
        return Comparison(results, losses)

    def _unlearn(self, original: Any, title: str, method: Method, index: int) -> Result:
        if index == 0:
            log.info("Running %s", title)
        try:
            return unlearn(original, self.split.training, self.request, method, seed=self.config.seed)
        except UnlearningError as error:
            error.add_note(f"This came from the method {title!r}.")
            raise


def _check_labels(change: Change, holdout: Dataset) -> None:
    known = np.unique(change.before.y)
    if len(new := np.unique(change.replacement.y[~among(change.replacement.y, known)])):
        raise InputError(f"The corrected label {listed(new)} is not a class of the data. Use one of {listed(known)}.")
    # A rare class can fall wholly in the holdout rows, so this one is not an error.
    if len(unseen := np.unique(holdout.y[~among(holdout.y, known)])):
        log.warning("No training row has the holdout labels %s, so every model gets those rows wrong.", listed(unseen))


@contextlib.contextmanager
def _cache_hits() -> Iterator[list[str]]:
    """Counts programs loaded from the compilation cache on disk, which make a first call look quicker."""
    hits = []

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _request_record(change: Change) -> dict[str, Any]:
    return {
        "deleted_rows": len(change.forget) - len(change.replacement),
        "changed_rows": len(change.replacement),
        "classes": list(change.classes),
        "columns": list(change.columns),
        "remaining_copies": len(change.copies),
    }


def _speed(timing: Timing | None, retrain: Timing) -> dict[str, Any]:
    if timing is None:
        return dict.fromkeys(("seconds", "speedup"), NotComputed("nothing is run"))
    return {"seconds": timing.as_json(), "speedup": retrain.median / timing.median}


def _record(title: str, result: Result, figures: dict[str, Any]) -> dict[str, Any]:
    reasons = {key: value.reason for key, value in figures.items() if isinstance(value, NotComputed)}
    # JSON has no NaN or infinity.
    overflowed = [key for key, value in figures.items() if isinstance(value, float) and not np.isfinite(value)]
    reasons |= {key: f"it came out as {figures[key]}" for key in overflowed}
    return {
        "label": title,
        "status": result.status,
        "guarantee": {key: value for key, value in dataclasses.asdict(result.guarantee).items() if value is not None},
        **{key: None if key in reasons else value for key, value in figures.items()},
        "not_computed": reasons,
    }
