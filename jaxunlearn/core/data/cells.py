"""The Python values in a table's cells: which kinds there are, and each one as a text that gives it back exactly."""

import datetime
import hashlib
import json
import struct
import sys
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from jaxunlearn.core.errors import UnsupportedError

EPOCH = datetime.date(1970, 1, 1)
NUMBERS = frozenset({bool, int, float, Decimal})


def vector(cells: Iterable[Any]) -> np.ndarray:
    return np.fromiter(cells, object)


def plain(cell: Any) -> Any:
    """With Python's own type in place of NumPy's, or of a subclass of `str`."""
    if isinstance(cell, str):
        return str.__str__(cell)
    return cell.item() if isinstance(cell, np.bool_ | np.integer | np.floating) else cell


def is_storable(kind: type) -> bool:
    return kind is str or _name(kind) in _CODECS


def written(cell: Any) -> str:
    """The name of its type and its value. A text has only the colon before it."""
    if type(cell) is str:
        return ":" + cell
    return f"{(name := _name(type(cell)))}:{_CODECS[name][0](cell)}"


def parsed(text: str) -> Any:
    name, _, value = text.partition(":")
    return _CODECS[name][1](value) if name else value


def bits(cells: np.ndarray) -> np.ndarray:
    """64 bits for each cell. A number has those of its float, and what a revoked column holds has none set."""
    values = cells.tolist()
    # Equal cells of different types, such as 1 and 1.0, have equal bits too.
    known = {cell: _bits(cell) for cell in dict.fromkeys(values)}
    return np.fromiter(map(known.__getitem__, values), np.uint64, len(values))


def packed(cells: Iterable[Any]) -> dict[str, np.ndarray]:
    """As arrays of numbers: the distinct cells' texts end to end, where each ends, and which one each row has."""
    places: dict[str, int] = {}
    codes = [places.setdefault(text, len(places)) for text in map(written, cells)]
    return {
        "bytes": np.frombuffer("".join(places).encode(errors="surrogatepass"), np.uint8),
        "ends": np.cumsum(list(map(len, places)), dtype=np.int64),
        "codes": np.array(codes, np.min_scalar_type(len(places))),
    }


def unpacked(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    text, ends = arrays["bytes"].tobytes().decode(errors="surrogatepass"), arrays["ends"].tolist()
    return vector(parsed(text[start:end]) for start, end in zip([0, *ends], ends, strict=False))[arrays["codes"]]


def _bits(cell: Any) -> int:
    kind = type(cell)
    if kind in NUMBERS and not (kind is int and abs(cell) > sys.float_info.max):
        return int.from_bytes(struct.pack("<d", float(cell) + 0.0 if cell == cell else np.nan), "little")
    if (kind is str and not cell) or (kind is datetime.date and cell == EPOCH):
        return 0
    text = written(cell)
    if kind.__name__ in ("datetime", "Timestamp") and cell.tzinfo is not None:
        text = written(cell.astimezone(datetime.UTC))
    text = text.removeprefix("datetime").removeprefix("Timestamp")
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "little")


def _name(kind: type) -> str:
    own = kind.__module__.partition(".")[0] in ("builtins", "datetime", "decimal", "uuid", "pandas")
    return kind.__name__ if own else ""


def load_pandas() -> Any:
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise UnsupportedError("These rows are a DataFrame. Install pandas: pip install pandas") from error
    return pandas


def _zoned(moment: Any) -> str:
    return f"{moment.isoformat()} {getattr(moment.tzinfo, 'key', None) or ''}"


def _in_zone(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def moment(text: str) -> Any:
        value, zone = text.split(" ", 1)
        return parse(value).astimezone(zoneinfo.ZoneInfo(zone)) if zone else parse(value)

    return moment


def _interval(text: str) -> Any:
    left, right, closed = json.loads(text)
    return load_pandas().Interval(parsed(left), parsed(right), closed)


# For the name of each type, how to write a value and how to read it.
_CODECS: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "NoneType": (lambda _: "", lambda _: None),
    "NAType": (lambda _: "", lambda _: load_pandas().NA),
    "NaTType": (lambda _: "", lambda _: load_pandas().NaT),
    "bool": (str, "True".__eq__),
    "int": (str, int),
    "float": (repr, lambda text: np.nan if text == "nan" else float(text)),
    "Decimal": (str, Decimal),
    "bytes": (bytes.hex, bytes.fromhex),
    "UUID": (str, uuid.UUID),
    "date": (str, datetime.date.fromisoformat),
    "time": (str, datetime.time.fromisoformat),
    "datetime": (_zoned, _in_zone(datetime.datetime.fromisoformat)),
    "Timestamp": (_zoned, _in_zone(lambda text: load_pandas().Timestamp(text))),
    "Timedelta": (str, lambda text: load_pandas().Timedelta(text)),
    "Interval": (
        lambda cell: json.dumps([written(plain(cell.left)), written(plain(cell.right)), cell.closed]),
        _interval,
    ),
}
