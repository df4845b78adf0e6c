"""The one call: its arguments, and the order of its points."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, TypeAlias

from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.audit.reference_models.training import MOST_MODELS
from jaxunlearn.audit.reporting.wording import counted
from jaxunlearn.core.data.dataset import Dataset, export_rows, is_streamed, overlap, require_dataset, restore_rows
from jaxunlearn.core.data.request import Change, Request, require_request
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Method, require_method
from jaxunlearn.experiment.benchmark.journal import Journal
from jaxunlearn.experiment.benchmark.point import Contest, Metrics, Point, Record, free_label, mesh_name, takes_mesh
from jaxunlearn.experiment.benchmark.timings import Timings
from jaxunlearn.training.retrain import Retrain, Trainer

log = logging.getLogger(__name__)

Asking: TypeAlias = Request | Callable[[Dataset], Request]

RETRAIN = "Retrain"


def benchmark(
    trainer: Trainer,
    data: Dataset,
    request: Asking | Sequence[Asking],
    methods: Method | Sequence[Method | None] | Mapping[str, Method | None] | None = None,
    *,
    rows: Iterable[int] | None = None,
    meshes: Iterable[Mesh | None] | None = None,
    validation: Dataset | None = None,
    holdout: Dataset | None = None,
    out: str | os.PathLike[str] | None = None,
    retrain: Trainer | Mapping[str, Trainer] | None = None,
    metrics: Metrics | None = None,
    references: int = 0,
    repeats: int = 3,
    seed: int = 0,
    progress: bool = True,
) -> Timings:
    """Time unlearning against retraining, for each number of rows, mesh and request. Every request is a trial.

    Print the result for a table. Its `records` are a dict for each point and method, and `plot(path)` draws them. A
    method that fails or cannot serve the request is recorded as such, with no speed-up. If the sweep is stopped, by an
    error or by Ctrl-C, the exception's `timings` has the finished points.

    Given a recipe and holdout rows, each method that is not exact is also set against a short retrain of equal time.

    Args:
        trainer: A `Recipe`, or a function `(data, seed) -> Model`. One that also takes `mesh` is given each mesh.
        data: All the training rows.
        request: A `Request`, or a function from a point's Dataset to one. A list of them sweeps the request.
        methods: A list, or a dict by label. None, there too, is the model's default.
        rows: Each point trains on that many of the first rows; by default on all.
        meshes: Each is passed to `unlearn` in turn.
        validation: Unseen rows that the methods may use to stop or tune.
        holdout: Unseen rows for the accuracy, the loss and the audit.
        out: A folder for "timings.json", or a ".json" file. It is written after each point, and the same call
            resumes from it. Points that were timed with anything else are refused.
        retrain: The baseline, if it is not `trainer`. Of a dict of several by label, the quickest counts.
        metrics: `metrics(model, retrained)` gives further numbers by name for each record.
        references: Audit each result against this many retrained models. Eight are advised.
        repeats: The calls after the first, whose median is the steady time. With 0, the first call stands for it.
        seed: For training and for the methods.
        progress: Show a progress bar on standard error.
    """
    require_count("references", references, least=0, most=MOST_MODELS)
    require_count("repeats", repeats, least=0, most=MOST_REPEATS)
    require_count("seed", seed, least=0)
    if references and holdout is None:
        raise InputError(f"references is {references}, but an audit needs unseen rows. Pass holdout.")
    if not (metrics is None or callable(metrics)):
        raise InputError(f"metrics must be a function (model, retrained) -> dict, not {type(metrics).__name__}.")
    retrains = _retrains(trainer, retrain)
    counts = int(references), int(repeats), int(seed)
    contest = Contest(trainer, _methods(methods, retrains), retrains, validation, holdout, metrics, *counts)
    plan = _plan(contest, data, request, rows, meshes)
    journal = None if out is None else Journal(out, contest, plan)
    rows_of = lru_cache(maxsize=1)(partial(_first_rows, data))
    done = {} if journal is None else journal.resumed(rows_of)
    notes = [f"{counted(len(done), 'point')} came from {journal.path}."] if done and journal else []
    if any(point.mesh is not None for point in plan) and not any(map(takes_mesh, retrains.values())):
        notes.append("The trainer takes no mesh, so the retrain was the same on every mesh.")

    def timings() -> Timings:
        return Timings([record for point in plan for record in done.get(point, ())], notes)

    try:
        with tqdm(total=len(plan), initial=len(done), desc="Timing", unit="point", disable=not progress) as bar:
            _run(contest, [point for point in plan if point not in done], rows_of, done, journal, bar)
    except BaseException as error:
        error.timings = timings()  # type: ignore[attr-defined]
        kept = "this error's .timings" if journal is None else f"{journal.path}, from which the same call resumes"
        if done:
            error.add_note(f"The finished points, {len(done)} of {len(plan)}, are kept in {kept}.")
        raise
    return timings()


def _run(
    contest: Contest,
    points: list[Point],
    rows_of: Callable[[int], Dataset],
    done: dict[Point, list[Record]],
    journal: Journal | None,
    bar: tqdm,
) -> None:
    def announce(point: Point, step: str) -> None:
        bar.set_postfix_str(f"{point}: {step}")

    for (count, mesh), group in groupby(points, lambda point: (point.rows, point.mesh)):
        data, model = rows_of(count), None
        for point in group:
            if model is None:
                announce(point, "training")
                model = contest.original(data, mesh)
            done[point], witnesses = contest.run(point, model, data, partial(announce, point))
            if journal is not None:
                journal.add(point, done[point], witnesses)
            bar.update()
            if bar.disable:
                log.info("Timed %s", point)


def _first_rows(data: Dataset, count: int) -> Dataset:
    """On their own if they are in memory: a view shares its table, and the work on that would be charged to it."""
    if count == len(data):
        return data
    return data[:count] if is_streamed(data) else restore_rows(*export_rows(data[:count]))


def _plan(contest: Contest, data: Dataset, request: Any, rows: Any, meshes: Any) -> dict[Point, Change]:
    """Every request is resolved now, so that a mistake in the last point shows before the first is trained."""
    require_dataset("data", data)
    if data.partial:
        raise InputError("A retrain needs all the training rows, but the data is partial.")
    counts = [len(data)] if rows is None else _several("rows", rows, "[10_000, 100_000]")
    for count in counts:
        require_count("Each of rows", count)
        if count > len(data):
            raise InputError(f"rows asks for {count:,}, but the data has only {len(data):,}. Ask for fewer.")
    meshes = [None] if meshes is None else _several("meshes", meshes, "[None, mesh]")
    if others := [each for each in meshes if not (each is None or isinstance(each, Mesh))]:
        raise InputError(f"Each of meshes must be a jax.sharding.Mesh or None, not {others[0]!r:.60}.")
    if len(set(names := list(map(mesh_name, meshes)))) < len(names):
        raise InputError(f"Two of meshes have the same axes: {listed(names)}. Leave one out, or rename an axis.")
    for name, unseen in (("validation", contest.validation), ("holdout", contest.holdout)):
        if unseen is not None:
            require_dataset(name, unseen)
            if not len(unseen):
                raise InputError(f"{name} has no rows. Leave it out, or pass some.")
            if len(shared := overlap(data[: max(counts)], unseen)):
                raise InputError(f"{name} must be unseen, but it holds the training rows with ids {listed(shared)}.")
    asked = _several("request", request, "") if isinstance(request, list | tuple) else [request]
    plan: dict[Point, Change] = {}
    for count in sorted(set(map(int, counts))):
        resolved = [_resolved(each, data if count == len(data) else data[:count]) for each in asked]
        for mesh in meshes:
            plan |= {Point(count, mesh, number, each): change for number, (each, change) in enumerate(resolved)}
    return plan


def _resolved(asking: Asking, data: Dataset) -> tuple[Request, Change]:
    try:
        request = asking(data) if callable(asking) else asking
        require_request(request)
        change = request.resolve(data)
        if not len(change.after):
            raise InputError("The request leaves nothing to train on.")
    except Exception as error:
        error.add_note(f"This came from the request, on the first {len(data):,} rows.")
        raise
    return request, change


def _several(name: str, values: Any, example: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, such as {example}, not {values!r:.60}.")
    if not (found := list(values)):
        raise InputError(f"{name} is empty, so there is nothing to time.")
    return found


def _retrains(trainer: Trainer, retrain: Any) -> dict[str, Trainer]:
    found = dict(retrain) if isinstance(retrain, Mapping) else {RETRAIN: trainer if retrain is None else retrain}
    _require_labels("retrain", _several("retrain", found, ""), ())
    for each in (trainer, *found.values()):
        Retrain(each)  # refuses what is no trainer
    return found


def _methods(methods: Any, retrains: Mapping[str, Trainer]) -> dict[str | None, Method | None]:
    found: dict[str | None, Method | None] = {}
    if isinstance(methods, Mapping):
        _require_labels("methods", methods, retrains)
        found.update(methods)
    else:
        for each in methods if isinstance(methods, list | tuple) else [methods]:
            # The baseline is timed anyway.
            if not (isinstance(each, Retrain) and any(each.trainer is trainer for trainer in retrains.values())):
                found[None if each is None else free_label(each, {*found, *retrains})] = each
    for each in found.values():
        if each is not None:
            require_method(each)
    return found


def _require_labels(name: str, labels: Iterable[Any], taken: Any) -> None:
    for label in labels:
        if not (isinstance(label, str) and label):
            raise InputError(f"The keys of {name} are labels, and must be text, not {label!r:.60}.")
        if label in taken:
            raise InputError(f"{label!r} is the label of the retrain. Give the method another.")
