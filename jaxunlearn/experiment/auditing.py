"""The models that a run trains to judge its methods by, and each method's report."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxunlearn import audit
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.reference_models.training import member_seeds
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.reporting.wording import counted
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import Result
from jaxunlearn.experiment.config.audit import AuditSettings
from jaxunlearn.experiment.config.methods import NO_UPDATE, RETRAIN, blamed_on, name_of
from jaxunlearn.experiment.config.models.trainers import Trainers
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.training.recipe import Recipe

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
    settings: AuditSettings
    trainers: Trainers
    split: Split
    request: Request
    seed: int
    cache: Path | None
    progress: bool

    def reports(
        self, original: Model, outcomes: Mapping[str, Result], rerun: Callable[[str, int], Result]
    ) -> dict[str, Report]:
        """A report for each outcome, whose `seconds` are the ones to show.

        Args:
            rerun: Runs the method of that title again with another seed.
        """
        settings, training, holdout = self.settings, self.split.training, self.split.holdout
        options = settings.model_dump(include={"internals", "name_rows", "pictures"}, exclude_none=True)
        options["seed"] = self.seed
        auditor = Auditor(original, training, self.request, holdout=holdout, references=self._references(), **options)
        seeds, reports = member_seeds(self.seed, settings.reruns, "reruns"), {}
        with self._shadow_cache() as cache:
            plain = self._shadows(None, cache)
            for title, result in outcomes.items():
                log.info("Auditing %s", title)
                control = title in (NO_UPDATE, RETRAIN)
                with blamed_on(title):
                    report = auditor.report(
                        # Doing nothing has no time, status or speed-up to show.
                        result.model if title == NO_UPDATE else result,
                        shadows=plain if control else self._shadows(result.method, cache),
                        reruns=[] if control else [rerun(title, seed).model for seed in seeds],
                        retrain_seconds=outcomes[RETRAIN].seconds,
                    )
                reports[title] = dataclasses.replace(report, method=report.method and name_of(result.method))
        return reports

    def _references(self) -> Any:
        if not (count := self.settings.references):
            return None
        log.info("Training %s", counted(count, "reference"))
        options: dict[str, Any] = {"seed": self.seed, "cache": self.cache, "progress": self.progress}
        return audit.references(self.trainers.retrain, self.split.training, self.request, count=count, **options)

    def _shadows(self, method: Method | None, cache: Path | None) -> Any:
        if not (count := self.settings.shadows):
            return None
        log.info("Training %s" if method is None else "  unlearning from %s", counted(count, "shadow model"))
        return audit.shadows(
            self.trainers.shadow,
            self.split.training,
            self.request,
            holdout=self.split.holdout,
            count=count,
            method=method,
            validation=self.split.validation,
            seed=self.seed,
            cache=cache,
            progress=self.progress,
        )

    @contextlib.contextmanager
    def _shadow_cache(self) -> Iterator[Path | None]:
        """Every method unlearns from the same shadow networks, so they are kept for the run at least."""
        if self.cache is None and self.settings.shadows and isinstance(self.trainers.shadow, Recipe):
            with tempfile.TemporaryDirectory(prefix="jaxunlearn-shadows-") as folder:
                yield Path(folder)
        else:
            yield self.cache
