"""Rows held in memory, as an array, a CSR matrix, several arrays, mixed columns or raw objects, and how to cut them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import raw
from jaxunlearn.core.data.mixed import Mixed
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.spans import spans as spans

Batch: TypeAlias = Any
Columns: TypeAlias = tuple[int | str, ...]


def is_sparse(x: Any) -> bool:
    # Whoever holds a sparse matrix has imported SciPy already; nobody else should pay for it.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(x)


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or jnp.issubdtype(dtype, jnp.floating)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_several(x: Any) -> bool:
    """Whether it is a dict or a tuple of arrays. A tuple of numbers or of lists is one array."""
    return isinstance(x, Mapping) or (isinstance(x, tuple) and any(getattr(part, "ndim", 0) for part in x))


def parts_of(batch: Batch) -> Mapping[Any, Any]:
    """The arrays of a dict by name, or of a tuple by position."""
    return batch if isinstance(batch, Mapping) else dict(enumerate(batch))


def like_parts(batch: Batch, parts: dict[Any, Any]) -> Batch:
    return parts if isinstance(batch, Mapping) else tuple(parts.values())


def as_several(x: Any, convert: Callable[[Any], Any], name: str) -> Batch:
    parts = {key: convert(part) for key, part in parts_of(x).items()}
    named = isinstance(x, tuple) or all(isinstance(key, str) for key in parts)
    if not (named and all(isinstance(part, np.ndarray) for part in parts.values())):
        raise InputError(f"Several arrays in {name} must be dense, and in a tuple or a dict that maps names to them.")
    if any(map(raw.is_raw, parts.values())):
        raise InputError(f"Several arrays in {name} must all hold numbers. Pass texts or images alone, as one list.")
    if len(set((lengths := {key: len(part) for key, part in parts.items()}).values())) != 1:
        raise InputError(f"The arrays in {name} must have one common length, but have {lengths}.")
    return like_parts(x, parts)


def as_batch(x: Any, *, open_files: bool = True) -> Batch:
    """Rows in one of those forms. Numbers are copied only if they have to be converted."""
    if is_several(x):
        return as_several(x, lambda part: as_batch(part, open_files=False), "x")
    if (rows := raw.as_raw(x)) is not None:
        return raw.opened(rows) if open_files else rows
    if is_sparse(x):
        if x.ndim != 2:
            raise InputError(f"A sparse x must be a matrix, not of shape {x.shape}. Reshape it to rows by columns.")
        x = x.tocsr()
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
    elif not isinstance(x, np.memmap):
        try:
            x = np.asarray(x)
            x = x.astype(np.float64) if x.dtype == object else x
        except (TypeError, ValueError) as error:
            raise InputError(
                f"x must be a rectangular array of numbers, a pandas DataFrame, or one list of texts or images: {error}"
            ) from error
    if x.ndim == 0 or not is_real(x.dtype):
        raise InputError(
            f"x must hold rows of real numbers, not {x.dtype} of shape {x.shape}. Encode it first, "
            "or pass a pandas DataFrame."
        )
    return x


def row_count(batch: Batch) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


def row_shape(batch: Batch) -> Any:
    return jax.tree.map(lambda part: part.shape[1:], batch)


def take(batch: Batch, rows: np.ndarray | slice | int) -> Batch:
    def gather(part: Any) -> Any:
        # Quicker than indexing, except that it would first copy an array with gaps.
        quick = isinstance(part, np.ndarray) and part.flags.c_contiguous and isinstance(rows, np.ndarray)
        return part.take(rows, axis=0) if quick and np.asarray(rows).dtype.kind == "i" else part[rows]

    return jax.tree.map(gather, batch)


def take_columns(batch: Batch, columns: Columns) -> Batch:
    """Those columns of a matrix, or those of several arrays as a dict."""
    return {key: batch[key] for key in columns} if is_several(batch) else batch[:, list(columns)]


def dense(batch: Batch) -> Batch:
    """As arrays of numbers, for a network."""
    raw.require_numbers(batch)
    return batch.toarray() if is_sparse(batch) else batch


def concatenate(batches: Sequence[Batch]) -> Batch:
    if is_sparse(batches[0]):
        return sys.modules["scipy.sparse"].vstack(batches, format="csr")
    if isinstance(batches[0], Mixed):
        return Mixed.concatenated(batches)
    traced = is_traced(batches[0])
    return jax.tree.map(lambda *parts: (jnp if traced else np).concatenate(parts), *batches)


def interleaved(parts: Sequence[Batch], groups: np.ndarray) -> Batch:
    """Rows back in their order, after they were split by the sorted values of `groups`."""
    joined = concatenate(parts)
    return joined if (groups[:-1] <= groups[1:]).all() else take(joined, groups.argsort(kind="stable").argsort())


def zero_columns(batch: Batch, columns: Columns) -> Batch:
    """A copy with those columns (or arrays, of several) set to zero. Works on traced arrays too."""
    if not columns:
        return batch
    require_columns(batch, columns)
    if isinstance(batch, Mixed):
        return batch.blanked(columns)
    if is_several(batch):
        parts = parts_of(batch).items()
        return like_parts(
            batch, {key: _module(part).zeros_like(part) if key in columns else part for key, part in parts}
        )
    revoked = np.zeros(batch.shape[1], bool)
    revoked[np.array(columns)] = True
    if not is_sparse(batch):
        return _module(batch).where(revoked, np.zeros((), batch.dtype), batch)
    batch = batch.tocsr(copy=True)
    batch.data[revoked[batch.indices]] = 0
    batch.eliminate_zeros()
    return batch


def require_columns(batch: Batch, columns: Columns) -> None:
    """Require rows that have these revoked columns, as the rows that they were revoked from did."""
    known = parts_of(batch) if is_several(batch) else range(batch.shape[1] if batch.ndim == 2 else 0)
    if unknown := [column for column in columns if column not in known]:
        raise InputError(
            f"Columns {listed(unknown)} are revoked, but rows of shape {row_shape(batch)} do not have them. "
            "Pass rows of the original shape: revoked columns stay in place."
        )


def rows_where(test: Callable[[np.ndarray], np.ndarray], batch: Batch) -> np.ndarray:
    """Mask of the rows in which some value passes `test`, which must be false for zero."""
    found = np.zeros(row_count(batch), bool)
    if is_sparse(batch):
        found[np.repeat(np.arange(len(found)), np.diff(batch.indptr))[test(batch.data)]] = True
        return found
    for part in jax.tree.leaves(batch):
        found |= test(part).any(axis=tuple(range(1, part.ndim)))
    return found


def bucket(count: int, least: int = 16) -> int:
    """The next power of two, so that varying sizes share few compiled programs."""
    return max(least, 1 << (count - 1).bit_length())


def pad(batch: Batch, size: int) -> Batch:
    """Dense rows, extended with zeros to `size` rows."""

    def extend(part: Any) -> Any:
        missing = size - part.shape[0]
        if not missing:
            return part
        return _module(part).concatenate([part, np.zeros((missing, *part.shape[1:]), part.dtype)])

    return jax.tree.map(extend, batch)


def _module(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np
