"""Reading, measuring and making arrays that may be split over devices, without bringing one together.

An array that is not split is handled in NumPy, since JAX would compile each operation for each shape.
"""

import math
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxunlearn.core.errors import UnsupportedError

# Where a part of an array starts and stops, along each axis.
Box: TypeAlias = tuple[slice, ...]

BLOCK_VALUES = 1 << 22

_identities: dict[int, bytes] = {}


def is_split(leaf: Any) -> bool:
    """Whether no device holds all of it."""
    return _is_concrete(leaf) and not leaf.is_fully_replicated


def any_split(tree: Any) -> bool:
    return any(map(is_split, jax.tree.leaves(tree)))


def spans_processes(leaf: Any) -> bool:
    """Whether this process lacks some of it."""
    return is_split(leaf) and not leaf.is_fully_addressable


def named_sharding(leaf: Any) -> NamedSharding | None:
    """That of an array, or of a `ShapeDtypeStruct`, which lies on a mesh of real devices."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) else None


def require_whole(tree: Any, who: str, others: str) -> None:
    if any_split(tree):
        raise UnsupportedError(f"{who} would have to gather the weights, which are sharded over devices. Use {others}.")


def put(leaf: Any, sharding: Sharding) -> jax.Array:
    """As `jax.device_put`, but values that every process has are not sent between processes to be compared."""
    if _is_concrete(leaf):
        if is_split(leaf) or leaf.sharding.device_set == sharding.device_set:
            return jax.device_put(leaf, sharding)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            bits = put(jax.random.key_data(leaf), sharding)
            return jax.device_put(jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf)), sharding)
    value = np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def like(value: Any, old: Any) -> jax.Array:
    """`value` in the dtype of `old`, and on its mesh if it has one."""
    if (sharding := named_sharding(old)) is None or isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, jnp.result_type(old))
    return put(value.astype(old.dtype), sharding)


def zeros(leaf: Any, dtype: Any = None) -> Any:
    dtype = dtype or leaf.dtype
    return jnp.zeros(leaf.shape, dtype, device=leaf.sharding) if is_split(leaf) else np.zeros(leaf.shape, dtype)


def filled(leaf: Any, draw: Callable[[tuple[int, ...]], np.ndarray]) -> Any:
    """`draw(leaf.shape)`, for a `draw` whose calls continue one stream. It is drawn in blocks if `leaf` is split."""
    if not is_split(leaf):
        return draw(leaf.shape)
    places = {shard.device: _bounded(shard.index, leaf.shape) for shard in leaf.addressable_shards}
    pieces: dict[Any, list[jax.Array]] = {device: [] for device in places}
    for box in _boxes(leaf.shape, _block_size(leaf)):
        block = draw(_shape(box)).astype(leaf.dtype)
        for device, place in places.items():
            if (common := _common(box, place)) is not None:
                pieces[device].append(jax.device_put(block[_within(common, box)].ravel(), device))
    parts = [jnp.concatenate(pieces.pop(device)).reshape(_shape(place)) for device, place in places.items()]
    return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, parts)


def fetched(tree: Any) -> Any:
    """As `jax.device_get`, but split arrays stay where they are. Operators and `module_of` work on both kinds."""
    return jax.tree.map(lambda leaf: leaf if is_split(leaf) else jax.device_get(leaf), tree)


def module_of(leaf: Any) -> Any:
    return jnp if is_split(leaf) else np


def readable(tree: Any) -> Any:
    """Outputs or statistics, never weights, in a form that NumPy takes in every process. All must call."""

    def whole(leaf: Any) -> Any:
        return put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec())) if spans_processes(leaf) else leaf

    return jax.tree.map(whole, tree)


def all_finite(tree: Any) -> bool:
    return all(module_of(leaf).isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def equal(first: Any, second: Any) -> bool:
    return bool(module_of(first if is_split(first) else second).array_equal(first, second))


def sum_of_squares(leaf: Any) -> float:
    """Without overflow: in float64 on the host, and scaled on the devices."""
    if not is_split(leaf):
        return float(np.square(leaf, dtype=float).sum())
    peak, total = map(float, _scaled_squares(leaf))
    return peak * peak * total


def blocks(leaf: Any) -> Iterator[np.ndarray]:
    """Its values in order, a block at a time if it is split. If it spans processes, this one's shards in turn."""
    if not spans_processes(leaf):
        yield from whole_blocks(leaf)
        return
    for shard in leaf.addressable_shards:
        yield from (cut(shard.data, box) for box in _boxes(shard.data.shape, BLOCK_VALUES))


def whole_blocks(leaf: Any) -> Iterator[np.ndarray]:
    """As `blocks`, but every process gets all the values. All must call."""
    if not is_split(leaf):
        yield np.asarray(leaf)
        return
    for box in _boxes(leaf.shape, _block_size(leaf)):
        block = np.zeros(_shape(box), leaf.dtype)
        for shard in leaf.addressable_shards:
            place = _bounded(shard.index, leaf.shape)
            if not shard.replica_id and (common := _common(box, place)) is not None:
                block[_within(common, box)] = cut(shard.data, _within(common, place))
        if spans_processes(leaf):
            # Each byte is filled in by one process, and is zero in the others.
            with jax.set_mesh(None):
                parts = multihost_utils.process_allgather(block.reshape(-1).view(np.uint8))
            block = np.bitwise_or.reduce(parts).view(leaf.dtype).reshape(block.shape)
        yield block


def cut(shard: jax.Array, box: Box = ()) -> np.ndarray:
    """That part of one device's array, on the host; by default all of it."""
    if jax.default_backend() == "cpu":
        return np.asarray(shard)[box]
    # From a slice, because JAX would keep the host's copy of the shard itself for as long as the weights live.
    box = box or tuple(slice(0, length) for length in shard.shape)
    with jax.set_mesh(None):
        return np.asarray(jax.lax.dynamic_slice(shard, [part.start for part in box], _shape(box)))


def identities(tree: Any) -> bytes:
    """Names for the very arrays that span processes, where a hash of this process's part would miss an edit."""
    spanning = list(filter(spans_processes, jax.tree.leaves(tree)))
    for leaf in spanning:
        if id(leaf) not in _identities:
            _identities[id(leaf)] = secrets.token_bytes(16)
            weakref.finalize(leaf, _identities.pop, id(leaf))
    return b"".join(_identities[id(leaf)] for leaf in spanning)


@jax.jit
def _scaled_squares(leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
    leaf = leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))
    peak = jnp.abs(leaf).max(initial=0)
    return peak, jnp.square(leaf / jnp.where(peak > 0, peak, 1)).sum()


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _block_size(leaf: jax.Array) -> int:
    return min(BLOCK_VALUES, math.prod(leaf.sharding.shard_shape(leaf.shape)))


def _boxes(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Boxes of at most that many values, each of which goes on in row-major order where the last one ended."""
    if not math.prod(shape):
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, rest = most // math.prod(shape[axis + 1 :]), [slice(0, length) for length in shape[axis + 1 :]]
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(at, at + 1) for at in outer), slice(start, min(start + step, shape[axis])), *rest)


def _bounded(index: Box, shape: tuple[int, ...]) -> Box:
    return tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, shape, strict=True))


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def _common(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if min(_shape(box)) > 0 else None


def _within(box: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))
