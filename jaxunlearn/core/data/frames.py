"""From a pandas DataFrame to mixed rows, and back. pandas is imported only once a frame is given or asked for."""

import dataclasses
import datetime
import itertools
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from jaxunlearn.core.data import cells
from jaxunlearn.core.data.cells import load_pandas
from jaxunlearn.core.data.mixed import MOST_EXACT, Column, Header, Mixed, misfit
from jaxunlearn.core.errors import InputError, listed

# Building and checking many categories takes longer than the rest of a request.
_CATEGORICAL: dict[int, Any] = {}


def is_pandas(x: Any) -> bool:
    # Whoever holds a frame has imported pandas already.
    return (pandas := sys.modules.get("pandas")) is not None and isinstance(x, pandas.DataFrame)


def as_columns(x: Any) -> tuple[Any, Header | None]:
    """Private mixed rows for a DataFrame that a matrix cannot hold, or else `x`; and its header, if it has one."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(x, list) and x and all(isinstance(row, pandas.Series) for row in x):
        mixed, header = as_columns(pandas.DataFrame(x)) if any(row.dtype == object for row in x) else (x, None)
        return (mixed, header) if isinstance(mixed, Mixed) else (x, None)
    if pandas is None or not is_pandas(x) or not x.shape[1]:
        return x, None
    names, dtypes = list(map(cells.plain, x.columns)), x.dtypes.tolist()
    is_named = all(type(name) in (str, int) for name in names) and len(set(names)) == len(names)
    is_native = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(dtypes))
    if all(map(pandas.api.types.is_numeric_dtype, set(dtypes))) and not x.isna().to_numpy().any():
        if not is_named or any(_dtype_name(dtype) is None for dtype in set(dtypes)):
            return x, None
        if is_native and (len(set(dtypes)) == 1 or not _has_long_integers(x)):
            kinds = {dtype: dtype.name for dtype in set(dtypes)}
            return x, tuple(Column(name, kinds[dtype], kinds[dtype]) for name, dtype in zip(names, dtypes, strict=True))
    if not is_named:
        raise InputError(
            f"A DataFrame of mixed columns needs a text or an integer for each as its own name, not {listed(names)}. "
            "Rename the columns."
        )
    header, vectors = zip(*(_column(name, x.iloc[:, at]) for at, name in enumerate(names)), strict=True)
    rows = Mixed(header, vectors)
    return rows if rows.obstacle() else x, header


def as_frame(rows: Mixed) -> Any:
    """A new DataFrame, which shares no memory with other rows."""
    pandas = load_pandas()
    series = map(_series, rows.header, rows.vectors)
    return pandas.DataFrame({column.name: each for column, each in zip(rows.header, series, strict=True)}, copy=False)


def matrix_frame(matrix: np.ndarray, header: Header) -> Any:
    if {column.dtype for column in header} != {matrix.dtype.name}:
        return as_frame(Mixed.of_matrix(matrix, header))
    return load_pandas().DataFrame(matrix, columns=[column.name for column in header], copy=True)


def blanked(frame: Any, names: Iterable[str | int]) -> Any:
    """A copy of a DataFrame in which those columns hold what revoked ones do."""
    frame = frame.copy()
    for name in names:
        column = _column(name, frame[name])[0].revoked()
        frame[name] = _series(column, column.blanks(len(frame))).set_axis(frame.index)
    return frame


def conformed(rows: Mixed, header: Header, revoked: Sequence[Any]) -> Mixed:
    """Corrected or added rows in the dtypes of `header`, which gains the new categories that they use."""
    columns, vectors = [], []
    for at, (wanted, given, vector) in enumerate(zip(header, rows.header, rows.vectors, strict=True)):
        if at in revoked:
            vector = wanted.blanks(len(vector))
        elif (given.dtype, given.holds, given.stored) != (wanted.dtype, wanted.holds, wanted.stored) or (
            wanted.categories is not None and given.categories is None
        ):
            vector = _converted(_series(given, vector), wanted)
        columns.append(wanted if at in revoked else _with_categories(wanted, given, vector))
        vectors.append(vector)
    return Mixed(tuple(columns), tuple(vectors))


def _with_categories(wanted: Column, given: Column, vector: np.ndarray) -> Column:
    if wanted.categories is None:
        return wanted
    # Not those that the given column merely lists: it may be cut from a frame that still holds an erased person.
    new = dict.fromkeys(cell for cell in vector if cell == cell and cell not in wanted.codes)
    if new and wanted.ordered and given.ordered and all(cell in given.codes for cell in new):
        return wanted.joined(given.without({each for each in given.codes if each not in wanted.codes} - new.keys()))
    return wanted.joined(dataclasses.replace(wanted, categories=tuple(new), ordered=False))


def _converted(series: Any, wanted: Column) -> np.ndarray:
    """The vector of a series in another dtype, unless that would change a value other than by rounding a float."""
    pandas, values = load_pandas(), cells.vector(map(cells.plain, series.astype(object)))
    missing = pandas.isna(values)
    if odd := [cell for cell in values[~missing] if not _is_of_kind(cell, wanted)]:
        raise misfit(wanted, odd)
    if wanted.dtype == "object":
        keeps_marks = series.dtype == object and wanted.categories is None
        return values if keeps_marks else np.where(missing, np.nan, values)
    present = values[~missing]
    if missing.any() and wanted.stored.kind in "biu":
        raise misfit(wanted, values[missing][:1])
    if (cast := _cast(present, wanted)) is None:
        lost = (cell for cell in present if _cast(cells.vector([cell]), wanted) is None)
        raise misfit(wanted, itertools.islice(lost, 5))
    vector = np.zeros(len(values), wanted.stored)
    if missing.any():
        vector[missing] = "NaT" if vector.dtype.kind in "mM" else np.nan
    vector[~missing] = _vector(cast, wanted)
    return vector


def _cast(values: np.ndarray, wanted: Column) -> Any:
    pandas = load_pandas()
    try:
        with np.errstate(invalid="ignore", over="raise"):
            given = values.astype(wanted.holds) if wanted.is_numeric else values
            cast = pandas.Series(pandas.array(given, _dtype(wanted.dtype)), dtype=_dtype(wanted.dtype))
    except (TypeError, ValueError, ArithmeticError):
        return None
    return cast if wanted.holds.startswith("float") or cast.tolist() == values.tolist() else None


def _is_of_kind(cell: Any, column: Column) -> bool:
    if column.is_numeric:
        return type(cell) in cells.NUMBERS
    if column.holds.startswith("datetime"):
        is_zoned = ", " in column.dtype
        return isinstance(cell, datetime.datetime) and (cell.tzinfo is not None) == is_zoned
    if column.holds.startswith("timedelta"):
        return isinstance(cell, datetime.timedelta)
    return column.holds == "any" or type(cell) is (str if column.holds == "text" else datetime.date)


def _column(name: str | int, series: Any, *, of_categories: bool = False) -> tuple[Column, np.ndarray]:
    pandas = load_pandas()
    if isinstance(series.dtype, pandas.CategoricalDtype):
        own = pandas.Series(series.cat.categories, dtype=series.cat.categories.dtype)
        column, _ = _column(name, own, of_categories=True)
        categories = tuple(map(cells.plain, own.astype(object)))
        column = dataclasses.replace(column, categories=categories, ordered=bool(series.cat.ordered))
        return column, cells.vector([*categories, np.nan])[series.cat.codes.to_numpy()]
    if series.dtype == object:
        return _objects(name, series)
    # Intervals are the categories that `cut` gives. A column of them would have nothing to hold once it is revoked.
    if (dtype := _dtype_name(series.dtype)) is None or (dtype.startswith("interval") and not of_categories):
        raise InputError(
            f"Column {name!r} has the dtype {series.dtype}, which a Dataset cannot hold. Convert it to dense numbers, "
            "text, categories or datetimes, whose zone has a name such as 'Europe/Paris'."
        )
    column = Column(name, dtype, _holds(series.dtype))
    return column, _vector(series, column)


def _objects(name: str | int, series: Any) -> tuple[Column, np.ndarray]:
    vector = series.to_numpy(copy=True)
    if not all(map(cells.is_storable, set(map(type, vector)))):
        vector = cells.vector(map(cells.plain, vector))
    if odd := sorted(kind.__name__ for kind in set(map(type, vector)) if not cells.is_storable(kind)):
        raise InputError(
            f"Column {name!r} holds values of type {listed(odd)}, which a Dataset cannot hold. Convert them to "
            "numbers, text or datetimes."
        )
    present = vector[~load_pandas().isna(vector)]
    kinds = set(map(type, present))
    holds = "float64" if kinds and kinds <= cells.NUMBERS else "any"
    if len(kinds) == 1:
        holds = {str: "text", datetime.date: "date", bool: "bool", int: "int64"}.get(kinds.pop(), holds)
    return Column(name, "object", holds), vector


def _vector(series: Any, column: Column) -> np.ndarray:
    if column.stored.hasobject:
        values = series.astype(object).to_numpy() if series.dtype.kind in "mM" else series.to_numpy(object)
        return np.where(series.isna().to_numpy(), np.nan, values)
    if column.stored.kind == "M" and series.dt.tz is not None:
        series = series.dt.tz_convert("UTC").dt.tz_localize(None)
    return series.astype(column.stored).to_numpy(copy=True)


def _series(column: Column, vector: np.ndarray) -> Any:
    pandas = load_pandas()
    if column.categories is not None:
        codes = np.fromiter(map(column.codes.get, vector, itertools.repeat(-1)), np.intp, len(vector))
        return pandas.Series(pandas.Categorical.from_codes(codes, dtype=_categorical(column)))
    dtype = _dtype(column.dtype)
    if vector.dtype.kind in "mM":
        series = pandas.Series(vector, copy=True)
        zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
        return (series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)).astype(dtype)
    if not isinstance(dtype, np.dtype) and not isinstance(dtype, pandas.StringDtype):
        vector = np.where(vector != vector, np.array(None), vector)
    return pandas.Series(vector, dtype=dtype, copy=True)


def _categorical(column: Column) -> Any:
    if id(column) not in _CATEGORICAL:
        pandas = load_pandas()
        categories = pandas.Index(cells.vector(column.categories or ()), dtype=_dtype(column.dtype))
        _CATEGORICAL[id(column)] = pandas.CategoricalDtype(categories, column.ordered)
        weakref.finalize(column, _CATEGORICAL.pop, id(column), None)
    return _CATEGORICAL[id(column)]


def _holds(dtype: Any) -> str:
    if dtype.type is datetime.date or issubclass(dtype.type, str):
        return "date" if dtype.type is datetime.date else "text"
    if dtype.kind not in "biufmM":
        return "any"
    return f"datetime64[{dtype.unit}]" if hasattr(dtype, "tz") else getattr(dtype, "numpy_dtype", dtype).name


@cache
def _dtype_name(dtype: Any) -> str | None:
    """A name from which `_dtype` makes it again, if its values are of a kind that can be kept."""
    pandas = load_pandas()
    if isinstance(dtype, pandas.StringDtype):
        return f"{dtype.name} in {dtype.storage}"
    if isinstance(dtype, pandas.SparseDtype) or (
        _holds(dtype) == "any" and not isinstance(dtype, pandas.IntervalDtype)
    ):
        return None
    name = "utf8[pyarrow]" if str(dtype) == "string[pyarrow]" else str(dtype)
    try:
        return name if _dtype(name) == dtype else None
    except (TypeError, NotImplementedError):
        return None


@cache
def _dtype(name: str) -> Any:
    pandas, (kind, _, storage) = load_pandas(), name.partition(" in ")
    if storage:
        return pandas.StringDtype(storage, **({"na_value": np.nan} if kind == "str" else {}))
    return pandas.api.types.pandas_dtype(name)


def _has_long_integers(frame: Any) -> bool:
    long = [frame.select_dtypes(dtype).to_numpy() for dtype in (np.int64, np.uint64)]
    return any(int(each.max(initial=0)) > MOST_EXACT or int(each.min(initial=0)) < -MOST_EXACT for each in long)
