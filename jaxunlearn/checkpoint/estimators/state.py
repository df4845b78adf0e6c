"""What an estimator holds: a walk over every part of it, and a digest of them all."""

import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxunlearn.core.errors import UnsupportedError

PLAIN = frozenset({str, int, float, bool, type(None)})
# Clocks, addresses and thread counts, which differ between two fits that are otherwise the same.
_INCIDENTAL = frozenset(
    {"_sklearn_version", "_stop_words_id", "n_threads", "refit_time_"}
    | {f"{moment}_{stage}_time" for moment in ("mean", "std") for stage in ("fit", "score")}
)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.ufunc, type(np.mean))


def is_named(value: Any) -> bool:
    """Whether it is code, which is saved by its name alone."""
    return isinstance(value, _NAMED) or type(value).__name__ == "cython_function_or_method"


def name_of(code: Any) -> str:
    module = getattr(code, "__module__", None) or ("numpy" if isinstance(code, np.ufunc) else "__main__")
    return f"{module}.{code.__name__}"


def held_by(estimator: Any) -> Iterator[Any]:
    """The estimator and, once each, all that it holds at any depth, apart from plain numbers and strings."""
    seen, waiting = {}, [estimator]
    while waiting:
        value = waiting.pop()
        if type(value) not in PLAIN and not isinstance(value, np.generic) and id(value) not in seen:
            seen[id(value)] = value  # kept alive, so that its id is not used again
            yield value
            waiting.extend(_opened(value)[1])


def state_digest(estimator: Any) -> str:
    """The same for two estimators that hold the same settings and have learnt the same, bit for bit."""
    return _digest(estimator, ()).hex()


def _digest(value: Any, inside: tuple[int, ...]) -> bytes:
    if id(value) in inside:
        return b"cycle"
    own, parts = _opened(value)
    digest, inside = hashlib.sha256(own), (*inside, id(value))
    if set(map(type, parts)) <= PLAIN:
        digest.update(ascii(parts).encode())
    else:
        for part in parts:
            digest.update(f"{part!a},".encode() if type(part) in PLAIN else _digest(part, inside))
    return digest.digest()


def _opened(value: Any) -> tuple[bytes, list[Any]]:
    """A value's own bytes, and its parts."""
    kind = name_of(type(value)).encode()
    if type(value) in PLAIN or isinstance(value, bytes | bytearray | complex | np.dtype):
        return ascii(value).encode(), []
    if is_named(value):
        return name_of(value).encode(), []
    if isinstance(value, np.ma.MaskedArray):
        # Under the mask lies whatever was in memory.
        return kind, [np.ma.getmaskarray(value), value.compressed()]
    if isinstance(value, np.ndarray | np.generic):
        return _opened_array(np.asarray(value))
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not (type(key) is str and key in _INCIDENTAL)}
        return kind, [_unboxed(list(kept)), _unboxed(list(kept.values()))]
    if isinstance(value, list | tuple):
        return kind, list(value)
    if isinstance(value, set | frozenset):
        return kind, sorted(value, key=repr)
    if (parts := _library_parts(value)) is not None:
        return kind, parts
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:
        raise UnsupportedError(
            f"The estimator holds a {kind.decode()}, whose state cannot be read ({error}), so it can be neither "
            "compared nor saved. Give the class that holds it a __getstate__ that leaves it out."
        ) from error
    if isinstance(reduced, str):
        return kind + reduced.encode(), []
    return kind, [*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]


def _unboxed(items: list[Any]) -> list[Any]:
    """A vocabulary's numbers may be NumPy's, which would be walked one at a time."""
    return [item.item() if isinstance(item, np.integer | np.str_) else item for item in items]


def _opened_array(array: np.ndarray) -> tuple[bytes, list[Any]]:
    shape = str(array.shape).encode()
    if array.dtype.names:  # field by field, because the padding between them is arbitrary
        return shape, [array[name] for name in array.dtype.names]
    if array.dtype.hasobject:
        return shape, array.ravel().tolist()
    return shape + array.dtype.str.encode() + array.tobytes(), []


def _library_parts(value: Any) -> list[Any] | None:
    """For the types that keep caches or counters beside their contents."""
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        rows = value.tocsr().sorted_indices()
        return [rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Index):
        return [value.tolist(), list(value.names)]
    if is_routing_request(value):
        return [{name: item for name, item in vars(value).items() if name != "owner"}]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if is_distribution(value):
        return [value.dist.name, value.args, value.kwds]
    if type(value).__name__ in ("KDTree", "BallTree") and hasattr(value, "get_arrays"):
        return list(value.get_arrays())
    if type(value).__name__ == "BSpline":
        return [value.t, value.c, value.k, value.extrapolate, value.axis]
    return None


def is_routing_request(value: Any) -> bool:
    """Its `owner` only names an estimator in messages, but is that estimator, or a copy with all that it had learnt."""
    return type(value).__name__ in ("MetadataRequest", "MethodMetadataRequest") and hasattr(value, "owner")


def owner_name(request: Any) -> str:
    return request.owner if isinstance(request.owner, str) else type(request.owner).__name__


def is_distribution(value: Any) -> bool:
    """Whether it is one of SciPy's own with its parameters filled in, as a randomised search takes them."""
    stats = sys.modules.get("scipy.stats")
    if stats is None or not isinstance(value, stats.distributions.rv_frozen):
        return False
    return type(getattr(stats, value.dist.name, None)) is type(value.dist)
