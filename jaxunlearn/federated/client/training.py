"""Local training: of one real client, or of many simulated ones at once."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, require_dataset, revoking
from jaxunlearn.core.errors import InputError, UnsupportedError, require_count, require_number
from jaxunlearn.core.models.model import Model, PyTree, aligned_rows, precision_scope
from jaxunlearn.federated.client.optimizers import Masked, Summed, at_step, hurried
from jaxunlearn.federated.messages import Round, Update, class_numbers, client_name
from jaxunlearn.federated.model import SETTLED_STEPS, Algorithm, FederatedModel, Federation, as_federated, settled
from jaxunlearn.federated.weights import leaves_of, masks_of, weights_of
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Carry, Descent, require_floats
from jaxunlearn.training.many import layout
from jaxunlearn.training.placement import on_host, stack_mesh
from jaxunlearn.training.recipe import MeanLoss, Recipe, require_fillable, require_recipe
from jaxunlearn.training.schedule import for_steps
from jaxunlearn.training.stacked import StackedRun, run_stacked
from jaxunlearn.training.statistics import Estimator

_STATISTICS_BATCHES = 4


def client_update(
    model: Model,
    data: Dataset,
    recipe: Recipe,
    *,
    round: int = 0,
    rounds: int = 1,
    seed: int = 0,
    client: int | str | None = None,
    algorithm: Algorithm = "fedavg",
    without: Sequence[int] = (),
    renew_statistics: bool = False,
    share: float = 1.0,
    quick: bool = False,
) -> Update:
    """One client's share of a round. Pruned channels stay at zero.

    The optimiser starts afresh, but its schedule spans all the rounds: it is made for as many steps as this client
    would take in them, and goes on from where this round begins.

    Args:
        data: The client's own rows. If none is left, the update has no weight.
        round: The number of this round, from 0 and below `rounds`.
        client: Its name, which with `seed` decides its batches; by default from `data.clients`.
        algorithm: "fedavg" trains for `recipe.epochs`; "fedsgd" takes one step on the gradient of all the rows.
        without: Leave out the rows of these classes.
        renew_statistics: First replace running statistics, such as BatchNorm's, by those of the rows trained on.
        share: Below 1, these rounds stand in for a training of which they are this share, as in `Restart`. The
            optimiser then runs at a higher rate, which warms up and falls to nothing in place of its own schedule.
        quick: With such a share, use our optimiser for fresh weights instead, as `Recipe.shortened` does.
    """
    require_dataset("data", data)
    require_recipe(recipe)
    require_fillable(recipe, data)
    Federation(rounds, algorithm=algorithm)
    require_count("seed", seed, least=0)
    require_count("round", round, least=0)
    require_number("share", share)
    if share > 1:
        raise InputError(f"share is a share of a training's rounds, so at most 1, not {share!r}.")
    if round >= rounds:
        raise InputError(f"round counts from 0 and must be below rounds, which is {rounds}; not {round}.")
    model, name = as_federated(model), client_name(data, client)
    task = Round(round, rounds, seed, algorithm, class_numbers("without", without), renew_statistics, share, quick)
    return next(local_updates(model, recipe, task, [(name, data)]), None) or Update(name, 0.0, weights_of(model))


@dataclasses.dataclass(frozen=True)
class ShareOfLoss(MeanLoss):
    """A batch's part of the mean loss over all a client's rows, whose own shares are the feed's `extra`."""

    def __call__(self, model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
        (batch,) = rows
        return super().__call__(model, (batch._replace(weights=(batch.weights > 0) * batch.extra),), key, given)


class _ClientRun(NamedTuple):
    client: str
    rows: float
    run: StackedRun
    descent: Descent
    carry: Carry


def local_updates(
    model: FederatedModel,
    recipe: Recipe,
    task: Round,
    clients: Iterable[tuple[str, Dataset]],
    mesh: Mesh | None = None,
    planned: int = 1,
) -> Iterator[Update]:
    """The update of each client that has rows, in order. Only the clients that train at once are in memory.

    Args:
        planned: The clients in a full round. It fixes the program's width, which a drop-out then does not change.
    """
    require_floats(model)
    _require_no_counter(model)
    mesh, start = stack_mesh(mesh), cache(partial(_start, model, recipe, task))
    runs = filter(None, (_client_run(model, recipe, task, name, data, start) for name, data in clients))
    # Where an optimiser's schedule cannot be made data, each step count has a program of its own.
    for _, alike in groupby(runs, lambda each: each.descent):
        first = next(rest := iter(alike))
        width, threads = layout(model, first.run.feed, mesh, planned)
        waiting = chain([first], rest)
        while group := list(islice(waiting, mesh.size * width * threads)):
            yield from _trained(model, group, mesh.size * width, mesh)


def _require_no_counter(model: FederatedModel) -> None:
    """Only floats are averaged, so statistics that are corrected by their count of steps would be read wrongly."""
    for path, leaf in leaves_of(model).items():
        counts = path.startswith("state/batch_stats/") and np.issubdtype(jax.typeof(leaf).dtype, np.integer)
        if counts and np.any(leaf != SETTLED_STEPS):
            raise UnsupportedError(
                f"A federation cannot average statistics that count their steps in {path!r}. Use plain averages."
            )


def _client_run(
    model: FederatedModel, recipe: Recipe, task: Round, name: str, data: Dataset, start: Any
) -> _ClientRun | None:
    if task.without and len(data):
        if not isinstance(data.y, np.ndarray):
            raise UnsupportedError("Leaving out classes needs data with one class label a row.")
        data = data[~np.isin(model.targets(data), task.without)]
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if not weights.any():
        return None
    data = revoking(aligned_rows(model, data), model.revoked)
    seed, summing = (task.seed, zlib.crc32(name.encode())), task.algorithm == "fedsgd"
    shares = (weights / weights.sum()).astype(np.float32) if summing else None
    with precision_scope(model):
        feed = dataclasses.replace(Feed.of(model, data, recipe.batch_size, seed, shares), full=True)
        count = feed.steps_per_epoch * (1 if summing else recipe.epochs)
        key = jax.random.key(np.random.default_rng(seed).integers(2**31))
        run = StackedRun(feed, range(task.round * count, (task.round + 1) * count), key)
        descent, carry = start(count)
        if task.renew_statistics and jax.tree.leaves(model.state):
            x = feed.read(range(min(_STATISTICS_BATCHES, feed.steps_per_epoch))).x
            sample = [batches.take(x, turn) for turn in range(batches.row_count(x))]
            carry = carry._replace(state=settled(Estimator(model, sample, key)(model)).state)
    return _ClientRun(name, float(weights.sum()), run, descent, carry)


def _start(model: FederatedModel, recipe: Recipe, task: Round, count: int) -> tuple[Descent, Carry]:
    """For every client that reads `count` batches in a round."""
    weights, kept, summing = weights_of(model), masks_of(model), task.algorithm == "fedsgd"
    structure = jax.tree.structure(model.params)
    # Every weight is a float, and they come before the state.
    paths = list(weights)[: len(jax.tree.leaves(model.params))]
    params = jax.tree.unflatten(structure, [weights[path] for path in paths])
    steps = 1 if summing else count
    if task.share < 1:
        scheduled, begun = hurried(recipe.optimizer, task, steps, params)
    else:
        scheduled, init = for_steps(recipe.optimizer, task.rounds * steps, params)
        begun = at_step(init(params), task.round * steps)
    masks = [kept.get(path, np.ones(weights[path].shape, bool)) for path in paths]
    optimizer: Any = Masked(scheduled)
    state: Any = begun, jax.tree.unflatten(structure, masks)
    if summing:
        optimizer, state = Summed(optimizer), (state, jax.tree.map(np.zeros_like, params), np.int32(count))
    objective = (ShareOfLoss if summing else MeanLoss)(recipe.augment)
    return Descent(objective, optimizer), jax.tree.map(on_host, Carry(params, model.state, state, np.float32(0)))


def _trained(model: FederatedModel, clients: list[_ClientRun], size: int, mesh: Mesh) -> list[Update]:
    # Runs that share a device take equally many steps, so there the shorter ones stop at a stage's end.
    counts = sorted({len(each.run.steps) for each in clients})
    stages = pairwise([0, *(counts if size > mesh.size else counts[-1:])])
    stretches = ([each.run._replace(steps=each.run.steps[first:last]) for each in clients] for first, last in stages)
    starts = [each.carry for each in clients]
    ends = run_stacked(clients[0].descent, model, starts, stretches, mesh, size, repeatable=False)
    return [
        Update(each.client, each.rows, weights_of(model.replace(params=end.params, state=end.state)))
        for each, end in zip(clients, ends, strict=True)
    ]
