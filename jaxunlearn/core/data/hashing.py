"""Hashes of rows and of weights. Those of rows have 64 bits, and catch mistakes and copies but not attacks.

A numeric row's hash is a sum over its non-zero values. So dense, sparse and mixed forms agree, dtypes do not matter,
and revoking a column subtracts that column's share. Fingerprints are saved with models: the constants are fixed.
"""

import hashlib
import math
import zlib
from typing import Any

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data import raw
from jaxunlearn.core.data.batches import Batch, Columns, is_several, is_sparse, parts_of, spans
from jaxunlearn.core.data.mixed import Mixed

_CACHE_SIZED = 1 << 15


def mix(values: np.ndarray) -> np.ndarray:
    """A bijection on uint64 that spreads every bit and keeps zero."""
    values = values ^ (values >> np.uint64(32))
    values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(29)
    return values


def scrambled(bits: jax.Array) -> jax.Array:
    """MurmurHash3's mixer for the high bits of a uint32. Unlike JAX's generator, it is the same in every version."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    return (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)


def hash_rows(batch: Batch, field: str = "x", columns: Columns | None = None) -> np.ndarray:
    """One hash a row. With `columns`, the batch holds just those columns, and the result is their share."""
    if is_several(batch):
        return np.sum([hash_rows(part, f"{field}.{key}") for key, part in parts_of(batch).items()], axis=0)
    if raw.is_raw(batch):
        return raw.hashes(batch)
    if not isinstance(batch, Mixed) and batch.dtype.kind == "U":
        # Characters outermost, so that the dtype's width only adds zeros at the end.
        batch = np.moveaxis(np.ascontiguousarray(batch)[..., None].view(np.uint32), -1, 1)
    count, width = batch.shape[0], math.prod(batch.shape[1:])
    places = np.arange(width) if columns is None else np.array(columns)
    salt = np.uint64(zlib.crc32(field.encode()) << 32)
    factors = mix(mix(places.astype(np.uint64) + salt)) | np.uint64(1)
    if isinstance(batch, Mixed):
        total = np.zeros(count, np.uint64)
        for bits, factor in zip(batch.bits(), factors, strict=True):
            total += mix(bits) * factor
        return total
    if is_sparse(batch):
        running = np.zeros(len(batch.data) + 1, np.uint64)
        np.cumsum(_hash_values(batch.data) * factors[batch.indices], out=running[1:])
        return np.diff(running[batch.indptr])
    flat = batch.reshape(count, width)
    step = max(1, _CACHE_SIZED // max(width, 1))
    return np.concatenate([_hash_values(flat[span]) @ factors for span in spans(count, step)])


def hash_weights(tree: Any) -> bytes:
    """Of the bits of its arrays, as far as this process holds them. Tracers and other leaves add only their type."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            digest.update(type(leaf).__name__.encode())
            continue
        if isinstance(leaf, jax.Array):
            leaf = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        for piece in shards.blocks(leaf):
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _hash_values(values: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0.
    return mix((np.asarray(values, np.float64) + 0.0).view(np.uint64))
