"""`[audit]`: the models that a run trains to judge its methods by, and each method's report."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from jaxunlearn import audit
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.presentation.wording import counted
from jaxunlearn.audit.reference_models.training import MOST_MODELS, member_seeds
from jaxunlearn.audit.report import Report
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import Result
from jaxunlearn.experiment.config.methods import NO_UPDATE, RETRAIN, blamed_on, name_of
from jaxunlearn.experiment.config.section import Section
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.experiment.config.trainers import Trainers
from jaxunlearn.training.recipe import Recipe

log = logging.getLogger(__name__)

_Count = Annotated[int, Field(ge=0, le=MOST_MODELS)]


class AuditSettings(Section):
    references: _Count = 8
    shadows: _Count = 0
    reruns: _Count = 0
    internals: bool = True
    # Unset, they stay out of the recorded config, which then still equals that of an earlier run.
    name_rows: bool | None = None
    pictures: bool | None = None
    cache: Annotated[str, Field(min_length=1)] | None = None

    @pydantic.model_validator(mode="after")
    def _require_usable_counts(self) -> Self:
        if self.shadows % 2 or self.shadows == 2:
            raise ValueError(
                f"shadows must be 0, or even and at least 4 so that each row is in half of them; not {self.shadows}."
            )
        if self.shadows and not self.references:
            raise ValueError("Attacks with shadows are judged against references, but references = 0. Raise it.")
        if self.reruns and (self.reruns < 2 or self.references < 6):
            raise ValueError(
                f"The NeurIPS score needs at least 2 reruns and 6 references, not {self.reruns} and {self.references}. "
                "Raise them, or set reruns = 0."
            )
        return self

    def check(self, change: Change) -> None:
        if self.shadows and (change.classes or len(change.replacement)):
            raise InputError(
                f"audit.shadows is {self.shadows}, but shadow models serve only a request that deletes rows or "
                "subjects. Set it to 0."
            )

    def cache_folder(self, start: Path) -> Path | None:
        """The cache, made now so that a folder that cannot be written shows before any training."""
        if self.cache is None:
            return None
        try:
            # Absolute, so that a folder called "~" is not later taken for the home folder.
            (folder := (start / Path(self.cache).expanduser()).absolute()).mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"audit.cache must be a folder, but {error}. Choose another path.") from error
        return folder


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
