"""Independent descents, called lanes, in one program: spread over devices, and batched on each.

Every array has a leading lane axis and is sharded along it. Nothing is replicated and nothing is exchanged, so a
lane's weights can depend only on its own rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, StorageError, listed
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Carry, Descent, Signature, chunk_length, flat_mesh, take_steps

# call(carries) -> (carries, an array that is ready when they are, and outlives their donation)
_Call: TypeAlias = Callable[[Carry], tuple[Carry, jax.Array]]

_BY_LANE = PartitionSpec("lanes")
_ALIGNMENT = 64
_MOST_TEXT = 2048
# A GPU otherwise adds in any order, and picks its kernels by timing them. Other backends ignore these.
_REPEATABLE = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


class StackedRun(NamedTuple):
    """The work of one descent. With no steps it is idle: its carry keeps its bits."""

    feed: Feed
    steps: range
    key: jax.Array


def stack_mesh(mesh: Mesh | None) -> Mesh:
    """The devices that hold the lanes, in order. Without a mesh, the default device."""
    if mesh is not None:
        return flat_mesh(mesh, "lanes")
    with jax.set_mesh(None):
        return Mesh(np.array([*jax.device_put(np.float32(0)).devices()]), ("lanes",))


def stacked(trees: Sequence[PyTree], mesh: Mesh | None = None) -> PyTree:
    """One tree with a lane axis. Of n devices, the first holds the first `len(trees) / n` lanes, and so on."""
    mesh = stack_mesh(mesh)
    held = _held(mesh, len(trees))

    def block(numbers: range) -> PyTree:
        return jax.tree.map(lambda *leaves: np.stack(list(map(untyped, leaves))), *(trees[at] for at in numbers))

    return jax.tree.map(retyped, _assembled(mesh, list(held), list(map(block, held.values()))), trees[0])


def unstacked(tree: PyTree) -> list[PyTree]:
    """Each lane's tree, on the default device. If the mesh spans processes, all must call, and each gets them all."""
    leaves, structure = jax.tree.flatten(tree)
    wholes = [_gathered(untyped(leaf)) for leaf in leaves]
    # Copies, or one lane that is kept would keep the memory of them all.
    lanes = jax.device_put([[np.array(part) for part in parts] for parts in zip(*wholes, strict=True)])
    return [jax.tree.unflatten(structure, map(retyped, parts, leaves)) for parts in lanes]


def run_stacked(
    descent: Descent,
    model: Model,
    carries: Carry,
    lanes: Sequence[StackedRun],
    mesh: Mesh | None = None,
    bar: tqdm | None = None,
) -> Carry:
    """Take each lane's steps. `carries` comes from `stacked` on the same mesh, and is consumed.

    A lane that has a device to itself may have any number of steps, and ends with the same bits whatever the other
    lanes do. Lanes that share a device run under `vmap`, which rounds differently, and take equally many steps or none.

    Args:
        model: Gives the function, the loss and the dtypes of every lane.
        lanes: The same in every process. A process reads only the feeds of the lanes on its own devices.
    """
    previous = None
    for call, steps in _calls(descent, model, carries, lanes, stack_mesh(mesh)):
        carries, done = call(carries)
        # One chunk ahead, as in `Descent.run`.
        jax.block_until_ready(previous)
        previous = done
        if bar is not None:
            bar.update(steps)
    return carries


def run_in_parallel(
    descent: Descent,
    model: Model,
    carries: Sequence[Carry],
    lanes: Sequence[Sequence[StackedRun]],
    mesh: Mesh | None = None,
    bar: tqdm | None = None,
) -> list[Carry]:
    """`run_stacked` on several sets of lanes at once, with the same bits. The mesh must be within this process.

    XLA keeps a small step on one core of a CPU, and runs the calls of one thread in turn. So each set gets a thread.
    Those only run compiled code: feeds and the user's functions stay in the caller's thread, with its JAX settings.
    """
    if len(lanes) == 1:
        return [run_stacked(descent, model, carries[0], lanes[0], mesh, bar)]
    x64, mesh = jax.config.read("jax_enable_x64"), stack_mesh(mesh)

    def after(earlier: Future[Carry], call: _Call) -> Carry:
        with jax.enable_x64(x64):
            return jax.block_until_ready(call(earlier.result())[0])

    def advanced(thread: ThreadPoolExecutor, start: Carry, own: Sequence[StackedRun]) -> Iterator[Future[Carry]]:
        yield (latest := thread.submit(lambda: start))
        for call, steps in _calls(descent, model, start, own, mesh):
            earlier, latest = latest, thread.submit(after, latest, call)
            yield latest
            earlier.result()
            if bar is not None:
                bar.update(steps)

    with ExitStack() as stack:
        streams = [
            advanced(stack.enter_context(ThreadPoolExecutor(1)), *job) for job in zip(carries, lanes, strict=True)
        ]
        ends: dict[int, Future[Carry]] = {}
        for turn in zip_longest(*streams):
            ends |= {at: future for at, future in enumerate(turn) if future is not None}
        return [future.result() for future in ends.values()]


def _calls(
    descent: Descent, model: Model, carries: Carry, lanes: Sequence[StackedRun], mesh: Mesh
) -> Iterator[tuple[_Call, int]]:
    """For each chunk, the compiled program with its rows bound, and how many steps it takes over all lanes."""
    held = _held(mesh, len(lanes))
    if len(carries.loss) != len(lanes):
        raise InputError(f"There are {len(lanes)} lanes but {len(carries.loss)} carries. Stack one for each lane.")
    for at in batches.spans(len(lanes), width := len(lanes) // mesh.size):
        if len(counts := {len(lane.steps) for lane in lanes[at]} - {0}) > 1:
            raise InputError(
                f"Lanes on one device must take equally many steps, not {listed(sorted(counts))}. "
                "Give each a device of its own."
            )
    if not (longest := max(len(lane.steps) for lane in lanes)):
        return
    local = [lanes[number] for numbers in held.values() for number in numbers]
    # A process whose lanes are all idle needs the shapes too, to compile the same program.
    sample = next((lane for lane in local if lane.steps), local[0]).feed.read(range(1))
    length = chunk_length(model, (sample,), lanes=width)
    keys, program = stacked([lane.key for lane in lanes], mesh), None
    for span in batches.spans(longest, length):
        chunk = [lane._replace(steps=lane.steps[span]) for lane in lanes]
        blocks = [_block([chunk[number] for number in numbers], sample, length) for numbers in held.values()]
        work = (*_assembled(mesh, list(held), blocks), keys)
        program = program or _advance_lanes.lower(descent, Signature.of(model), mesh, work, carries).compile()
        yield partial(program, work), sum(len(lane.steps) for lane in chunk)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4, compiler_options=_REPEATABLE)
def _advance_lanes(
    descent: Descent, signature: Signature, mesh: Mesh, work: tuple[Any, ...], carries: Carry
) -> tuple[Carry, jax.Array]:
    def on_device(carries: Carry, rows: Rows, firsts: jax.Array, counts: jax.Array, keys: jax.Array) -> Carry:
        width, length = rows.weights.shape[:2]
        # One count for the device: under vmap, a count for each lane would select the whole carry at every step.
        most = counts.max()

        def advance(carry: Carry, rows: Rows, first: jax.Array, count: jax.Array, key: jax.Array) -> Carry:
            moved = take_steps(descent, signature, carry, (rows,), jnp.ones(length, jnp.float32), first, most, key)
            return jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), moved, carry)

        lanes = carries, rows, firsts, counts, keys
        if width > 1:
            return jax.vmap(advance)(*lanes)
        return jax.tree.map(lambda leaf: leaf[None], advance(*batches.take(lanes, 0)))

    # Nothing is replicated, so there is nothing to check; and the check would ask more of a user's own loops.
    carries = jax.shard_map(on_device, mesh=mesh, in_specs=_BY_LANE, out_specs=_BY_LANE, check_vma=False)(
        carries, *work
    )
    return carries, carries.loss + 0


def _block(lanes: Sequence[StackedRun], sample: Rows, length: int) -> tuple[Rows, np.ndarray, np.ndarray]:
    """What one device needs for a chunk: its lanes' batches, padded with zeros, their first steps and their counts."""
    block = jax.tree.map(lambda part: _aligned((len(lanes), length, *part.shape[1:]), part.dtype), sample)
    for number, lane in enumerate(lanes):
        rows = lane.feed.read(lane.steps) if lane.steps else batches.take(sample, slice(0))
        if _form(rows) != _form(sample):
            raise InputError(
                f"Models that train together need batches of one form, not {_form(sample)} and {_form(rows)}. "
                "Give them views of one Dataset, each with at least a batch of rows."
            )
        for whole, part in zip(jax.tree.leaves(block), jax.tree.leaves(rows), strict=True):
            whole[number, : len(part)] = part
            whole[number, len(part) :] = 0
    firsts, counts = np.array([(lane.steps.start, len(lane.steps)) for lane in lanes], np.int32).T
    return block, firsts, counts


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An unfilled array in JAX's version of `dtype`, at an address where a CPU device can use it without a copy."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)


def _form(rows: Rows) -> Any:
    return jax.tree.map(lambda part: (jax.dtypes.canonicalize_dtype(part.dtype), part.shape[1:]), tuple(rows))


def _held(mesh: Mesh, lanes: int) -> dict[Any, range]:
    """The numbers of the lanes on each of this process's devices."""
    width, spare = divmod(lanes, mesh.size)
    if spare or not width:
        raise InputError(f"{lanes} lanes cannot be shared equally among {mesh.size} devices. Add idle ones.")
    local = set(mesh.local_devices)
    return {device: range(at * width, (at + 1) * width) for at, device in enumerate(mesh.devices) if device in local}


def _assembled(mesh: Mesh, devices: list[Any], blocks: list[PyTree]) -> PyTree:
    """The global arrays of which these devices hold these blocks. No block goes anywhere else."""
    sharding = NamedSharding(mesh, _BY_LANE)
    if mesh.size == 1:
        return jax.device_put(blocks[0], sharding)  # one call for all the leaves is several times quicker

    def whole(*shards: jax.Array) -> jax.Array:
        shape = (mesh.size * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

    return jax.tree.map(whole, *jax.device_put(blocks, devices))


def is_first(mesh: Mesh) -> bool:
    """Whether this is the one process of the mesh that writes to a shared folder."""
    return bool(mesh.devices.flat[0].process_index == jax.process_index())


def from_all(mesh: Mesh, text: str) -> list[str]:
    """Each process's text, cut to a length that all agree on. All must call."""
    if not mesh.is_multi_process:
        return [text]
    from jax.experimental import multihost_utils

    own = np.frombuffer(text.encode(errors="replace")[:_MOST_TEXT].ljust(_MOST_TEXT, b"\0"), np.uint8)
    with jax.set_mesh(None):
        texts = multihost_utils.process_allgather(own)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in texts]


@contextmanager
def failing_together(mesh: Mesh) -> Iterator[None]:
    """If the block fails in one process, it fails in all, which would otherwise go on or wait for ever."""
    try:
        yield
    except Exception as error:
        from_all(mesh, f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(from_all(mesh, "")):
        if failure:
            kind = InputError if failure.startswith(InputError.__name__) else StorageError
            raise kind(f"Process {process} failed. {failure}")


def _gathered(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable:
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=True)


def untyped(leaf: Any) -> Any:
    """The leaf in a form that NumPy takes: a key becomes its bits."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def on_host(leaf: Any) -> Any:
    """A NumPy array, unless it is a key."""
    return leaf if _is_key(leaf) else np.asarray(leaf)


def retyped(array: jax.Array, like: Any) -> jax.Array:
    """The inverse of `untyped`."""
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if _is_key(like) else array


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
