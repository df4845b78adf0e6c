"""Shadow models: what training on a row, and then unlearning it, does to that row's score."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxunlearn.audit.reference_models.training import MOST_MODELS, member_seeds, trained
from jaxunlearn.audit.scoring.rows import Groups, identity, resolved, scored_rows
from jaxunlearn.audit.scoring.scores import classes_of, row_scores
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, is_streamed, revoking
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count
from jaxunlearn.core.method import Method, require_method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.scratch import afresh, trial
from jaxunlearn.core.unlearn import unlearn
from jaxunlearn.training.retrain import Trainer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Shadows:
    """The scores of shadow models, as models by rows: the forget rows, and then a sample of the holdout rows.

    Attributes:
        holdout_rows: The positions of that sample.
        members: Whether each model was trained on each row.
        trained: The signals after training.
        unlearned: The signals after each model then unlearned its members; None if no method was given.
        subjects: Those of the forget rows, if the data has any.
    """

    holdout_rows: np.ndarray
    members: np.ndarray
    trained: np.ndarray
    unlearned: np.ndarray | None
    subjects: np.ndarray | None
    # A hash of the scored rows, by which an audit of other rows refuses them.
    identity: int

    def __repr__(self) -> str:
        return f"Shadows({len(self.members)} models, {self.members.shape[1]:,} rows)"


def shadows(
    trainer: Trainer,
    data: Dataset,
    request: Request,
    *,
    holdout: Dataset,
    count: int,
    method: Method | Sequence[Method | None] | None = None,
    validation: Dataset | None = None,
    seed: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    cache: str | os.PathLike[str] | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Any:
    """Train models with and without the forget rows, and keep only their scores. Pass the result to `evaluate`.

    They give it the test of each person and each row, online LiRA, U-LiRA and the bound on ε. The forget rows are
    pooled with as many holdout rows. Each model trains on the retain rows and half of the pool, and each pooled row is
    in half of the models. A subject's rows go in or out together. Nothing is written but `cache`.

    Args:
        count: An even number of models, at least 4. To test a person, 16 are advised.
        method, validation: Each model then unlearns its half of the pool with this method. For a list of methods, the
            models are trained once, and the result is a list with the shadows of each. None in it unlearns nothing.
        trainer, seed, mesh, cache, together, progress: As in `references`.
    """
    require_count("count", count, least=4, most=MOST_MODELS)
    require_count("seed", seed, least=0)
    if count % 2:
        raise InputError(f"count must be even, so that each row is in half of the models; not {count}.")
    change = resolved(data, request)
    if data.partial or change.classes or len(change.replacement):
        raise UnsupportedError(
            "Shadow models need all the training rows, and a request that only deletes rows or subjects. "
            "Audit with references alone."
        )
    methods = list(method) if isinstance(method, Sequence) else [method]
    for each in methods:
        if each is not None:
            require_method(each)
    if not methods:
        raise InputError("method is an empty list. Name the methods, or leave it out for shadows that only train.")
    rows = scored_rows(change, request, holdout)
    chosen, members = _pool(rows, count, np.random.default_rng(seed))
    joined, pooled = _joined(change, rows, chosen), members.shape[1]
    datasets = [joined[np.concatenate([half, np.ones(len(change.retain), bool)])] for half in members]

    def signals(model: Model) -> np.ndarray:
        return row_scores(model, joined[:pooled], classes_of(model, joined[:pooled])).signal

    before, after = np.empty(members.shape), [None if each is None else np.empty(members.shape) for each in methods]
    seeds = member_seeds(seed, count, "shadows")
    options: dict[str, Any] = {"mesh": mesh, "progress": progress}
    # A trainer's or a method's own folder of checkpoints must not get models that have seen the rows.
    with trial(), afresh():
        for number, model in _by_size(trainer, datasets, seeds, cache=cache, together=together, **options):
            before[number] = signals(model)
            settings: dict[str, Any] = {**options, "seed": seeds[number], "validation": validation, "throw": False}
            for each, scores in zip(methods, after, strict=True):
                if scores is not None:
                    own = np.flatnonzero(members[number])
                    result = unlearn(model, datasets[number], Request.rows(own), each, **settings) if len(own) else None
                    scores[number] = signals(result.model if result else model)
    found = [Shadows(chosen, members, before, scores, rows.forget.subjects, identity(rows)) for scores in after]
    return found if isinstance(method, Sequence) else found[0]


def _pool(rows: Groups[Dataset], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The holdout rows that join the pool, and whether each model has each pooled row.

    Each person is mirrored by as many holdout rows, and half of the groups of each size go in. So the models have
    equally many rows, and one person's shadows differ only in having them or their mirror.
    """
    subjects, spare = rows.forget.subjects, len(rows.holdout)
    owners = np.arange(len(rows.forget)) if subjects is None else np.unique(subjects, return_inverse=True)[1]
    sizes = np.bincount(owners)
    mirrors = np.sort(sizes)[np.sort(sizes).cumsum() <= spare]
    if len(mirrors) and np.sum(np.concatenate([sizes, mirrors]) == mirrors[-1]) % 2:
        mirrors = mirrors[:-1]
    chosen = np.sort(rng.choice(spare, mirrors.sum(), replace=False))
    owners = np.concatenate([owners, len(sizes) + rng.permutation(np.repeat(np.arange(len(mirrors)), mirrors))])
    sizes = np.concatenate([sizes, mirrors])
    halves = np.empty((count // 2, len(sizes)), bool)
    for half in halves:
        half[np.lexsort((rng.random(len(sizes)), sizes))] = (np.arange(len(sizes)) + rng.integers(2)) % 2
    return chosen, np.stack([side for half in halves[:, owners] for side in (half, ~half)])


def _by_size(
    trainer: Trainer, datasets: list[Dataset], seeds: list[int], **options: Any
) -> Iterator[tuple[int, Model]]:
    """Each model with its number. They differ in size only if the holdout rows are too few to mirror everyone."""
    sizes = np.array([len(data) for data in datasets])
    for size in np.unique(sizes):
        numbers = np.flatnonzero(sizes == size).tolist()
        models = trained(trainer, [datasets[at] for at in numbers], [seeds[at] for at in numbers], **options)
        yield from zip(numbers, (each.model for each in models), strict=True)


def _joined(change: Change, rows: Groups[Dataset], chosen: np.ndarray) -> Dataset:
    """The pool and then the retain rows, with their positions for ids."""
    parts = [rows.forget, rows.holdout[chosen], change.retain]
    streamed, y = is_streamed(change.retain), batches.concatenate([part.y for part in parts])
    x = _Chained(parts) if streamed else batches.concatenate([part.read() for part in parts])
    weights = None
    if change.before.weights is not None:
        # Holdout rows take the weights of forget rows, or an attack would tell the two apart by weight.
        weights = np.concatenate([rows.forget.weights, rows.forget.weights[: len(chosen)], change.retain.weights])
    return revoking(Dataset(x, y, weights=weights, batched=streamed or None), change.before.revoked)


@dataclasses.dataclass(frozen=True, eq=False)
class _Chained:
    """A source of the parts' rows, one part after another."""

    parts: list[Dataset]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, positions: np.ndarray) -> batches.Batch:
        starts = np.cumsum([0, *map(len, self.parts)])
        which = starts.searchsorted(positions, "right") - 1
        pieces = [part.read(positions[which == at] - starts[at]) for at, part in enumerate(self.parts)]
        return batches.take(batches.concatenate(pieces), which.argsort(kind="stable").argsort())
