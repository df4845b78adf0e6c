"""Bringing shards up to date: each goes on from its last sound checkpoint, and they run side by side."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.history import History
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.processes import failing_together, from_all, is_first
from jaxunlearn.core.scratch import initial_model, related, require_untuned
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.layout import Names, Placed, Stage, name_of, stage_epochs
from jaxunlearn.training.augment import Pinned
from jaxunlearn.training.closures import Held
from jaxunlearn.training.digests import StepDigests, digest_of
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Carry, Descent, finished, progress_bar, require_floats, widened
from jaxunlearn.training.many import threads_for
from jaxunlearn.training.placement import on_host, stack_mesh
from jaxunlearn.training.probe import Probe, probe
from jaxunlearn.training.recipe import MeanLoss, Recipe, require_finite_loss
from jaxunlearn.training.schedule import PROBES, for_steps, made
from jaxunlearn.training.stacked import StackedRun, run_stacked

log = logging.getLogger(__name__)

_ReadyStage: TypeAlias = tuple[Descent, Carry, StackedRun]


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """How the shards' models are made.

    Attributes:
        template: Shard 0's initial model. Its function and loss serve every shard.
        past: The history that the recipe gave it.
        pin: The recipe's fingerprint, which keeps a program that was compiled for another from being used.
        borrows: Whether the recipe has arrays that it does not draw from its key; None until `vetted`.
        held: What the recipe's training step closes over, once it is `vetted`.
    """

    recipe: Recipe
    seed: int
    template: Model
    past: History
    pin: str | None = None
    borrows: bool | None = None
    held: Held = dataclasses.field(default_factory=Held)

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> "Members":
        require_floats(built := initial_model(recipe, _key(seed, Stage(0, 0))))
        return cls(recipe, seed, to_host(built.replace(history=History())), built.history)

    def require_unseen(self, rows: Dataset) -> None:
        """No request could take these rows out of a base that was tuned on them."""
        require_untuned(self.template.replace(history=self.past), rows)

    def vetted(self, data: Dataset) -> "Members":
        """A replay cannot undo what the initial weights know, so those that were trained on `data` are refused."""
        if self.borrows is not None:
            return self
        self.require_unseen(data)
        other = initial_model(self.recipe, _key(self.seed, Stage(1, 0)))
        fixed = hash_weights(other.params) == hash_weights(self.template.params)
        if fixed and other.history.trained_on == data.fingerprint:
            raise InputError(
                "The recipe starts from a model that was trained on these rows, so no request could remove them. "
                "Make its build(key) return fresh weights."
            )
        held = Held.by(self.recipe, self.template, data)
        return dataclasses.replace(self, borrows=related(self.template, other) or held.anything, held=held)

    def initial(self, shard: int) -> Model:
        built = initial_model(self.recipe, _key(self.seed, Stage(shard, 0)))
        if built.reader != self.template.reader or not frozen.are_equal(built.state, self.template.state):
            raise InputError("The shards share one base and one list of classes, so build(key) must not vary those.")
        state = frozen.filled(built.state, frozen.parts(self.template.state))
        return to_host(self.template.replace(params=built.params, state=state))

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
            like = batches.take(self.feed(data[:1], Stage(0, 0)).sample(), 0)
        descent = Descent(self.objective, made(self.recipe.optimizer, PROBES[0]))
        return probe(descent, self.template, like, network=bool(self.pin) and not self.template.is_language)

    @property
    def objective(self) -> MeanLoss:
        return MeanLoss(Pinned(self.recipe.augment, frozenset({str(self.pin)})))


class Trainer:
    """Trains stages on these rows.

    Attributes:
        damaged: Why each checkpoint that should have served did not.
    """

    def __init__(self, members: Members, placed: Placed, mesh: Mesh | None) -> None:
        self.members, self.placed, self.mesh = members, placed, stack_mesh(mesh)
        self.damaged: list[str] = []

    def steps(self, stage: Stage) -> int:
        recipe, rows = self.members.recipe, int(self.placed.sizes[stage.shard, : stage.number].sum())
        steps_per_epoch = -(-rows // recipe.batch_size)
        return rows and stage_epochs(recipe.epochs, self.placed.layout.slices)[stage.number - 1] * steps_per_epoch

    def catch_up(
        self, shards: Sequence[int], names: Names, checkpoints: Checkpoints, expected: Names = (), *, progress: bool
    ) -> tuple[dict[int, Model], dict[str, Any]]:
        """Train those shards to their last stage, and write the checkpoints on the way.

        Args:
            expected: The checkpoints that should exist, whose absence is worth a warning.

        Returns:
            The final model of each, and the diagnostics of the work.
        """
        mesh, latest, pending = self.mesh, {}, {}
        # A mesh that the caller has made current would clash with ours.
        with precision_scope(self.members.template), jax.set_mesh(None), ThreadPoolExecutor(1) as disk:
            for shard in shards:
                known = expected[shard] if expected else ()
                done, latest[shard] = self._last_sound(shard, names[shard], known, checkpoints)
                pending[shard] = [Stage(shard, number) for number in range(done + 1, self.placed.layout.slices + 1)]
            from_all(mesh, "")  # no process writes until all have seen the folder as it was
            steps = [count for own in pending.values() for count in map(self.steps, own) if count]
            writes, failed = list[Future[None]](), list[Future[None]]()
            with progress_bar(sum(steps), "Training shards", progress) as bar:
                for (shard, number), member in self._run(pending, latest, bar):
                    latest[shard] = member
                    if checkpoints.memory is not None or is_first(mesh):
                        # Writing goes on beside the next stage, and a few may wait their turn.
                        writes.append(disk.submit(checkpoints.write, names[shard][number], member))
                    while writes and (writes[0].done() or len(writes) > 2 * mesh.size + 8):
                        if (write := writes.pop(0)).exception():
                            failed.append(write)
                    # Other processes would wait for this one for ever, so among them a failure shows only at the end.
                    if failed and not mesh.is_multi_process:
                        failed[0].result()
            with failing_together(mesh):
                for write in failed + writes:
                    write.result()
        damaged = {"damaged_checkpoints": self.damaged} if self.damaged else {}
        return latest, {"shards": shards, "stages": len(steps), "steps": sum(steps), **damaged}

    def through(self, stages: list[Stage], start: Model) -> Model:
        """The model after those stages of one shard. Nothing is kept."""
        latest = {(shard := stages[0].shard): to_host(start)}
        with precision_scope(self.members.template), jax.set_mesh(None):
            for _, member in self._run({shard: stages}, latest, None):
                latest[shard] = member
        return latest[shard]

    def _last_sound(
        self, shard: int, names: Sequence[str], expected: Sequence[str], checkpoints: Checkpoints
    ) -> tuple[int, Model]:
        """The last stage whose checkpoint can be read, and its model; −1 if even the initial weights must be built."""
        for number, name in reversed(list(enumerate(names))):
            if name in expected or checkpoints.holds(name):
                try:
                    return number, to_host(checkpoints.read(name, self.members.template))
                except StorageError as error:
                    self.damaged.append(f"Shard {shard}, stage {number}: {error}")
                    log.warning("A checkpoint is rebuilt from an earlier stage. %s", self.damaged[-1])
        return -1, self.members.template

    def _run(self, todo: dict[int, list[Stage]], latest: dict[int, Model], bar: Any) -> Iterator[tuple[Stage, Model]]:
        """Each stage's model, which the caller must put in `latest` before it asks for the next."""
        queues = self._queues(todo)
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

    def _queues(self, pending: dict[int, list[Stage]]) -> list[list[Stage]]:
        """The stages for each device or thread, in turn. A shard stays in one queue, and the longest go first."""
        work = {shard: sum(map(self.steps, stages)) for shard, stages in pending.items()}
        threads = 1
        if sum(map(bool, work.values())) > self.mesh.size and not self.members.template.is_language:
            sample = self.members.feed(self.placed.data[:1], Stage(0, 0)).sample()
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
        start = Carry(params, frozen.hollow(member.state), init(params), np.zeros((), np.float32))
        return Descent(members.objective, optimizer), start, run

    def _round(self, heads: dict[int, _ReadyStage], bar: Any) -> list[tuple[int, Model]]:
        """One stage from each queue. A device has one model a call, since `vmap` would change the bits."""
        size, template, (descent, start, run) = self.mesh.size, self.members.template, next(iter(heads.values()))
        # Those that need another program wait for a later round.
        heads = {at: head for at, head in heads.items() if head[0] == descent}
        idle = descent, start, run._replace(steps=range(0))
        places = [first + device for first in sorted({at - at % size for at in heads}) for device in range(size)]
        _, starts, runs = zip(*(heads.get(at, idle) for at in places), strict=True)
        ends = run_stacked(descent, template, starts, [runs], self.mesh, size, check=require_finite_loss, bar=bar)
        return [(at, to_host(finished(template, end))) for at, end in zip(places, ends, strict=True) if at in heads]


def _key(seed: int, stage: Stage) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stage.shard), stage.number)


def to_host(member: Model) -> Model:
    # A Python number takes JAX's dtype, as in `ju.train`, and not NumPy's wider one.
    return frozen.map_others(lambda leaf: on_host(leaf if hasattr(leaf, "dtype") else jax.numpy.asarray(leaf)), member)


def _blank(leaf: Any) -> Any:
    return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else leaf
