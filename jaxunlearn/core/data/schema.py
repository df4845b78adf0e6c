"""What a data frame says that an array does not: the names of its columns, and the labels of its rows."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunlearn.core.data.batches import is_several, parts_of
from jaxunlearn.core.data.keys import ID_NAME
from jaxunlearn.core.errors import InputError, listed

Names: TypeAlias = tuple[str | int, ...] | None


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
    """Those of a pandas, polars or Arrow table, or of a list of pandas rows. Mere positions are no names."""
    names = list(getattr(values, "column_names" if hasattr(type(values), "column_names") else "columns", ()))
    if isinstance(values, list) and values and _indexes({"row": values[0]}):
        indexes = list(_indexes(dict(enumerate(values))).values())
        if not all(index.equals(indexes[0]) for index in indexes):
            raise InputError("The rows are pandas objects whose labels differ. Make one DataFrame of them.")
        names = list(indexes[0]) if values[0].ndim == 1 else []
    if not all(isinstance(name, str | int | np.integer) for name in names) or names == list(range(len(names))):
        return None
    return tuple(str(name) if isinstance(name, str) else int(name) for name in names)


def column_order(given: Names, wanted: Names, what: str) -> list[int] | None:
    """Where in `given` each of `wanted` is. None if they are in the same order, or either has no names."""
    if given is None or wanted is None or given == wanted:
        return None
    faults = {"lacks": set(wanted) - set(given), "has the unknown": set(given) - set(wanted)}
    if told := [f"{fault} columns {listed(sorted(names, key=str))}" for fault, names in faults.items() if names]:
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
        require_same_order(
            {"ids": pandas.Series(ids, ids)} | {name: pandas.Series(0, at) for name, at in labelled.items()}
        )


def has_own_ids(arguments: Mapping[str, Any]) -> bool:
    """Whether their owner may know these rows by other numbers than their positions: an index, or an id column."""
    numberings = [
        index.get_level_values(level) for index in _indexes(arguments).values() for level in range(index.nlevels)
    ]
    x = arguments["x"]
    for name in () if isinstance(x, list | tuple) else column_names(x) or ():
        if ID_NAME.search(str(name)) and _are_distinct(column := _present(x[name])):
            # Fractions are ids that were scaled, or else a measure such as a price index.
            fractions = column.dtype.kind == "f" and (column % 1).any()
            numberings += [column] if not fractions or str(name).lower().endswith("id") else []
    return any(_are_numbers(each) and not np.array_equal(each, np.arange(len(each))) for each in numberings)


def _present(column: Any) -> np.ndarray:
    return np.asarray(column.dropna() if hasattr(column, "dropna") else column)


def _are_distinct(column: np.ndarray) -> bool:
    return len(set(column.ravel().tolist()) if column.dtype == object else np.unique(column)) == len(column)


def _are_numbers(labels: Any) -> bool:
    labels = np.asarray(labels)
    return labels.dtype.kind in "iuf" or (labels.dtype == object and any(str(each).isdigit() for each in labels))


def _indexes(arguments: Mapping[Any, Any]) -> dict[str, Any]:
    # Whoever holds a frame has imported pandas already.
    pandas = sys.modules.get("pandas")
    kinds = () if pandas is None else (pandas.DataFrame, pandas.Series)
    parts = {
        f"{name}[{key!r}]": part for name, x in arguments.items() if is_several(x) for key, part in parts_of(x).items()
    }
    return {name: value.index for name, value in {**arguments, **parts}.items() if isinstance(value, kinds)}
