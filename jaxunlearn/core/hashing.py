"""64-bit hashes of row contents. They catch mistakes and copies; they are not cryptographic.

A row's hash is a sum over its non-zero values. So dense and sparse forms agree, dtypes do not matter, and
revoking a column subtracts that column's share. Fingerprints are saved with models: the constants are fixed.
"""

import math
import zlib
from collections.abc import Mapping

import numpy as np

from jaxunlearn.core.batches import Batch, Columns, is_sparse, spans

_CACHE_SIZED = 1 << 15


def mix(values: np.ndarray) -> np.ndarray:
    """A bijection on uint64 that spreads every bit and keeps zero."""
    values = values ^ (values >> np.uint64(32))
    values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(29)
    return values


def hash_rows(batch: Batch, field: str = "x", columns: Columns | None = None) -> np.ndarray:
    """One hash a row. With `columns`, the batch holds just those columns, and the result is their share."""
    if isinstance(batch, Mapping):
        return np.sum([hash_rows(part, f"{field}.{name}") for name, part in batch.items()], axis=0)
    if batch.dtype.kind == "U":
        # Characters outermost, so that the dtype's width only adds zeros at the end.
        batch = np.moveaxis(np.ascontiguousarray(batch)[..., None].view(np.uint32), -1, 1)
    count, width = batch.shape[0], math.prod(batch.shape[1:])
    places = np.arange(width) if columns is None else np.array(columns)
    salt = np.uint64(zlib.crc32(field.encode()) << 32)
    factors = mix(mix(places.astype(np.uint64) + salt)) | np.uint64(1)
    if is_sparse(batch):
        running = np.zeros(len(batch.data) + 1, np.uint64)
        np.cumsum(_hash_values(batch.data) * factors[batch.indices], out=running[1:])
        return np.diff(running[batch.indptr])
    flat = batch.reshape(count, width)
    step = max(1, _CACHE_SIZED // max(width, 1))
    return np.concatenate([_hash_values(flat[span]) @ factors for span in spans(count, step)])


def _hash_values(values: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0.
    return mix((np.asarray(values, np.float64) + 0.0).view(np.uint64))
