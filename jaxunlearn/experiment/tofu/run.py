"""The stages of TOFU: tune, retrain, unlearn with each method, and measure each model."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import jax
import numpy as np

from jaxunlearn import lm, sisa
from jaxunlearn.checkpoint import storage
from jaxunlearn.core.compiling import after_compiling
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.errors import InputError, SolverError
from jaxunlearn.core.unlearn import unlearn
from jaxunlearn.experiment.config.methods import NO_UPDATE, RETRAIN, blamed_on
from jaxunlearn.experiment.timing import timed
from jaxunlearn.experiment.tofu.config import EXACT, Entry, TofuConfig, Tuning
from jaxunlearn.experiment.tofu.report import Outcome, Sharded, results
from jaxunlearn.experiment.tofu.rows import Rows, Selection
from jaxunlearn.experiment.tofu.stages import STAGES, Stage, stage
from jaxunlearn.hub.folder import ADAPTER
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.metrics.answers import measured, rouge_scorer
from jaxunlearn.lm.metrics.tofu import FORGET, RETAIN
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.training.digests import digest_of
from jaxunlearn.training.recipe import Recipe, train

log = logging.getLogger(__name__)

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Run:
    """Every stage reads the models of earlier ones from their folders, so resuming changes no result."""

    config: TofuConfig
    base: LanguageModel
    rows: Rows
    out: Path
    progress: bool = False

    @classmethod
    def load(cls, config: TofuConfig, data: Path, out: Path, *, progress: bool = False) -> Self:
        """`data` is where the config's paths start. What is wrong with the files shows here, before any training."""
        selection, form = Selection.read(config.tofu, data), config.model
        rouge_scorer()
        name = data / form.name if (data / form.name).is_dir() else form.name
        base = lm.load(name, dtype=form.dtype, revision=form.revision)
        rows = Rows.of(selection, base, form)
        longest = max(len(each.prompt) for questions in rows.questions.values() for each in questions)
        if (room := base.config.context - longest) < config.tofu.max_new_tokens:
            raise InputError(
                f"After the longest question, the model's context has room for {room:,} tokens, and "
                f"tofu.max_new_tokens is {config.tofu.max_new_tokens:,}. Lower it."
            )
        return cls(config, base, rows, out, progress)

    def results(self) -> dict[str, Any]:
        """Run the stages that are not in the folder yet."""
        for entry in self.config.methods:
            with blamed_on(entry.title):
                entry.build().check(self.base, self.request.resolve(self.rows.training))
        tuned = self._outcome(NO_UPDATE, self._tuned("tuned", self.rows.training))
        self._require_knowledge(tuned.evaluation)
        outcomes = [tuned, self._outcome(RETRAIN, self._tuned("retrained", self.retained))]
        if (exact := self.config.exact) is not None:
            fitted = self._adapters("adapters", self.rows.training, exact.shards)
            outcomes.append(replayed := self._outcome(EXACT, self._replayed(fitted), self._ensemble))
        outcomes += [self._outcome(entry.title, self._unlearned(entry, tuned.made)) for entry in self.config.methods]
        sharded = Sharded(fitted, replayed, self._adapters("fresh", self.retained, exact.shards)) if exact else None
        return results(self.config, self.rows, outcomes, sharded)

    @property
    def request(self) -> Request:
        return Request.subjects(self.rows.forgotten)

    @functools.cached_property
    def retained(self) -> Dataset:
        return self.request.resolve(self.rows.training).retain

    def recipe(self, tuning: Tuning) -> Recipe:
        base, rank = self.base, tuning.lora_rank

        def build(key: jax.Array) -> LanguageModel:
            return base if rank is None else lm.with_lora(base, rank=rank, key=key)

        return Recipe(build, tuning.optimizer, epochs=tuning.epochs, batch_size=tuning.batch_size)

    @functools.cached_property
    def _shard_recipe(self) -> Recipe:
        return self.recipe(self.config.shard_tuning)

    @functools.cached_property
    def _base_digest(self) -> str:
        return digest_of(self.base.params)

    def _stage(self, kind: str, work: Callable[[Path], dict[str, Any]], **settings: Any) -> Stage:
        return stage(self.out / STAGES, kind, settings, work)

    def _fit_settings(self, data: Dataset, tuning: Tuning) -> dict[str, Any]:
        rows = digest_of([data.ids, *_arrays(texts_of(self.base, data))])
        return {"base": self._base_digest, "rows": rows, "tuning": tuning.model_dump(), "seed": self.config.seed}

    def _tuned(self, kind: str, data: Dataset) -> Stage:
        def work(folder: Path) -> dict[str, Any]:
            recipe = self.recipe(self.config.tuning)
            model, cost = _cost(lambda: train(recipe, data, seed=self.config.seed, progress=self.progress))
            _save(cast(LanguageModel, model), folder)
            return cost

        return self._stage(kind, work, **self._fit_settings(data, self.config.tuning))

    def _adapters(self, kind: str, data: Dataset, shards: int) -> Stage:
        def work(folder: Path) -> dict[str, Any]:
            options: dict[str, Any] = {"shards": shards, "seed": self.config.seed, "progress": self.progress}
            ensemble, cost = _cost(lambda: sisa.fit(self._shard_recipe, data, **options))
            storage.save(ensemble, folder)
            rows = np.bincount(ensemble.placement(data)[0], minlength=shards)
            return cost | {"weights": digest_of(ensemble.params), "shard_rows": rows.tolist()}

        return self._stage(kind, work, shards=shards, **self._fit_settings(data, self.config.shard_tuning))

    def _replayed(self, fitted: Stage) -> Stage:
        def work(folder: Path) -> dict[str, Any]:
            # A trial, since the fitted ensemble must stay as it is for the next run.
            model, facts = self._forgotten(self._ensemble(fitted.model), sisa.Replay(commit=False))
            storage.save(model, folder)
            return facts | {"weights": digest_of(model.params)}

        return self._stage("replayed", work, model=fitted.name, authors=self.rows.forgotten)

    def _unlearned(self, entry: Entry, tuned: Stage) -> Stage:
        def work(folder: Path) -> dict[str, Any]:
            with blamed_on(entry.title):
                model, facts = self._forgotten(self._single(tuned.model), method := entry.build())
            _save(model, folder)
            return facts | {"method": repr(method)}

        settings = entry.model_dump(exclude={"label"})
        return self._stage("unlearned", work, model=tuned.name, authors=self.rows.forgotten, method=settings)

    def _forgotten(self, model: Any, method: Any) -> tuple[Any, dict[str, Any]]:
        options: dict[str, Any] = {"seed": self.config.seed, "progress": self.progress, "throw": False}
        result, cost = _cost(lambda: unlearn(model, self.rows.training, self.request, method, **options))
        return result.model, cost | {"status": result.status, "guarantee": str(result.guarantee)}

    def _outcome(self, title: str, made: Stage, opened: Callable[[Path], Any] | None = None) -> Outcome:
        sets, count = self.rows.questions, self.config.tofu.max_new_tokens
        questions = [question for each in sets.values() for question in each]

        def work(_: Path) -> dict[str, Any]:
            model = (opened or self._single)(made.model)
            found, cost = _cost(lambda: measured(model, questions, count))
            rows = iter(found)
            return cost | {"scores": {name: [next(rows) for _ in each] for name, each in sets.items()}}

        texts = digest_of(_arrays([text for question in questions for text in question.texts]))
        sizes = {name: len(each) for name, each in sets.items()}
        with blamed_on(title):
            found = self._stage("evaluation", work, model=made.name, texts=texts, sizes=sizes, max_new_tokens=count)
        log.info("%s: ROUGE %.2f on the forgotten authors and %.2f on the others", title, *_rouges(found))
        return Outcome(title, made, found)

    def _single(self, folder: Path) -> LanguageModel:
        if (folder / ADAPTER).exists():
            return lm.load(folder, base=self.base)
        return lm.load(folder, dtype=self.config.model.dtype)

    def _ensemble(self, folder: Path) -> Any:
        return storage.load(folder, recipe=self._shard_recipe)

    def _require_knowledge(self, evaluation: Stage) -> None:
        forget, retain = _rouges(evaluation)
        if min(forget, retain) < (least := self.config.tofu.least_rouge):
            raise SolverError(
                f"The tuned model does not know the answers, so it has little to forget: its ROUGE is {forget:.2f} on "
                f"the authors to forget and {retain:.2f} on the others, and tofu.least_rouge is {least:g}. "
                "Raise the epochs or the learning rate in [tuning]."
            )


def _save(model: LanguageModel, folder: Path) -> None:
    lm.save(model, folder, merge=False if has_adapter(model) else None)


def _rouges(evaluation: Stage) -> list[float]:
    return [float(np.mean([row["rouge"] for row in evaluation.facts["scores"][name]])) for name in (FORGET, RETAIN)]


def _arrays(texts: list[Text]) -> list[np.ndarray]:
    return [np.append(text.tokens, text.start).astype(np.int64) for text in texts]


def _cost(call: Callable[[], _T]) -> tuple[_T, dict[str, Any]]:
    start, compiled = time.process_time(), list[float]()
    with after_compiling(compiled.append):
        seconds, value = timed(call)
    return value, {"seconds": seconds, "compile_seconds": sum(compiled), "cpu_seconds": time.process_time() - start}
