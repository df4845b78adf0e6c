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

from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnlearningError, listed, require_count
from jaxunlearn.core.keys import among
from jaxunlearn.core.method import Method
from jaxunlearn.core.request import Change, Request
from jaxunlearn.core.unlearn import Result, unlearn
from jaxunlearn.experiment import records, requests
from jaxunlearn.experiment.config import SEEDS, Config
from jaxunlearn.experiment.environment import environment
from jaxunlearn.experiment.methods import NO_UPDATE, RETRAIN, NoUpdate, name_of
from jaxunlearn.experiment.scores import Scorer, relative
from jaxunlearn.experiment.split import Split
from jaxunlearn.experiment.timing import measure, timed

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
    def load(cls, config: Config, folder: Path, *, seed: int | None = None) -> Self:
        """Read the data and resolve the request, so that a mistake in either shows before any training.

        Args:
            seed: In place of the config's.
        """
        if seed is not None:
            require_count("seed", seed, least=0)
            if seed >= SEEDS:
                raise InputError(f"seed must be below {SEEDS:,}, not {seed}.")
            config = config.model_copy(update={"seed": int(seed)})
        split = config.data.load(folder, requests.named(config.requests, folder), config.seed)
        config.model.check(split)
        request = requests.combined(config.requests, split, folder, config.seed)
        change = request.resolve(split.training)
        if config.model.classifies:
            _check_labels(change, split.holdout)
        return cls(config, split, request, change)

    def run(self, *, progress: bool = False) -> Comparison:
        config, training, holdout = self.config, self.split.training, self.split.holdout
        train, retrain = config.model.trainers(self.split, config.seed, progress=progress)
        methods = {entry.title: entry.build() for entry in config.methods} | {RETRAIN: retrain}
        with _cache_hits() as hits:
            log.info("Training on %s rows", f"{len(training):,}")
            training_seconds, original = timed(train)
            log.info("Trained in %.2f s", training_seconds)
            calls = {
                title: partial(self._unlearn, original, title, method, progress) for title, method in methods.items()
            }
            timings = measure(calls, repeats=config.repeats)

        log.info("Comparing on %s holdout rows", f"{len(holdout):,}")
        outcomes = {NO_UPDATE: unlearn(original, training, self.request, NoUpdate())}
        outcomes |= {title: timing.value for title, timing in timings.items()}
        scorer = Scorer(config.model, self.change, holdout, outcomes[RETRAIN].model, config.seed)
        scores = {title: scorer(result.model) for title, result in outcomes.items()}
        repairs = any(isinstance(entry, requests.RestoreLabels) for entry in config.requests)
        rows = []
        for title, (figures, _) in scores.items():
            compared = relative(figures, scores[NO_UPDATE].figures, scores[RETRAIN].figures, repairs=repairs)
            speed = records.speed(timings.get(title), timings[RETRAIN])
            rows.append(records.method_record(title, outcomes[title], speed | figures | compared))
        results = {
            "format_version": FORMAT_VERSION,
            "config": config.model_dump(mode="json", exclude_none=True),
            **environment(),
            "data": records.data_record(self.split),
            "request": records.request_record(self.change),
            "scored_rows": {"retain": len(scorer.retain), "forget": len(scorer.forget)},
            "training_seconds": training_seconds,
            "speedup_from": "median" if config.repeats else "first",
            "programs_from_disk_cache": len(hits),
            "methods": rows,
        }
        return Comparison(results, {title: score.holdout_losses for title, score in scores.items()})

    def _unlearn(self, original: Any, title: str, method: Method | None, progress: bool, index: int) -> Result:
        if index == 0:
            log.info("Running %s", title)
        options: dict[str, Any] = {"seed": self.config.seed, "validation": self.split.validation, "progress": progress}
        try:
            result = unlearn(original, self.split.training, self.request, method, **options)
        except UnlearningError as error:
            error.add_note(f"This came from the method {title!r}.")
            raise
        if index == 0:
            log.info("  %s: %s in %.2f s", name_of(result.method), result.status, result.seconds)
        return result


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
