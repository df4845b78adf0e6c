"""Bringing shards up to date: each goes on from its last sound checkpoint, and they run side by side."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.history import History
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.scratch import initial_model
from jaxunlearn.sisa.checkpoints import Checkpoints, InFolder
from jaxunlearn.sisa.layout import Names, Placed, Stage, name_of, stage_epochs
from jaxunlearn.training.augment import Pinned
from jaxunlearn.training.digests import StepDigests, digest_of
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Carry, Descent, finished, progress_bar, require_floats, widened
from jaxunlearn.training.many import threads_for
from jaxunlearn.training.placement import on_host, stack_mesh
from jaxunlearn.training.probe import Probe, probe
from jaxunlearn.training.processes import failing_together, from_all, is_first
from jaxunlearn.training.recipe import MeanLoss, Recipe, require_finite_loss
from jaxunlearn.training.schedule import PROBES, for_steps, made
from jaxunlearn.training.stacked import StackedRun, run_stacked

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """How the shards' models are made.

    Attributes:
        template: Shard 0's initial model. Its function and loss serve every shard.
        pin: The recipe's fingerprint, which keeps a program that was compiled for another from being used.
    """

    recipe: Recipe
    seed: int
    template: Model
    pin: str | None = None

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> "Members":
        template = initial_model(recipe, _key(seed, Stage(0, 0))).replace(history=History())
        require_floats(template)
        return cls(recipe, seed, _on_host(template))

    def initial(self, shard: int) -> Model:
        built = initial_model(self.recipe, _key(self.seed, Stage(shard, 0)))
        return _on_host(self.template.replace(params=built.params, state=built.state))

    def feed(self, rows: Dataset, stage: Stage) -> Feed:
        feed = Feed.of(self.template, rows, self.recipe.batch_size, (self.seed, *stage))
        return dataclasses.replace(feed, full=True)

    def fingerprint(self, data: Dataset) -> str | None:
        """Of what a step computes. None if that cannot be told."""
        with precision_scope(self.template):
            descent = Descent(MeanLoss(self.recipe.augment), made(self.recipe.optimizer, PROBES[0]))
            feed = self.feed(data[:1], Stage(0, 0))
            # An optimiser may keep its settings in its state.
            settings = digest_of(descent.start(jax.tree.map(_blank, self.template)).optimizer_state)
        step = StepDigests()(descent, self.template, feed)
        return step and name_of(step, settings)

    def probe(self, data: Dataset) -> Probe:
        """Only the shapes and dtypes of the rows are used. A step that calls back into Python may not repeat itself."""
        with precision_scope(self.template):
            like = batches.take(self.feed(data[:1], Stage(0, 0)).read(range(1)), 0)
        descent = Descent(self.objective, made(self.recipe.optimizer, PROBES[0]))
        return probe(descent, self.template, like, network=bool(self.pin))

    @property
    def objective(self) -> MeanLoss:
        return MeanLoss(Pinned(self.recipe.augment, frozenset({str(self.pin)})))


class Progress(NamedTuple):
    """
    Attributes:
        members: The final model of each shard that was asked for.
        stages: Those that were trained.
        damaged: Why each checkpoint that should have served did not.
    """

    members: dict[int, Model]
    stages: list[Stage]
    steps: int
    damaged: list[str]


class _ReadyStage(NamedTuple):
    descent: Descent
    start: Carry
    run: StackedRun


def catch_up(
    members: Members,
    placed: Placed,
    shards: Sequence[int],
    names: Names,
    checkpoints: Checkpoints,
    *,
    expected: Names | None = None,
    mesh: Mesh | None,
    progress: bool,
) -> Progress:
    """Train those shards to their last stage, and write the checkpoints on the way.

    Args:
        expected: The checkpoints that should exist, whose absence is worth a warning.
    """
    mesh, damaged = stack_mesh(mesh), list[str]()
    # A mesh that the caller has made current would clash with ours.
    with precision_scope(members.template), jax.set_mesh(None), ThreadPoolExecutor(1) as disk:
        latest, pending, writes, failed = {}, {}, list[Future[None]](), list[Future[None]]()
        for shard in shards:
            known = expected[shard] if expected else ()
            done, latest[shard] = _last_sound(members, shard, names[shard], known, checkpoints, damaged)
            pending[shard] = [Stage(shard, number) for number in range(done + 1, placed.layout.slices + 1)]
        from_all(mesh, "")  # no process writes until all have seen the folder as it was

        def keep(stage: Stage, member: Model) -> None:
            latest[stage.shard] = member
            if isinstance(checkpoints, InFolder) and not is_first(mesh):
                return
            # Writing goes on beside the next stage, and a few may wait their turn.
            writes.append(disk.submit(checkpoints.write, names[stage.shard][stage.number], member))
            while writes and (writes[0].done() or len(writes) > 2 * mesh.size + 8):
                if (write := writes.pop(0)).exception():
                    failed.append(write)
            # Other processes would wait for this one for ever, so among them a failure shows only at the end.
            if failed and not mesh.is_multi_process:
                failed[0].result()

        trainer = Trainer(members, placed, mesh)
        stages = [stage for own in pending.values() for stage in own if trainer.steps(stage)]
        with progress_bar(total := sum(map(trainer.steps, stages)), "Training shards", progress) as bar:
            for stage, member in trainer.run(pending, latest, bar):
                keep(stage, member)
        with failing_together(mesh):
            for write in failed + writes:
                write.result()
    return Progress(latest, stages, total, damaged)


def _last_sound(
    members: Members,
    shard: int,
    names: Sequence[str],
    expected: Sequence[str],
    checkpoints: Checkpoints,
    damaged: list[str],
) -> tuple[int, Model]:
    """The last stage whose checkpoint can be read, and its model; −1 if even the initial weights must be built."""
    for number, name in reversed(list(enumerate(names))):
        if name in expected or checkpoints.holds(name):
            try:
                return number, _on_host(checkpoints.read(name, members.template))
            except StorageError as error:
                damaged.append(f"Shard {shard}, stage {number}: {error}")
                log.warning("A checkpoint is rebuilt from an earlier stage. %s", damaged[-1])
    return -1, members.template


@dataclasses.dataclass(frozen=True)
class Trainer:
    members: Members
    placed: Placed
    mesh: Mesh

    def steps(self, stage: Stage) -> int:
        recipe, rows = self.members.recipe, int(self.placed.sizes[stage.shard, : stage.number].sum())
        return rows and stage_epochs(recipe.epochs, self.placed.layout.slices)[stage.number - 1] * -(
            -rows // recipe.batch_size
        )

    def run(self, pending: dict[int, list[Stage]], latest: dict[int, Model], bar: Any) -> Iterator[tuple[Stage, Model]]:
        """Each stage's model, which the caller must put in `latest` before it asks for the next."""
        queues = self._queues(pending)
        while True:
            for queue in queues:
                while queue and not self.steps(queue[0]):
                    stage = queue.pop(0)
                    yield stage, latest[stage.shard] if stage.number else self.members.initial(stage.shard)
            heads = {at: self._ready(queue[0], latest[queue[0].shard]) for at, queue in enumerate(queues) if queue}
            if not heads:
                return
            for at, member in self._round(heads, bar):
                yield queues[at].pop(0), member

    def through(self, stages: list[Stage], start: Model) -> Model:
        """The model after those stages of one shard. Nothing is kept."""
        latest = {(shard := stages[0].shard): _on_host(start)}
        with precision_scope(self.members.template), jax.set_mesh(None):
            for _, member in self.run({shard: stages}, latest, None):
                latest[shard] = member
        return latest[shard]

    def _queues(self, pending: dict[int, list[Stage]]) -> list[list[Stage]]:
        """The stages for each device or thread, in turn. A shard stays in one queue, and the longest go first."""
        work = {shard: sum(map(self.steps, stages)) for shard, stages in pending.items()}
        threads = 1
        if sum(map(bool, work.values())) > self.mesh.size:
            sample = self.members.feed(self.placed.data[:1], Stage(0, 0)).read(range(1))
            threads = threads_for(self.members.template, batches.take(sample.x, 0), self.mesh)
        queues, loads = [list[Stage]() for _ in range(threads * self.mesh.size)], np.zeros(threads * self.mesh.size)
        for shard in sorted(work, key=lambda shard: -work[shard]):
            queues[at := loads.argmin()] += pending[shard]
            loads[at] += work[shard]
        return queues

    def _ready(self, stage: Stage, member: Model) -> _ReadyStage:
        members, steps, params = self.members, self.steps(stage), widened(member.params)
        optimizer, init = for_steps(members.recipe.optimizer, steps, params)
        run = StackedRun(members.feed(self.placed.rows(stage), stage), range(steps), _key(members.seed, stage))
        start = Carry(params, member.state, init(params), np.zeros((), np.float32))
        return _ReadyStage(Descent(members.objective, optimizer), start, run)

    def _round(self, heads: dict[int, _ReadyStage], bar: Any) -> list[tuple[int, Model]]:
        """One stage from each queue. A device has one model a call, since `vmap` would change the bits."""
        size, template, leader = self.mesh.size, self.members.template, next(iter(heads.values()))
        # Those that need another program wait for a later round.
        heads = {at: head for at, head in heads.items() if head.descent == leader.descent}
        idle = leader._replace(run=leader.run._replace(steps=range(0)))
        places = [first + device for first in sorted({at - at % size for at in heads}) for device in range(size)]
        _, starts, runs = zip(*(heads.get(at, idle) for at in places), strict=True)
        ends = run_stacked(
            leader.descent, template, starts, [runs], self.mesh, size, check=require_finite_loss, bar=bar
        )
        return [(at, _on_host(finished(template, end))) for at, end in zip(places, ends, strict=True) if at in heads]


def _key(seed: int, stage: Stage) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stage.shard), stage.number)


def _on_host(member: Model) -> Model:
    # A Python number takes JAX's dtype, as in `ju.train`, and not NumPy's wider one.
    return jax.tree.map(lambda leaf: on_host(leaf if hasattr(leaf, "dtype") else jax.numpy.asarray(leaf)), member)


def _blank(leaf: Any) -> Any:
    return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else leaf
