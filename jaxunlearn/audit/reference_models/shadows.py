"""Shadow models: what training on a row, and then unlearning it, does to that row's score."""

import dataclasses
import os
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
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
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
    """

    holdout_rows: np.ndarray
    members: np.ndarray
    trained: np.ndarray
    unlearned: np.ndarray | None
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
    method: Method | None = None,
    validation: Dataset | None = None,
    seed: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    cache: str | os.PathLike[str] | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Shadows:
    """Train the models that online LiRA and U-LiRA need, and keep only their scores. Pass the result to `evaluate`.

    The forget rows are pooled with as many holdout rows. Each model trains on the retain rows and half of the pool,
    and each pooled row is in half of the models.

    Args:
        count: An even number of models, at least 4.
        method, validation: For U-LiRA, each model then unlearns its half of the pool with this method.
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
    rows, rng = scored_rows(change, request, holdout), np.random.default_rng(seed)
    size = min(len(rows.forget), len(holdout))
    chosen = np.sort(rng.choice(len(holdout), size - (len(rows.forget) + size) % 2, replace=False))
    joined, pooled = _joined(change, rows, chosen), len(rows.forget) + len(chosen)
    halves = [rng.permutation(pooled) < pooled // 2 for _ in range(count // 2)]
    members = np.stack([side for half in halves for side in (half, ~half)])
    datasets = [joined[np.concatenate([half, np.ones(len(change.retain), bool)])] for half in members]

    def signals(model: Model) -> np.ndarray:
        return row_scores(model, joined[:pooled], classes_of(model, joined[:pooled])).signal

    before, after, seeds = [], [], member_seeds(seed, count, "shadows")
    options: dict[str, Any] = {"mesh": mesh, "progress": progress}
    for number, (model, _) in enumerate(trained(trainer, datasets, seeds, cache=cache, together=together, **options)):
        before.append(signals(model))
        if method is not None:
            own = Request.rows(np.flatnonzero(members[number]))
            settings: dict[str, Any] = {**options, "seed": seeds[number], "validation": validation}
            result = unlearn(model, datasets[number], own, method, throw=False, **settings)
            after.append(signals(result.model))
    return Shadows(chosen, members, np.stack(before), np.stack(after) if after else None, identity(rows))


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
