"""Training many models of one recipe at once."""

from collections.abc import Iterator, Sequence
from itertools import chain

import jax
import joblib
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.layout import chosen_mesh
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.training.digests import StepDigests
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Signature, finished, progress_bar
from jaxunlearn.training.placement import stack_mesh
from jaxunlearn.training.programs import loops_well, working_values
from jaxunlearn.training.recipe import Recipe, Run, completed, require_finite_loss, require_trainable
from jaxunlearn.training.stacked import StackedRun, run_stacked

_MOST_TOGETHER = 32
# Sizes in `working_values`. A CPU gains from vmap only while a step's fixed costs matter, and no more beyond four.
_CPU_TOGETHER, _CPU_SMALL = 4, 1 << 17
# Past this XLA spreads one step over the cores. Below it, one thread can feed about this many others.
_CPU_THREADS, _CPU_LARGE = 8, 1 << 25
# With gradients and an optimiser's state, about 2 GB of an accelerator.
_ACCELERATOR_VALUES = 1 << 27


def train_groups(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    seeds: Sequence[int],
    *,
    mesh: Mesh | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Iterator[list[Model]]:
    """Yield `train(recipe, datasets[i], seed=seeds[i])` for each i in order, in the groups that trained at once.

    Each model has the initial weights, batches and keys that `train` gives it. Only the rounding differs, and that
    depends on how many models share a device.

    Args:
        datasets: With equal numbers of rows; usually views of one Dataset.
        mesh: Spread the models over these devices. Each model stays on one. But if the recipe shards its weights,
            the models train in turn, each over the whole mesh.
        together: How many models a device trains at once, under `vmap`. By default this follows from the model's size
            and the backend, and on a CPU each core trains that many.
        progress: Show a progress bar on standard error.
    """
    require_many(recipe, datasets, seeds, together)
    given, mesh = mesh, stack_mesh(mesh)
    if not len(seeds):
        return
    runs = (Run.of(recipe, data, seed) for data, seed in zip(datasets, seeds, strict=True))
    leader, digests = next(runs), StepDigests()
    if shards.any_split(leader.model) or leader.model.is_language:
        yield from ([completed(run, chosen_mesh(given), progress=progress)] for run in chain([leader], runs))
        return
    width, threads = layout(leader.model, leader.feed, mesh, len(seeds), together)
    group, size = [leader], mesh.size * width
    with progress_bar(len(seeds) * leader.steps, f"Training {len(seeds)} models", progress) as bar:
        # Until the leader's program has run once, it need be no wider than its first group.
        compiled = False
        for run in chain(runs, [None]):
            alike = run is not None and _alike(leader, run, digests)
            if len(group) == size * threads or not alike:
                needed = -(-len(group) // mesh.size) * mesh.size
                yield _trained(leader, group, size if compiled else min(size, needed), mesh, bar)
                group, compiled = [], alike
            if run is not None:
                leader = leader if alike else run
                group.append(run)


def require_many(recipe: Recipe, datasets: Sequence[Dataset], seeds: Sequence[int], together: int | None) -> None:
    if isinstance(datasets, Dataset):
        raise InputError("datasets must be a list with a Dataset for each seed. Pass [data] * len(seeds).")
    if len(datasets) != len(seeds):
        raise InputError(f"There are {len(datasets)} data sets but {len(seeds)} seeds. Pass one of each for a model.")
    for data, seed in zip(datasets, seeds, strict=True):
        require_trainable(recipe, data, seed)
    if len(sizes := {len(data) for data in datasets}) > 1:
        raise InputError(
            f"Models that train together need equally many rows, not {listed(sorted(sizes))}. "
            "Cut the data sets to one size, or call ju.train on each."
        )
    if together is not None:
        require_count("together", together)


def _alike(leader: Run, run: Run, digests: StepDigests) -> bool:
    """Whether the leader's program can train `run`."""
    if Signature.of(leader.model) == Signature.of(run.model):
        return frozen.are_equal(leader.model.state, run.model.state)
    # A build that defines its own functions returns new ones each time, and they may hold values drawn from its key.
    trees = {jax.tree.structure((each.model.params, each.model.state)) for each in (leader, run)}
    step = digests(leader.descent, leader.model, leader.feed)
    return len(trees) == 1 and step is not None and step == digests(run.descent, run.model, run.feed)


def layout(model: Model, feed: Feed, mesh: Mesh, count: int, together: int | None = None) -> tuple[int, int]:
    """The models that one call of the program has on each device, and how many such calls run at once."""
    share = -(-count // mesh.size)
    if together is not None:
        return min(together, share), 1
    with precision_scope(model):
        x = batches.take(feed.sample().x, 0)
        values, loops, threads = working_values(model, x), loops_well(model, x), threads_for(model, x, mesh)
    if mesh.devices[0].platform != "cpu":
        most = int(np.clip(_ACCELERATOR_VALUES // values, 1, _MOST_TOGETHER))
    else:
        most = _CPU_TOGETHER if loops and values <= _CPU_SMALL else 1
    # Calls of even width, so that little of the last is padding.
    return -(-share // -(-share // most)), threads


def threads_for(model: Model, x: Batch, mesh: Mesh) -> int:
    """How many calls of a training program to run at once, for batches like `x`."""
    if mesh.devices[0].platform != "cpu" or mesh.is_multi_process or working_values(model, x) > _CPU_LARGE:
        return 1
    return int(np.clip(joblib.cpu_count() // mesh.size, 1, _CPU_THREADS))


def _trained(leader: Run, runs: list[Run], size: int, mesh: Mesh, bar: tqdm) -> list[Model]:
    starts = (leader.descent.start(run.model) for run in runs)
    stretches = ([StackedRun(run.feed, steps, run.key) for run in runs] for steps in leader.stretches())
    ends = run_stacked(
        leader.descent,
        leader.model,
        starts,
        stretches,
        mesh,
        size,
        repeatable=False,
        check=require_finite_loss,
        bar=bar,
    )
    with precision_scope(leader.model), jax.set_mesh(None):
        return [run.credited(finished(run.model, end)) for run, end in zip(runs, ends, strict=True)]
