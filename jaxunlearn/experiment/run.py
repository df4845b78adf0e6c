"""Train, unlearn with each method, retrain and audit."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxunlearn.audit.scoring.rows import request_record
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.unlearn import Result, unlearn
from jaxunlearn.experiment.auditing import Audit
from jaxunlearn.experiment.config import requests
from jaxunlearn.experiment.config.file import SEEDS, Config
from jaxunlearn.experiment.config.methods import NO_UPDATE, RETRAIN, NoUpdate, blamed_on, name_of
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.experiment.results import records
from jaxunlearn.experiment.results.environment import environment
from jaxunlearn.experiment.results.records import Comparison
from jaxunlearn.experiment.results.scores import Scorer, relative
from jaxunlearn.experiment.timing import cache_hits, measure, timed
from jaxunlearn.training.retrain import Retrain

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    split: Split
    request: Request
    change: Change
    cache: Path | None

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
        split = config.model.prepared(split, config.seed)
        request = requests.combined(config.requests, split, folder, config.seed)
        change = request.resolve(split.training)
        if config.model.classifies:
            _check_labels(change, split.holdout)
        config.audit.check(change)
        return cls(config, split, request, change, config.audit.cache_folder(folder))

    def run(self, *, progress: bool = False) -> Comparison:
        config, training, holdout = self.config, self.split.training, self.split.holdout
        trainers = config.model.trainers(self.split, config.seed, progress=progress)
        methods = {entry.title: entry.build() for entry in config.methods} | {RETRAIN: Retrain(trainers.retrain)}

        def attempt(title: str, seed: int) -> Result:
            options: dict[str, Any] = {"seed": seed, "validation": self.split.validation, "progress": progress}
            return unlearn(original, training, self.request, methods[title], throw=False, **options)

        with cache_hits() as hits:
            log.info("Training on %s rows", f"{len(training):,}")
            training_seconds, original = timed(trainers.original)
            log.info("Trained in %.2f s", training_seconds)
            calls = {title: partial(_announced, title, partial(attempt, title, config.seed)) for title in methods}
            timings = measure(calls, repeats=config.repeats)

        outcomes = {NO_UPDATE: unlearn(original, training, self.request, NoUpdate())}
        # With the typical time, so that a report's speed-up is the one in the results.
        outcomes |= {title: dataclasses.replace(each.value, seconds=each.typical) for title, each in timings.items()}
        reports = Audit(
            settings=config.audit,
            trainers=trainers,
            split=self.split,
            request=self.request,
            seed=config.seed,
            cache=self.cache,
            progress=progress,
        ).reports(original, outcomes, attempt)
        scorer = Scorer(config.model, self.change, holdout, outcomes[RETRAIN].model)
        scores = {title: scorer(result.model, reports[title]) for title, result in outcomes.items()}
        repairs = any(isinstance(entry, requests.RestoreLabels) for entry in config.requests)
        rows = []
        for title, (figures, _) in scores.items():
            compared = relative(figures, scores[NO_UPDATE].figures, scores[RETRAIN].figures, repairs=repairs)
            speed = records.speed(timings.get(title), timings[RETRAIN])
            rows.append(records.method_record(title, outcomes[title], reports[title], speed | figures | compared))
        results = {
            "format_version": FORMAT_VERSION,
            "config": records.config_record(config),
            **environment(),
            "data": records.data_record(self.split),
            "request": request_record(self.change),
            "scored_rows": {group: reports[RETRAIN].counts[group] for group in ("retain", "forget")},
            "training_seconds": training_seconds,
            "speedup_from": "median" if config.repeats else "first",
            "programs_from_disk_cache": len(hits),
            "methods": rows,
        }
        return Comparison(results, {title: score.holdout_losses for title, score in scores.items()}, reports)


def _announced(title: str, call: Callable[[], Result], index: int) -> Result:
    if index == 0:
        log.info("Running %s", title)
    with blamed_on(title):
        result = call()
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
