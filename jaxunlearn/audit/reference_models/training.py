"""The models that an audit trains from scratch: many at once, and not again if a cache holds them."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.models.layout import require_mesh
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.scratch import afresh, trial
from jaxunlearn.training.fingerprint import Fingerprints
from jaxunlearn.training.many import require_many, train_groups
from jaxunlearn.training.recipe import Recipe, Run, with_history
from jaxunlearn.training.retrain import Trainer

log = logging.getLogger(__name__)

MOST_MODELS = 10_000
_SMALLEST_SEED = 2**24


class Trained(NamedTuple):
    """A model and its cost.

    Attributes:
        seconds: The wall time of the group it was trained in, divided by the group's models. None from the cache.
    """

    model: Model
    seconds: float | None


def member_seeds(seed: int, count: int, purpose: str) -> list[int]:
    """Distinct seeds from 2**24 to 2**31, unrelated between purposes. A larger count extends the list.

    They are never small, since a reference that shared the original's seed would resemble it more than others do.
    """
    seeds: dict[int, None] = {}
    draw = 0
    while len(seeds) < count:
        digest = hashlib.sha256(f"{int(seed)} {draw} {purpose}".encode()).digest()
        seeds[_SMALLEST_SEED + int.from_bytes(digest[:8]) % (2**31 - _SMALLEST_SEED)] = None
        draw += 1
    return list(seeds)


def trained(
    trainer: Trainer,
    datasets: Sequence[Dataset],
    seeds: Sequence[int],
    *,
    mesh: Mesh | None = None,
    cache: str | os.PathLike[str] | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Iterator[Trained]:
    """Yield a model for each data set and seed, in order. Arguments are checked now, and models trained as needed.

    Args:
        trainer: A `Recipe`, or a function `(data, seed) -> Model`, which is called for one model at a time.
        datasets: For a recipe, with equal numbers of rows.
        mesh, together: For a recipe, as in `train_groups`. A function places its own work.
        cache: A folder that keeps each model under a fingerprint of the recipe, the rows and the seed.
        progress: Show a progress bar on standard error.
    """
    if isinstance(trainer, Recipe):
        require_many(trainer, datasets, seeds, together)
        if mesh is not None:
            require_mesh(mesh)
        train = partial(train_groups, mesh=mesh, together=together, progress=progress)
        if cache is None:
            return _timed(train(trainer, datasets, seeds))
        if jax.process_count() > 1:
            raise InputError("Several processes could disagree about what the cache holds, and hang. Leave cache out.")
        if (folder := atomic.folder_at(cache)).is_file():
            raise InputError(f"cache must be a folder, but {folder} is a file. Choose another path.")
        return _through_cache(trainer, datasets, seeds, folder, train)
    if not callable(trainer):
        raise InputError(f"trainer must be a Recipe or a function (data, seed) -> Model, not {type(trainer).__name__}.")
    if cache is not None:
        raise InputError(
            "cache needs a ju.Recipe: a change in a trainer function could not be noticed, and old models would be "
            "reused. Leave cache out, or keep the models with ju.save."
        )
    models = _one_by_one(trainer, datasets, tqdm(seeds, "Training", unit="model", disable=not progress, leave=False))
    return (
        Trained(with_history(model, data), seconds)
        for (model, seconds), data in zip(_timed(models), datasets, strict=True)
    )


def _one_by_one(
    trainer: Callable[[Dataset, int], Model], datasets: Sequence[Dataset], seeds: Iterable[int]
) -> Iterator[list[Model]]:
    for data, seed in zip(datasets, seeds, strict=True):
        with trial(), afresh():
            model = trainer(data, seed)
        if not isinstance(model, Model):
            raise InputError(f"The trainer returned {type(model).__name__}, not a Model. See ju.Model.from_nnx.")
        yield [model]


def _timed(groups: Iterator[list[Model]]) -> Iterator[Trained]:
    start = perf_counter()
    for group in groups:
        jax.block_until_ready([(model.params, model.state) for model in group])
        seconds = (perf_counter() - start) / len(group)
        while group:
            yield Trained(group.pop(0), seconds)
        # What the caller did with the models meanwhile is not training.
        start = perf_counter()


def _through_cache(
    recipe: Recipe, datasets: Sequence[Dataset], seeds: Sequence[int], folder: Path, train: Callable[..., Any]
) -> Iterator[Trained]:
    fingerprints, jobs = Fingerprints(), list(zip(datasets, seeds, strict=True))
    entries = [folder / fingerprints.of_run(Run.of(recipe, *job)) for job in jobs]
    missing = [at for at, entry in enumerate(entries) if not entry.exists()]
    recipe = fingerprints.pinned(recipe)
    fresh = _timed(train(recipe, [datasets[at] for at in missing], [seeds[at] for at in missing]))
    for at, (entry, (data, seed)) in enumerate(zip(entries, jobs, strict=True)):
        if at in missing:
            member = next(fresh)
        else:
            try:
                # Built with its own seed, since the model's function may hold values drawn from it.
                run = Run.of(recipe, data, seed)
                member = Trained(run.credited(storage.load(entry, like=run.model)), None)
            except StorageError as error:
                log.warning("The cached model %s is damaged, and is trained again. %s", entry, error)
                (member,) = _timed(train(recipe, [data], [seed]))
        if member.seconds is not None:
            storage.save(member.model, entry)
        yield member
