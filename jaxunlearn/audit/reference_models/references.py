"""References: the yardstick of every audit."""

import os
import statistics
from typing import Any

import jax

from jaxunlearn.audit.reference_models.training import MOST_MODELS, member_seeds, trained
from jaxunlearn.audit.scoring.rows import Groups, resolved, scored_rows
from jaxunlearn.audit.scoring.scores import WITH_OUTPUTS, Scores
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Request
from jaxunlearn.core.errors import InputError, require_count
from jaxunlearn.core.models.model import Model
from jaxunlearn.training.retrain import Trainer


class References(tuple[Any, ...]):
    """A tuple of references.

    Attributes:
        seeds: The seed of each.
        seconds: The training time for one, with compilation shared among them; None if all came from the cache.
    """

    seeds: list[int]
    seconds: float | None


def references(
    trainer: Trainer,
    data: Dataset,
    request: Request,
    *,
    count: int,
    seed: int = 0,
    mesh: jax.sharding.Mesh | None = None,
    cache: str | os.PathLike[str] | None = None,
    together: int | None = None,
    scores_on: Dataset | None = None,
    progress: bool = False,
) -> References:
    """Retrain `count` models from scratch on the data after the request, each with a seed of its own.

    Args:
        trainer: A `Recipe`, whose models train many at once, or a function `(data, seed) -> Model`.
        data: All the training rows, before the request.
        mesh: Give each of these devices its own models. If the recipe shards its weights, each model gets them all.
        cache: A folder for a recipe's models, by a fingerprint of the recipe, the rows and the seed.
        together: How many models a device trains at once; by default as many as pays.
        scores_on: The audit's holdout rows. Each model is then scored and dropped, and `evaluate` takes the scores
            in its place. Use it when the models do not fit in memory.
        progress: Show a progress bar on standard error.
    """
    require_count("count", count, most=MOST_MODELS)
    require_count("seed", seed, least=0)
    change = resolved(data, request)
    if data.partial:
        raise InputError("References are retrained on all the rows that remain, but the data is partial.")
    rows = None if scores_on is None else scored_rows(change, request, scores_on)
    seeds, kept, times = member_seeds(seed, count, "references"), list[Any](), []
    options: dict[str, Any] = {"mesh": mesh, "cache": cache, "together": together, "progress": progress}
    for model, seconds in trained(trainer, [change.after] * count, seeds, **options):
        kept.append(model if rows is None else reference_scores(model, rows, change.after, len(kept)))
        times += [] if seconds is None else [seconds]
    found = References(kept)
    found.seeds, found.seconds = seeds, statistics.mean(times) if times else None
    return found


def reference_scores(model: Model, rows: Groups[Dataset], after: Dataset, number: int) -> Scores:
    # One trained elsewhere met only zeros in the revoked columns, but does not know to zero them.
    scores = Scores.of(model.replace(history=model.history._replace(revoked=after.revoked)), rows)
    return scores if number < WITH_OUTPUTS else scores.without_outputs()
