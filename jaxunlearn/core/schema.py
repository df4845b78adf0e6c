"""What a data frame says that an array does not: the names of its columns, and the labels of its rows."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunlearn.core.errors import InputError, listed

Names: TypeAlias = tuple[str, ...] | None

_ID_NAME = re.compile(r"(?i:(.*[^a-z])?id)|.*[a-z]I[Dd]")


class Schema(NamedTuple):
    """How rows are to be read, which their values alone do not tell. None stands for unknown.

    Attributes:
        x, y: The names of their columns.
        integer_images: For images, whether the pixels are integers. Networks scale those, and not floats.
    """

    x: Names = None
    y: Names = None
    integer_images: bool | None = None

    @classmethod
    def from_json(cls, entry: list[Any]) -> "Schema":
        fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in entry]
        return cls(*fields)


def column_names(values: Any) -> Names:
    """Those of a pandas, polars or Arrow table. As in scikit-learn, only text counts as a name."""
    names = list(getattr(values, "column_names" if hasattr(type(values), "column_names") else "columns", ()))
    return tuple(map(str, names)) if names and all(isinstance(name, str) for name in names) else None


def column_order(given: Names, wanted: Names, what: str) -> list[int] | None:
    """Where in `given` each of `wanted` is. None if they are in the same order, or either has no names."""
    if given is None or wanted is None or given == wanted:
        return None
    faults = {"lacks": set(wanted) - set(given), "has the unknown": set(given) - set(wanted)}
    if told := [f"{fault} columns {listed(sorted(names))}" for fault, names in faults.items() if names]:
        raise InputError(f"{what} {', and '.join(told)}. Pass the columns {listed(wanted, 20)}.")
    places = {name: at for at, name in enumerate(given)}
    if not len(places) == len(given) == len(wanted):
        raise InputError(f"{what} cannot be matched by name, since a name is repeated. Rename the columns.")
    return [places[name] for name in wanted]


def require_same_order(arguments: Mapping[str, Any]) -> None:
    """Arguments are paired by position, which pandas objects with the same labels in another order contradict."""
    indexes = _indexes(arguments)
    for first, index in indexes.items():
        for second, other in indexes.items():
            if first < second and len(index) == len(other) and not index.equals(other) and index.isin(other).all():
                raise InputError(
                    f"{first} and {second} have the same row labels in different orders. Align them with .loc; or, "
                    "if they do belong together by position, pass .to_numpy()."
                )


def require_index_follows(ids: np.ndarray, arguments: Mapping[str, Any]) -> None:
    """The same for a correction's values, if they are labelled by its ids."""
    if (pandas := sys.modules.get("pandas")) is not None:
        # A default index may well hold the same numbers as the ids, and says nothing.
        labelled = {name: at for name, at in _indexes(arguments).items() if not isinstance(at, pandas.RangeIndex)}
        require_same_order({"ids": pandas.Series(ids, ids)} | {name: arguments[name] for name in labelled})


def has_own_ids(arguments: Mapping[str, Any]) -> bool:
    """Whether their owner may know these rows by other numbers than their positions: an index, or an id column."""
    numberings = [
        index.get_level_values(level) for index in _indexes(arguments).values() for level in range(index.nlevels)
    ]
    x = arguments["x"]
    columns = [np.asarray(x[name]) for name in column_names(x) or () if _ID_NAME.fullmatch(name)]
    numberings += [column for column in columns if len(np.unique(column)) == len(column)]
    return any(_are_numbers(each) and not np.array_equal(each, np.arange(len(each))) for each in numberings)


def _are_numbers(labels: Any) -> bool:
    labels = np.asarray(labels)
    return labels.dtype.kind in "iuf" or (labels.dtype == object and any(str(each).isdigit() for each in labels))


def _indexes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    # Whoever holds a frame has imported pandas already.
    pandas = sys.modules.get("pandas")
    kinds = () if pandas is None else (pandas.DataFrame, pandas.Series)
    return {name: value.index for name, value in arguments.items() if isinstance(value, kinds)}
