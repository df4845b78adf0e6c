"""Independent descents in one program: spread over devices, and under `vmap` on each.

Every array has a leading model axis and is sharded along it. Only a frozen base is replicated, and nothing is
exchanged, so a model's weights can depend only on its own rows.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.jaxprs import Shapes
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Carry, Descent, Signature, chunk_length, take_steps
from jaxunlearn.training.placement import BY_MODEL, assembled, gathered, local_spans, stacked, unstacked

# call(carries) -> (carries, an array that is ready when they are, and outlives their donation)
_Call: TypeAlias = Callable[[Carry], tuple[Carry, jax.Array]]

# The runs with just the steps of one call, a batch of their form, and the most steps that the call can take.
_Chunk: TypeAlias = tuple[list["StackedRun"], Rows, int]

_ALIGNMENT = 64
# A GPU otherwise adds in any order, and picks its kernels by timing them. Other backends ignore these.
REPEATABLE = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


class StackedRun(NamedTuple):
    """The work of one descent. With no steps it is idle: its carry keeps its bits."""

    feed: Feed
    steps: range
    key: jax.Array


def run_stacked(
    descent: Descent,
    model: Model,
    starts: Iterable[Carry],
    stretches: Iterable[Sequence[StackedRun]],
    mesh: Mesh,
    size: int,
    *,
    repeatable: bool = True,
    check: Callable[[float, int], None] | None = None,
    bar: tqdm | None = None,
) -> list[Carry]:
    """Each start after its runs, without the optimiser's state. Every process makes the same call, and gets them all.

    A model that has a device to itself may have any number of steps, and ends with the same bits whatever the others
    do. Models that share a device round differently, and take equally many steps or none.

    Args:
        model: Gives the function, the loss, the dtypes and the frozen base of them all.
        stretches: Taken in turn, each with a run for each start. A process reads only the feeds of its own devices.
        mesh: From `stack_mesh`.
        size: The models in one call of the program. Idle ones fill the last, so that all calls share the program.
        repeatable: Give the same bits again on a GPU too, with slower kernels. Only a replay needs that.
        check: Gets each model's loss and step count after each stretch.
    """

    def in_stacks(items: Sequence[Any], idle: Any) -> list[list[Any]]:
        padded = [*items, *[idle] * (-len(items) % size)]
        return [padded[span] for span in batches.spans(len(padded), size)]

    advance = _advance_repeatably if repeatable else _advance_freely
    # A mesh that the caller has made current would clash with ours.
    with precision_scope(model), jax.set_mesh(None):
        count = len(starts := list(starts))
        carries = [stacked(own, mesh) for own in in_stacks(starts, starts[0])]
        del starts
        everywhere = partial(shards.put, sharding=NamedSharding(mesh, PartitionSpec()))
        base = jax.tree.map(everywhere, frozen.parts(model.state))
        model = model.replace(state=frozen.filled(model.state, base))
        for runs in stretches:
            stacks = in_stacks(runs, runs[0]._replace(steps=range(0)))
            calls = [_calls(advance, descent, model, *pair, mesh, bar) for pair in zip(carries, stacks, strict=True)]
            carries = _run_in_threads(carries, calls)
            if check is not None:
                for run, loss in zip(runs, np.concatenate([gathered(carry.loss) for carry in carries]), strict=False):
                    check(float(loss), run.steps.stop)
        return [end for carry in carries for end in unstacked(carry._replace(optimizer_state=None))][:count]


def _run_in_threads(carries: Sequence[Carry], calls: Sequence[Iterator[_Call]]) -> list[Carry]:
    """Advance each stack, whose carries are consumed. With several, the mesh must be within this process.

    XLA keeps a small step on one core of a CPU, and runs the calls of one thread in turn. So each stack gets a thread.
    Those only run compiled code: feeds and the user's functions stay in the caller's thread, with its JAX settings.
    """
    if len(calls) == 1:
        (carry,), previous = carries, None
        for call in calls[0]:
            carry, done = call(carry)
            # One chunk ahead, as in `Descent.run`.
            jax.block_until_ready(previous)
            previous = done
        return [carry]
    x64 = jax.config.read("jax_enable_x64")

    def after(earlier: Future[Carry], call: _Call) -> Carry:
        with jax.enable_x64(x64):
            return jax.block_until_ready(call(earlier.result())[0])

    def advanced(thread: ThreadPoolExecutor, start: Carry, own: Iterator[_Call]) -> Iterator[Future[Carry]]:
        yield (latest := thread.submit(lambda: start))
        for call in own:
            earlier, latest = latest, thread.submit(after, latest, call)
            yield latest
            earlier.result()

    with ExitStack() as stack:
        streams = [
            advanced(stack.enter_context(ThreadPoolExecutor(1)), *pair) for pair in zip(carries, calls, strict=True)
        ]
        ends: dict[int, Future[Carry]] = {}
        for turn in zip_longest(*streams):
            ends |= {at: future for at, future in enumerate(turn) if future is not None}
        return [future.result() for future in ends.values()]


def _calls(
    advance: Any, descent: Descent, model: Model, carries: Carry, runs: list[StackedRun], mesh: Mesh, bar: tqdm | None
) -> Iterator[_Call]:
    """For each chunk, the compiled program with its rows bound."""
    own, width = local_spans(mesh, len(runs)), len(runs) // mesh.size
    for span in batches.spans(len(runs), width):
        if len(counts := {len(run.steps) for run in runs[span]} - {0}) > 1:
            raise InputError(
                f"Models on one device must take equally many steps, not {listed(sorted(counts))}. "
                "Give each a device of its own."
            )
    if not any(run.steps for run in runs):
        return
    keys, base, programs = stacked([run.key for run in runs], mesh), frozen.parts(model.state), dict[Shapes, Any]()
    varying = model.reader is not None or model.is_language
    for chunk, sample, length in _single_steps(runs) if varying else _chunks(model, runs, own, width):
        work = (*assembled(mesh, [_block(chunk[span], sample, length) for span in own]), keys)
        if (shapes := Shapes.of(sample)) not in programs:
            programs[shapes] = advance.lower(descent, Signature.of(model), mesh, work, base, carries).compile()
        yield partial(programs[shapes], work, base)
        if bar is not None:
            bar.update(sum(len(run.steps) for run in chunk))


def _chunks(model: Model, runs: list[StackedRun], own: list[slice], width: int) -> Iterator[_Chunk]:
    local = [run for span in own for run in runs[span]]
    # A process whose models are all idle needs the shapes too, to compile the same program.
    sample = next((run for run in local if run.steps), local[0]).feed.read(range(1))
    length = chunk_length(model, (sample,), models=width)
    for steps in batches.spans(max(len(run.steps) for run in runs), length):
        yield [run._replace(steps=run.steps[steps]) for run in runs], sample, length


def _single_steps(runs: list[StackedRun]) -> Iterator[_Chunk]:
    """For batches that differ in length. Padding one to another's would let other rows change its rounding.

    So the models whose next batches have the commonest shape take their step, and the others wait.
    """
    left = {at: run.steps for at, run in enumerate(runs) if run.steps}
    coming = {at: runs[at].feed.read(steps[:1]) for at, steps in left.items()}
    while coming:
        shapes = {at: Shapes.of(rows) for at, rows in coming.items()}
        going = [at for at in shapes if shapes[at] == statistics.mode(shapes.values())]
        steps = [left[at][:1] if at in going else range(0) for at in range(len(runs))]
        yield [run._replace(steps=own) for run, own in zip(runs, steps, strict=True)], coming[going[0]], 1
        for at in going:
            left[at] = left[at][1:]
            del coming[at]
            if left[at]:
                coming[at] = runs[at].feed.read(left[at][:1])


def _advance_stack(
    descent: Descent, signature: Signature, mesh: Mesh, work: tuple[Any, ...], base: Any, carries: Carry
) -> tuple[Carry, jax.Array]:
    def on_device(base: Any, carries: Carry, work: tuple[Any, ...]) -> Carry:
        rows, firsts, counts, keys = work
        width, length = rows.weights.shape[:2]
        # One count for the device: under vmap, a count for each model would select the whole carry at every step.
        most = counts.max()

        def advance(carry: Carry, rows: Rows, first: jax.Array, count: jax.Array, key: jax.Array) -> Carry:
            scales = jnp.ones(length, jnp.float32)
            moved = take_steps(descent, signature, carry, (rows,), scales, first, most, key, base)
            return jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), moved, carry)

        stack = carries, rows, firsts, counts, keys
        if width > 1:
            return jax.vmap(advance)(*stack)
        return jax.tree.map(lambda leaf: leaf[None], advance(*batches.take(stack, 0)))

    # No result is replicated, so there is nothing to check; and the check would ask more of a user's own loops.
    specs = PartitionSpec(), BY_MODEL, BY_MODEL
    carries = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=BY_MODEL, check_vma=False)(
        base, carries, work
    )
    return carries, carries.loss + 0


_advance_freely = jax.jit(_advance_stack, static_argnums=(0, 1, 2), donate_argnums=5)
_advance_repeatably = jax.jit(_advance_stack, static_argnums=(0, 1, 2), donate_argnums=5, compiler_options=REPEATABLE)


def _block(runs: Sequence[StackedRun], sample: Rows, length: int) -> tuple[Rows, np.ndarray, np.ndarray]:
    """What one device needs for a chunk: its models' batches, padded with zeros, their first steps and their counts."""
    block = jax.tree.map(lambda part: _aligned((len(runs), length, *part.shape[1:]), part.dtype), sample)
    for number, run in enumerate(runs):
        rows = run.feed.read(run.steps) if run.steps else batches.take(sample, slice(0))
        if _form(rows) != _form(sample):
            raise InputError(
                f"Models that train together need batches of one form, not {_form(sample)} and {_form(rows)}. "
                "Give them views of one Dataset, each with at least a batch of rows."
            )
        for whole, part in zip(jax.tree.leaves(block), jax.tree.leaves(rows), strict=True):
            whole[number, : len(part)] = part
            whole[number, len(part) :] = 0
    firsts, counts = np.array([(run.steps.start, len(run.steps)) for run in runs], np.int32).T
    return block, firsts, counts


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An unfilled array in JAX's version of `dtype`, at an address where a CPU device can use it without a copy."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)


def _form(rows: Rows) -> Any:
    return jax.tree.map(lambda part: (jax.dtypes.canonicalize_dtype(part.dtype), part.shape[1:]), tuple(rows))
