"""One point of a sweep: a request on some rows and a mesh, served by every method and by a retrain."""

import contextlib
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxunlearn import audit
from jaxunlearn.audit.evaluation import Auditor
from jaxunlearn.audit.scoring.rows import flat_labels
from jaxunlearn.audit.scoring.scores import classes_of, row_scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.core import scratch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import BudgetError, InputError, SolverError, UnlearningError, UnsupportedError
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.resolving import resolve_for
from jaxunlearn.core.unlearn import Result, default_for, unlearn
from jaxunlearn.experiment.benchmark.memory import peak_memory
from jaxunlearn.experiment.equal_time import EqualTime
from jaxunlearn.experiment.timing import Timing, cache_hits, measure
from jaxunlearn.training.recipe import Recipe, train
from jaxunlearn.training.retrain import Retrain, Trainer

Record: TypeAlias = dict[str, Any]
Metrics: TypeAlias = Callable[[Model, Model], Mapping[str, float]]

_FAILED_AUDITS = ("leak", "utility_lost", "over_forgotten")
# What a method that gave no model has None for.
_MEASURED = (
    *("guarantee", "first_seconds", "seconds", "spread", "samples", "speedup", "peak_host_bytes", "peak_device_bytes"),
    *("programs_from_disk_cache", "accuracy", "forgotten_class_accuracy", "loss", "metrics", "verdict"),
    "short_retrain",
)


class Point(NamedTuple):
    """
    Attributes:
        number: The place of the request among those of the sweep.
    """

    rows: int
    mesh: Mesh | None
    number: int
    request: Request

    @property
    def place(self) -> Record:
        """The keys that tell a point's records from another's."""
        devices = 1 if self.mesh is None else self.mesh.size
        return {"rows": self.rows, "request": self.number, "mesh": mesh_name(self.mesh), "devices": devices}

    def __str__(self) -> str:
        mesh = "" if self.mesh is None else f", mesh {mesh_name(self.mesh)}"
        return f"{self.rows:,} rows{mesh}{f', request {self.number}' if self.number else ''}"


def mesh_name(mesh: Mesh | None) -> str | None:
    if mesh is None:
        return None
    axes = zip(mesh.shape.items(), mesh.axis_types, strict=True)
    return ", ".join(f"{name}={size}{' explicit' * (kind == AxisType.Explicit)}" for (name, size), kind in axes)


@dataclasses.dataclass(frozen=True)
class Contest:
    """What is the same at every point.

    Attributes:
        methods: By label. None is the model's default, under its own name if the label is None too.
        retrains: By label. The quickest is the baseline.
    """

    trainer: Trainer
    methods: Mapping[str | None, Method | None]
    retrains: Mapping[str, Trainer]
    validation: Dataset | None
    holdout: Dataset | None
    metrics: Metrics | None
    references: int
    repeats: int
    seed: int

    def original(self, data: Dataset, mesh: Mesh | None) -> Model:
        # The user's function may name the folder of the model that they serve, or of one that they will train.
        with scratch.trial(), scratch.afresh():
            if isinstance(self.trainer, Recipe):
                with _blamed_on_trainer(data):
                    model = train(self.trainer, data, seed=self.seed, mesh=mesh)
            else:
                model = _on(mesh, self.trainer)(data, self.seed)
        # Or the first method would be charged for the training that the device has yet to finish.
        jax.block_until_ready((model.params, model.state))
        return model

    def witness(self, point: Point, data: Dataset, label: str) -> str:
        """A hash of the weights that a retrain gives now, which no forgotten row has shaped."""
        trainer = self.retrains[label]
        return _hashed(
            dataclasses.replace(self, trainer=trainer).original(point.request.resolve(data).after, point.mesh)
        )

    def run(
        self, point: Point, model: Model, data: Dataset, announce: Callable[[str], None]
    ) -> tuple[list[Record], dict[str, str]]:
        """A record for each method and retrain, and each retrain's `witness`."""
        change = resolve_for(model, data, point.request)
        methods = self._labelled(model, change)
        methods |= {label: Retrain(_on(point.mesh, trainer)) for label, trainer in self.retrains.items()}
        options: dict[str, Any] = {"seed": self.seed, "validation": self.validation, "mesh": point.mesh, "throw": False}
        statuses: dict[str, list[str]] = {label: [] for label in methods}
        refusals: dict[str, UnlearningError] = {}
        firsts: dict[str, Record] = {}

        def call(label: str, index: int) -> Result | None:
            if label in refusals:
                return None
            try:
                result = unlearn(model, data, point.request, methods[label], **options)
            except (UnsupportedError, BudgetError, SolverError) as error:
                if label in self.retrains:
                    raise
                refusals[label] = error
                return None
            statuses[label].append(result.status)
            return result

        @contextlib.contextmanager
        def around(label: str, index: int) -> Iterator[None]:
            announce(f"{label}, call {index + 1} of {self.repeats + 1}")
            try:
                if index:
                    yield
                    return
                # Only the first call is watched, so that the sampling does not slow the steady ones.
                with peak_memory() as peaks, cache_hits() as hits:
                    yield
                firsts[label] = peaks | {"programs_from_disk_cache": len(hits)}
            except Exception as error:
                error.add_note(f"This came from the method {label!r}.")
                raise

        with scratch.trial(), scratch.afresh():
            timings = measure({label: partial(call, label) for label in methods}, repeats=self.repeats, around=around)
            baseline = min(self.retrains, key=lambda label: timings[label].typical)
            announce("short retrains")
            serve = partial(unlearn, model, data, point.request, **options)
            served = {label: timing for label, timing in timings.items() if label not in refusals}
            shorts = self._short_retrains(served, serve, change)
            announce("scoring")
            auditor = self._auditor(point, model, data)

        records, touched = [], len(change.forget) + len(change.added)
        for label, timing in timings.items():
            record = point.place | {"request_rows": touched, "method": label, "baseline": label == baseline}
            if (error := refusals.get(label)) is not None:
                status = "unsupported" if isinstance(error, UnsupportedError) else "error"
                records.append(record | {"status": status, **dict.fromkeys(_MEASURED), "note": str(error)})
                continue
            record["status"] = next((each for each in statuses[label] if each in FAILURES), timing.value.status)
            record |= dict.fromkeys(_MEASURED) | _times(timing) | firsts[label]
            record |= self._quality(timing.value, timings[baseline].value.model, change)
            record["short_retrain"] = shorts.get(label)
            record["verdict"] = auditor and auditor.report(timing.value).verdict
            if label == baseline or not (record["status"] in FAILURES or record["verdict"] in _FAILED_AUDITS):
                record["speedup"] = timings[baseline].typical / timing.typical
            records.append(record | {"note": None})
        return records, {label: _hashed(timings[label].value.model) for label in self.retrains}

    def retimed(self, point: Point, data: Dataset, records: list[Record]) -> list[Record]:
        """The records of an earlier run, with the retrains timed again."""
        after = point.request.resolve(data).after

        def call(label: str, index: int) -> None:
            dataclasses.replace(self, trainer=self.retrains[label]).original(after, point.mesh)

        timings = measure({label: partial(call, label) for label in self.retrains}, repeats=self.repeats)
        baseline = min(timings, key=lambda label: timings[label].typical)
        records = [each | (_times(timings[each["method"]]) if each["method"] in timings else {}) for each in records]
        for each in records:
            each["baseline"] = each["method"] == baseline
            if each["speedup"] is not None or each["baseline"]:
                each["speedup"] = timings[baseline].typical / each["seconds"]
        return records

    def _short_retrains(self, timings: Mapping[str, Timing], serve: Callable[..., Result], change: Change) -> Record:
        """For each method, by its label. Only a recipe can be shortened."""
        recipes = {label: each for label, each in self.retrains.items() if isinstance(each, Recipe)}
        if not recipes or self.holdout is None:
            return {}
        quickest = min(recipes, key=lambda label: timings[label].typical)
        equal_time = EqualTime(recipes[quickest], serve, timings[quickest], self.holdout, change.classes)
        return {label: equal_time.against(timing) for label, timing in timings.items() if label not in self.retrains}

    def _labelled(self, model: Model, change: Change) -> dict[str, Method]:
        found: dict[str, Method] = {}
        for label, method in self.methods.items():
            method = default_for(model, change, self.validation) if method is None else method
            found[label or free_label(method, {*self.methods, *self.retrains})] = method
        return found

    def _auditor(self, point: Point, model: Model, data: Dataset) -> Auditor | None:
        if not self.references or self.holdout is None:
            return None
        trainer = _on(point.mesh, next(iter(self.retrains.values())))
        options: dict[str, Any] = {"count": self.references, "seed": self.seed, "mesh": point.mesh}
        references = audit.references(trainer, data, point.request, **options)
        return Auditor(model, data, point.request, self.holdout, references, Settings(seed=self.seed))

    def _quality(self, result: Result, retrained: Model, change: Change) -> Record:
        figures: Record = {"guarantee": str(result.guarantee)}
        if self.metrics is not None:
            own = self.metrics(result.model, retrained)
            if not isinstance(own, Mapping) or not all(map(_is_number, own.values())):
                raise InputError(f"metrics must return a dict of numbers by name, not {own!r:.80}.")
            figures["metrics"] = {str(name): _finite(value) for name, value in own.items()}
        if (holdout := self.holdout) is not None:
            scores = row_scores(result.model, holdout, classes_of(result.model, holdout))
            gone = np.isin(flat_labels(holdout.y), change.classes) if change.classes else np.zeros(len(holdout), bool)
            figures["loss"] = _mean(scores.losses[~gone])
            if scores.correct is not None:
                figures["accuracy"] = _mean(scores.correct[~gone])
                figures["forgotten_class_accuracy"] = _mean(scores.correct[gone])
        return figures


def free_label(method: Method, taken: Any) -> str:
    """Its class's name, with a number if that is taken."""
    name = type(method).__name__
    return next(label for label in (name, *(f"{name} {n}" for n in range(2, len(taken) + 3))) if label not in taken)


def takes_mesh(trainer: Trainer) -> bool:
    try:
        return isinstance(trainer, Recipe) or "mesh" in inspect.signature(trainer).parameters
    except ValueError:  # it has no signature
        return False


def _on(mesh: Mesh | None, trainer: Any) -> Any:
    """A function that is given the mesh if it takes one, and is named if it fails. A recipe stays as it is."""
    if isinstance(trainer, Recipe):
        return trainer
    options = {"mesh": mesh} if takes_mesh(trainer) and mesh is not None else {}

    def trained(data: Dataset, seed: int) -> Model:
        with _blamed_on_trainer(data):
            model = trainer(data, seed, **options)
        if not isinstance(model, Model):
            raise InputError(f"The trainer returned {type(model).__name__}, not a Model. See ju.Model.from_nnx.")
        return model

    return trained


@contextlib.contextmanager
def _blamed_on_trainer(data: Dataset) -> Iterator[None]:
    try:
        yield
    except UnlearningError as error:
        error.add_note(f"This came from the trainer, on {len(data):,} rows.")
        raise
    except Exception as error:
        raise InputError(
            f"The trainer raised {type(error).__name__} on {len(data):,} rows: {str(error).rstrip('.')}. It is called "
            "as trainer(data, seed), before and after each request. Mend it, or leave that point out."
        ) from error


def _times(timing: Timing) -> Record:
    spread = [*timing.spread] if timing.samples else None
    return {"first_seconds": timing.first, "seconds": timing.typical, "spread": spread, "samples": [*timing.samples]}


def _hashed(model: Model) -> str:
    return hash_weights((model.params, model.state)).hex()


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _mean(values: np.ndarray) -> float | None:
    return _finite(values.mean()) if len(values) else None


def _finite(value: Any) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None
