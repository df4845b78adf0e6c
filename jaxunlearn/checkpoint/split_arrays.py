"""Arrays that are split over devices, written and read a shard at a time, in the Zarr form that Orbax uses."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxunlearn.core import shards
from jaxunlearn.core.errors import StorageError


def create(place: Path, array: jax.Array) -> None:
    """An array with no values yet, in place of what is there."""
    metadata = {"shape": array.shape, "chunks": _chunk(array), "compressor": None}
    with _opened("write", place, {"metadata": metadata}, dtype=array.dtype, create=True, delete_existing=True):
        pass


def write_own(place: Path, array: jax.Array) -> None:
    """The shards of which this process holds the first copy. No chunk is in two shards, so no writers meet."""
    with _opened("write", place) as store:
        for shard in array.addressable_shards:
            if not shard.replica_id:
                store[shard.index].write(shards.cut(shard.data)).result()


def require_complete(place: Path, array: jax.Array) -> None:
    """A chunk that is missing would be read as zeros."""
    if (found := len(list(place.glob("[0-9]*")))) != (count := array.size // math.prod(_chunk(array))):
        raise StorageError(f"{place} has {found} of its {count} chunks. Save to a folder that all processes share.")


def read(place: Path, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding | None) -> Any:
    """Straight onto the devices, or onto the host if there is no `sharding`."""
    with _opened("read", place) as store:
        # What was saved from one device is a single chunk, which can only be decoded whole.
        if sharding is None or store.chunk_layout.read_chunk.shape == store.shape:
            source = store.read().result().reshape(-1).view(dtype).reshape(shape)
            if sharding is None:
                return source
        else:
            source = store
        # Without x64, JAX would narrow a 64-bit array in silence.
        with jax.enable_x64(True), jax.set_mesh(None):
            parts = [
                jax.device_put(np.array(source[index]), device).block_until_ready()
                for device, index in sharding.addressable_devices_indices_map(shape).items()
            ]
            return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def _chunk(array: jax.Array) -> list[int]:
    """A shard, halved until it is small, so that another mesh can read its own parts without reading much more."""
    chunk = list(array.sharding.shard_shape(array.shape))
    while math.prod(chunk) > shards.BLOCK_VALUES and (even := [length for length in chunk if length % 2 == 0]):
        chunk[chunk.index(max(even))] //= 2
    return chunk


@contextlib.contextmanager
def _opened(verb: str, place: Path, settings: dict[str, Any] | None = None, **options: Any) -> Iterator[Any]:
    import tensorstore

    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(place)}, **(settings or {})}
    try:
        yield tensorstore.open(spec, **options).result()
    except (ValueError, OSError) as error:
        raise StorageError(
            f"TensorStore could not {verb} the array in {place}: {error}. Check the free space, and that every process "
            "sees this folder."
        ) from error
