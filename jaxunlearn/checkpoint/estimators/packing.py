"""Stand-ins for what skops saves slowly, wrongly or not at all.

It writes a node for every word of a vocabulary and a file for every NumPy scalar, turns the key `False` into `True`,
and cannot rebuild a pandas Index. SciPy's distributions run `exec` on a string of their state when they are rebuilt.
"""

import collections
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators.state import PLAIN, is_distribution, is_named, is_routing_request, owner_name


class Packed:
    """Calling it gives the value that it stood for, so skops unpacks as it loads. Checkpoints hold this name."""

    arguments: tuple[Any, ...]

    def __new__(cls, form: str, *parts: Any) -> Any:
        return _BUILDERS[form](*parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, self.arguments


def packed(estimator: Any) -> Any:
    """A copy for skops to save, which shares the estimator's arrays. It is of no other use."""
    done: dict[int, tuple[Any, Any]] = {}

    def pack(value: Any) -> Any:
        if type(value) in PLAIN or is_named(value):
            return value
        if id(value) not in done:
            done[id(value)] = value, _packed(value, pack)
        return done[id(value)][1]

    return pack(estimator)


def _stand_in(*arguments: Any) -> Packed:
    stand_in = object.__new__(Packed)
    stand_in.arguments = arguments
    return stand_in


def _packed(value: Any, pack: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is list:
        kinds = set(map(type, value))
        if kinds <= PLAIN:
            return _stand_in("json", json.dumps(value))
        if len(kinds) == 1 and isinstance(value[0], np.number | np.str_ | np.bool_):
            return _stand_in("scalars", np.array(value))
        return [pack(item) for item in value]
    if kind is tuple:
        return tuple(pack(item) for item in value)
    if kind in (set, frozenset):
        return _stand_in(kind.__name__, pack(sorted(value, key=repr)))
    if kind in (dict, collections.OrderedDict, collections.Counter):
        return _stand_in(kind.__name__, pack(list(value)), pack(list(value.values())))
    if kind is collections.defaultdict:
        return _stand_in("defaultdict", value.default_factory, pack(dict(value)))
    if kind is np.ma.MaskedArray:
        return _stand_in("masked", np.ma.getmaskarray(value), pack(value.compressed()))
    if kind is np.ndarray and value.dtype == object:
        return _stand_in("objects", pack(value.ravel().tolist()), value.shape)
    if isinstance(value, np.dtype) and value.kind == "O":
        return _stand_in("object dtype")
    return _packed_object(value, pack)


def _packed_object(value: Any, pack: Callable[[Any], Any]) -> Any:
    from sklearn.base import BaseEstimator
    from sklearn.utils import Bunch

    kind: Any = type(value)
    pandas = sys.modules.get("pandas")
    if kind is Bunch:
        return Bunch(**{key: pack(item) for key, item in value.items()})
    if pandas and kind in (pandas.Index, pandas.RangeIndex):
        span = [value.start, value.stop, value.step] if kind is pandas.RangeIndex else None
        return _stand_in("index", pack(value.tolist()), str(value.dtype), pack(value.name), span)
    if pandas and kind is pandas.Timestamp:
        return _stand_in("timestamp", value.to_datetime64(), None if value.tz is None else str(value.tz))
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return _stand_in("missing", value is pandas.NaT)
    if is_distribution(value):
        return _stand_in("distribution", value.dist.name, pack(value.args), pack(value.kwds))
    if kind.__name__ == "BSpline" and kind.__module__.startswith("scipy."):
        return _stand_in("spline", value.t, value.c, value.k, value.extrapolate, value.axis)
    is_ordinary = (
        kind.__new__ is object.__new__
        and kind.__reduce__ is object.__reduce__
        and kind.__getstate__ in (object.__getstate__, BaseEstimator.__getstate__)
        and hasattr(value, "__dict__")
        and not hasattr(kind, "__slots__")
    )
    if not is_ordinary:
        return value
    shell, own = object.__new__(kind), vars(value) | ({"owner": owner_name(value)} if is_routing_request(value) else {})
    vars(shell).update({name: pack(item) for name, item in own.items() if name != "_stop_words_id"})
    return shell


def _objects(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _masked(mask: np.ndarray, shown: np.ndarray) -> np.ndarray:
    values = np.zeros(mask.shape, shown.dtype)
    values[~mask] = shown
    return np.ma.MaskedArray(values, mask)


def _index(items: list[Any], dtype: str, name: Any, span: list[int] | None) -> Any:
    import pandas as pd

    return pd.Index(items, dtype=dtype, name=name) if span is None else pd.RangeIndex(*span, name=name)


def _timestamp(moment: np.datetime64, zone: str | None) -> Any:
    import pandas as pd

    return pd.Timestamp(moment) if zone is None else pd.Timestamp(moment, tz="UTC").tz_convert(zone)


def _missing(is_time: bool) -> Any:
    import pandas as pd

    return pd.NaT if is_time else pd.NA


def _distribution(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    from scipy import stats

    if not isinstance(family := getattr(stats, name), stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"scipy.stats.{name} is not a distribution")
    return family(*args, **keywords)


def _spline(knots: np.ndarray, coefficients: np.ndarray, degree: int, extrapolate: Any, axis: int) -> Any:
    from scipy.interpolate import BSpline

    # A constant column gives equal knots, which only the constructor refuses. It still checks all the sizes.
    flat = len(np.unique(knots)) == 1
    checked = np.arange(len(knots), dtype=np.float64) if flat else knots
    spline = BSpline(checked, np.moveaxis(coefficients, 0, axis), degree, extrapolate, axis)
    spline.t = np.ascontiguousarray(knots, np.float64).reshape(spline.t.shape)
    return spline


def _mapping(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "json": json.loads,
    "scalars": list,
    "set": set,
    "frozenset": frozenset,
    "dict": _mapping,
    "OrderedDict": lambda keys, values: collections.OrderedDict(_mapping(keys, values)),
    "Counter": lambda keys, values: collections.Counter(_mapping(keys, values)),
    "defaultdict": collections.defaultdict,
    "masked": _masked,
    "objects": _objects,
    "object dtype": lambda: np.dtype(object),
    "index": _index,
    "timestamp": _timestamp,
    "missing": _missing,
    "distribution": _distribution,
    "spline": _spline,
}
