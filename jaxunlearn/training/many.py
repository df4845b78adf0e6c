"""Training many models of one recipe at once."""

from collections.abc import Iterator, Sequence
from itertools import chain

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core import batches
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed, require_count
from jaxunlearn.core.model import Model
from jaxunlearn.training.fingerprint import Fingerprints
from jaxunlearn.training.lanes import Lane, lane_mesh, run_lanes, stacked, unstacked
from jaxunlearn.training.loop import Signature, finished, progress_bar
from jaxunlearn.training.programs import loops_well
from jaxunlearn.training.recipe import Recipe, Run, require_finite_loss, require_trainable

_MOST_TOGETHER = 32
_CPU_WEIGHTS = 1 << 18


def train_many(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    seeds: Sequence[int],
    *,
    mesh: Mesh | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Iterator[Model]:
    """Yield `train(recipe, datasets[i], seed=seeds[i])` for each i in order, training a group at a time.

    Each model has the initial weights, batches and keys that `train` gives it. Only the rounding differs, and that
    depends on how many models share a device.

    Args:
        datasets: With equal numbers of rows; usually views of one Dataset.
        mesh: Spread the models over these devices. Each model stays on one.
        together: How many models a device trains at once. By default it follows from the model and the backend.
        progress: Show a progress bar on standard error.
    """
    return chain.from_iterable(train_groups(recipe, datasets, seeds, mesh=mesh, together=together, progress=progress))


def train_groups(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    seeds: Sequence[int],
    *,
    mesh: Mesh | None = None,
    together: int | None = None,
    progress: bool = False,
) -> Iterator[list[Model]]:
    """As `train_many`, with the models that were trained at once in one list."""
    require_many(recipe, datasets, seeds, together)
    return _groups(recipe, datasets, seeds, lane_mesh(mesh), together, progress)


def require_many(recipe: Recipe, datasets: Sequence[Dataset], seeds: Sequence[int], together: int | None) -> None:
    require_paired(datasets, seeds)
    for data, seed in zip(datasets, seeds, strict=True):
        require_trainable(recipe, data, seed)
    if len(sizes := {len(data) for data in datasets}) > 1:
        raise InputError(
            f"Models that train together need equally many rows, not {listed(sorted(sizes))}. "
            "Cut the data sets to one size, or call ju.train on each."
        )
    if together is not None:
        require_count("together", together)


def require_paired(datasets: Sequence[Dataset], seeds: Sequence[int]) -> None:
    if isinstance(datasets, Dataset):
        raise InputError("datasets must be a list with a Dataset for each seed. Pass [data] * len(seeds).")
    if len(datasets) != len(seeds):
        raise InputError(f"There are {len(datasets)} data sets but {len(seeds)} seeds. Pass one of each for a model.")


def _groups(
    recipe: Recipe, datasets: Sequence[Dataset], seeds: Sequence[int], mesh: Mesh, together: int | None, progress: bool
) -> Iterator[list[Model]]:
    if not len(seeds):
        return
    runs = (Run.of(recipe, data, seed) for data, seed in zip(datasets, seeds, strict=True))
    leader, fingerprints = next(runs), Fingerprints()
    size = mesh.size * _width(leader, mesh, len(seeds), together)
    group, lanes = [leader], 0

    def trained() -> list[Model]:
        # A short last group is padded to the size of those before it, and so runs their program.
        return _trained(leader, group, max(lanes, -(-len(group) // mesh.size) * mesh.size), mesh, bar)

    with progress_bar(len(seeds) * leader.steps, f"Training {len(seeds)} models", progress) as bar:
        for run in runs:
            alike = _alike(leader, run, fingerprints)
            if len(group) == size or not alike:
                yield trained()
                leader, group, lanes = (leader, [], size) if alike else (run, [], 0)
            group.append(run)
        yield trained()


def _alike(leader: Run, run: Run, fingerprints: Fingerprints) -> bool:
    """Whether the leader's program can train `run`."""
    if Signature.of(leader.model) == Signature.of(run.model):
        return True
    # A build that defines its own functions returns new ones each time, and they may hold values drawn from its key.
    shapes = [jax.tree.structure((each.model.params, each.model.state)) for each in (leader, run)]
    step = fingerprints.of_step(leader)
    return shapes[0] == shapes[1] and step is not None and step == fingerprints.of_step(run)


def _width(run: Run, mesh: Mesh, count: int, together: int | None) -> int:
    """Lanes on each device."""
    share = -(-count // mesh.size)
    if together is not None:
        return min(together, share)
    with run.model._precision():
        most = _most_together(run, mesh.local_devices[0])
    # Groups of even size, so that little of the last is padding.
    return -(-share // -(-share // most))


def _most_together(run: Run, device: jax.Device) -> int:
    x = batches.take(run.feed.read(range(1)).x, 0)
    if not loops_well(run.model, x):
        return 1
    weights = sum(np.size(leaf) for leaf in jax.tree.leaves(run.model.params))
    return int(np.clip(_CPU_WEIGHTS // max(weights, 1), 1, _MOST_TOGETHER))


def _trained(leader: Run, runs: list[Run], size: int, mesh: Mesh, bar: tqdm) -> list[Model]:
    padded = runs + runs[:1] * (size - len(runs))
    with leader.model._precision():
        carries = stacked([leader.descent.start(run.model) for run in padded], mesh)
        for steps in leader.stretches():
            lanes = [Lane(run.feed, steps if at < len(runs) else range(0), run.key) for at, run in enumerate(padded)]
            carries = run_lanes(leader.descent, leader.model, carries, lanes, mesh, bar)
            for loss in unstacked(carries.loss):
                require_finite_loss(float(loss), steps.stop)
        ends = unstacked(carries._replace(optimizer_state=None))
        return [finished(run.model, carry) for run, carry in zip(runs, ends, strict=False)]
