"""Train, unlearn with each method, retrain and audit."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxunlearn import audit
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.reference_models.training import member_seeds
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.reporting.wording import counted
from jaxunlearn.audit.scoring.rows import request_record
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.exact import Verifier
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import among
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import Result, unlearn
from jaxunlearn.experiment.config import requests
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.config.methods import NO_UPDATE, NoUpdate, blamed_on, name_of
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.experiment.equal_time import EqualTime
from jaxunlearn.experiment.results import records, scores
from jaxunlearn.experiment.results.environment import environment
from jaxunlearn.experiment.results.records import Comparison
from jaxunlearn.experiment.timing import cache_hits, measure, timed
from jaxunlearn.training.placement import local_mesh
from jaxunlearn.training.recipe import Recipe, train
from jaxunlearn.training.retrain import Retrain, Trainer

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
    def load(cls, config: Config, folder: Path, *, seed: int | None = None, progress: bool = False) -> Self:
        """Read the data and resolve the request, so that a mistake in either shows before any training.

        Args:
            seed: In place of the config's.
        """
        config = config.seeded(seed)
        split = config.split(folder, progress=progress)
        request = requests.combined(config.requests, split, folder, config.seed)
        change = request.resolve(split.training)
        if config.model.classifies:
            _check_labels(change, split.holdout)
        config.audit.check(change)
        return cls(config, split, request, change, config.audit.cache_folder(folder))

    def run(self, *, progress: bool = False) -> Comparison:
        config, training, holdout = self.config, self.split.training, self.split.holdout
        retrain = config.retrain_title
        trainer, retrainer = config.model.trainers(self.split, progress=progress)
        methods = {entry.title: entry.build() for entry in config.methods} | {retrain: Retrain(retrainer)}

        def serve(method: Method | None, seed: int = config.seed) -> Result:
            options: dict[str, Any] = {"seed": seed, "validation": self.split.validation, "progress": progress}
            return unlearn(original, training, self.request, method, throw=False, **options)

        def attempt(title: str, seed: int) -> Result:
            return serve(methods[title], seed)

        with cache_hits() as hits:
            log.info("Training on %s rows", f"{len(training):,}")
            training_seconds, original = timed(partial(_trained, trainer, training, config.seed, progress))
            log.info("Trained in %.2f s", training_seconds)
            calls = {title: partial(_announced, title, partial(attempt, title, config.seed)) for title in methods}
            timings = measure(calls, repeats=config.repeats)

        shorts = {}
        if isinstance(retrainer, Recipe):
            log.info("Retraining for the time that each method took")
            equal_time = EqualTime(retrainer, serve, timings[retrain], holdout, self.change.classes)
            shorts = {title: equal_time.against(timing) for title, timing in timings.items()}

        outcomes = {NO_UPDATE: unlearn(original, training, self.request, NoUpdate())}
        # With the typical time, so that a report's speed-up is the one in the results.
        outcomes |= {title: dataclasses.replace(each.value, seconds=each.typical) for title, each in timings.items()}
        reports = self._reports(original, outcomes, attempt, trainer, retrainer, progress=progress)
        figures, losses = {}, {}
        for title, result in outcomes.items():
            predicted, losses[title] = config.model.predictions_and_losses(result.model, holdout)
            figures[title] = scores.closeness(config.model, self.change, result.model, outcomes[retrain].model)
            figures[title] |= scores.utility(config.model, self.change, holdout.y, predicted, reports[title])
            figures[title]["attack"] = scores.attack(reports[title], losses[title])
        repairs = any(isinstance(entry, requests.RestoreLabels | requests.DeletePoisoned) for entry in config.requests)
        rows = []
        for title, own in figures.items():
            compared = scores.relative(own, figures[NO_UPDATE], figures[retrain], repairs=repairs)
            speed = records.speed(timings.get(title), timings[retrain])
            compared |= {"short_retrain": shorts[title]} if shorts.get(title) else {}
            rows.append(records.method_record(title, outcomes[title], reports[title], speed | own | compared))
        results = {
            "format_version": FORMAT_VERSION,
            "config": records.config_record(config),
            **environment(),
            "data": records.data_record(self.split),
            "request": request_record(self.change),
            "scored_rows": {group: reports[retrain].counts[group] for group in ("retain", "forget")},
            "training_seconds": training_seconds,
            **({} if self.split.embedding_seconds is None else {"embedding_seconds": self.split.embedding_seconds}),
            "speedup_from": "median" if config.repeats else "first",
            "programs_from_disk_cache": len(hits),
            "methods": rows,
        }
        return Comparison(results, losses, reports)

    def _reports(
        self,
        original: Model,
        outcomes: Mapping[str, Result],
        rerun: Callable[[str, int], Result],
        trainer: Trainer,
        retrainer: Trainer,
        *,
        progress: bool,
    ) -> dict[str, Report]:
        """An audit of each outcome, whose `seconds` are the ones to show. `rerun` takes a title and another seed."""
        asked, split, seed = self.config.audit, self.split, self.config.seed
        retrain = self.config.retrain_title
        options: dict[str, Any] = {"seed": seed, "cache": self.cache, "mesh": local_mesh(), "progress": progress}

        references = None
        if asked.references:
            log.info("Training %s", counted(asked.references, "reference"))
            references = audit.references(retrainer, split.training, self.request, count=asked.references, **options)
        settings = Settings(
            internals=asked.internals, name_rows=bool(asked.name_rows), pictures=bool(asked.pictures), seed=seed
        )
        verifier = Verifier(trainer=retrainer)
        auditor = Auditor(original, split.training, self.request, split.holdout, references, settings, verifier)
        methods = {title: None if title in (NO_UPDATE, retrain) else each.method for title, each in outcomes.items()}
        shadows = {}
        if asked.shadows:
            log.info("Training %s, and unlearning from each", counted(asked.shadows, "shadow model"))
            options |= {"holdout": split.holdout, "validation": split.validation, "method": list(methods.values())}
            found = audit.shadows(trainer, split.training, self.request, count=asked.shadows, **options)
            shadows = dict(zip(methods, found, strict=True))
        seeds, reports = member_seeds(seed, asked.reruns, "reruns"), {}
        for title, result in outcomes.items():
            log.info("Auditing %s", title)
            with blamed_on(title):
                report = auditor.report(
                    # Doing nothing has no time, status or speed-up to show.
                    result.model if title == NO_UPDATE else result,
                    shadows=shadows.get(title),
                    reruns=[] if methods[title] is None else [rerun(title, each).model for each in seeds],
                    retrain_seconds=outcomes[retrain].seconds,
                )
            reports[title] = dataclasses.replace(report, method=report.method and name_of(result.method))
        return reports


def _trained(trainer: Trainer, data: Dataset, seed: int, progress: bool) -> Model:
    return trainer(data, seed) if callable(trainer) else train(trainer, data, seed=seed, progress=progress)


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
