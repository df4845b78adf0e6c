"""Receipts, each chained to the one before, in SQLite files. A request writes a new copy of the last with one more."""

import contextlib
import dataclasses
import hashlib
import hmac
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

from jaxunlearn.core.errors import StorageError

Kind: TypeAlias = Literal["id", "subject"]

# How much of a receipt's hash a log shows.
SHORT_HASH = 16
# SQLite has room for 512 bytes, with the ending of a journal's name.
_LONGEST_PATH = 500
# Receipts of format 1 had no such fields. So where they are empty they are not stored, exported or hashed.
_OPTIONAL = ("alike", "returned")
_LISTS = ("features", "erased", *_OPTIONAL)
_SCHEMA = """
CREATE TABLE IF NOT EXISTS receipts (
    number INTEGER PRIMARY KEY, request_id TEXT NOT NULL UNIQUE, time TEXT NOT NULL, action TEXT NOT NULL,
    method TEXT NOT NULL, guarantee TEXT NOT NULL, rows INTEGER NOT NULL, rows_left INTEGER NOT NULL,
    features TEXT NOT NULL, erased TEXT NOT NULL, milliseconds INTEGER NOT NULL,
    data_before TEXT, data_after TEXT NOT NULL, model_before TEXT, model_after TEXT NOT NULL,
    previous TEXT, hash TEXT NOT NULL
)
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Receipt:
    """The record of one request. It holds no value, id or name from the table.

    Attributes:
        number: Its place in the ledger. The fit is number 0.
        time: In UTC, as in ISO 8601.
        action: "fit", "forget", "correct" or "add".
        rows: How many were fitted, erased, corrected or added, or had a value in a revoked column.
        features: The columns that it revoked.
        erased: A keyed hash of each erased id, and of each subject whose last row went. See `Store.erased`.
        alike: Keyed hashes of the plain forms of those names, by which `Store.add` knows their other spellings.
        returned: Keyed hashes of the erased ids and subjects that it added again.
        data_before, data_after, model_before, model_after: Hashes of the store's files, with a salt that is erased
            when they are.
        previous: The `hash` of the receipt before.
        hash: The SHA-256 of all the other fields of `to_json`, as JSON with sorted keys and no spaces.
    """

    number: int
    request_id: str
    time: str
    action: Literal["fit", "forget", "correct", "add"]
    method: str
    guarantee: str
    rows: int
    rows_left: int
    features: tuple[str, ...]
    erased: tuple[str, ...] = dataclasses.field(repr=False)
    alike: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    returned: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    milliseconds: int
    data_before: str | None
    data_after: str
    model_before: str | None
    model_after: str
    previous: str | None
    hash: str = ""

    def to_json(self) -> str:
        """The fields, as `jaxunlearn log --json` exports them: without `alike` and `returned` if they are empty."""
        return json.dumps(exported(self), indent=1)


def exported(receipt: Receipt) -> dict[str, Any]:
    return {name: value for name, value in vars(receipt).items() if value or name not in _OPTIONAL}


def sealed(receipt: Receipt) -> Receipt:
    fields = {name: value for name, value in exported(receipt).items() if name != "hash"}
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return dataclasses.replace(receipt, hash=hashlib.sha256(text.encode()).hexdigest())


def keyed_hashes(key: bytes, kind: Kind, names: Iterable[str]) -> list[str]:
    return [hmac.digest(key, f"{kind}:{name}".encode(errors="surrogatepass"), "sha256")[:16].hex() for name in names]


def append(path: Path, receipt: Receipt) -> None:
    """To a file that no reader can see yet, so it needs no journal."""
    row = {name: json.dumps(value) if name in _LISTS else value for name, value in exported(receipt).items()}
    with _connected(path, write=True) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute(_SCHEMA)
        columns = [each[1] for each in database.execute("PRAGMA table_info(receipts)")]
        for name in (name for name in _OPTIONAL if name not in columns):
            database.execute(f"ALTER TABLE receipts ADD COLUMN {name} TEXT")
        database.execute(f"INSERT INTO receipts ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)
        database.commit()


def begin(path: Path, earlier: int) -> None:
    """An empty file that goes on from so many receipts."""
    with _connected(path, write=True) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute(_SCHEMA)
        database.execute(f"PRAGMA user_version = {earlier:d}")
        database.commit()


def count(path: Path) -> int:
    """Of the receipts in this file and before it."""
    with _connected(path, write=False) as database:
        queries = ("PRAGMA user_version", "SELECT count(*) FROM receipts")
        return sum(database.execute(query).fetchone()[0] for query in queries)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A request asks for the few receipts that it needs, so its time hardly grows with their number.

    Attributes:
        paths: Its files, from the earliest.
    """

    paths: list[Path]

    def receipts(self) -> list[Receipt]:
        return [_receipt(row, path) for path in self.paths for row in _rows(path, "* FROM receipts ORDER BY number")]

    def numbered(self, number: int) -> Receipt:
        if (found := self._one("number", number, self.paths[::-1] if number else self.paths)) is None:
            raise StorageError(f"Receipt {number} is missing from {self.paths[-1]}. Restore the store from a backup.")
        return found

    def under(self, request_id: str) -> Receipt | None:
        return self._one("request_id", request_id, self.paths)

    def latest(self, field: str, hashes: list[str]) -> dict[str, Receipt]:
        """For each of the keyed hashes that a receipt has in that field, the latest one that does."""
        wanted, found = set(hashes), dict[str, Receipt]()
        for row, path in self._filled(field) if wanted else ():
            if not wanted.isdisjoint(str(row[field]).split('"')):
                receipt = _receipt(row, path)
                found |= dict.fromkeys(wanted.intersection(getattr(receipt, field)), receipt)
        return found

    def has_any(self, field: str) -> bool:
        return next(self._filled(field), None) is not None

    def rows_taken(self) -> int:
        """How many rows the fit and all additions brought in."""
        query = "rows FROM receipts WHERE action IN ('fit', 'add')"
        return sum(row["rows"] for path in self.paths for row in _rows(path, query))

    def _filled(self, field: str) -> Iterator[tuple[sqlite3.Row, Path]]:
        query = f"* FROM receipts WHERE action = '{'add' if field == 'returned' else 'forget'}' ORDER BY number"
        rows = ((row, path) for path in self.paths for row in _rows(path, query))
        return ((row, path) for row, path in rows if dict(row).get(field) not in (None, "[]"))

    def _one(self, field: str, value: Any, paths: list[Path]) -> Receipt | None:
        query = f"* FROM receipts WHERE {field} = ?"
        return next((_receipt(row, path) for path in paths for row in _rows(path, query, value)), None)


def broken_links(chain: list[Receipt], count: int, head: str) -> Iterator[str]:
    """What is wrong with a chain that should have `count` receipts, and end in the hash `head`."""
    by_number = {receipt.number: receipt for receipt in chain}
    for number in sorted(set(range(count)) - set(by_number)):
        neighbour = by_number.get(number - 1)
        yield f"Receipt {number} is missing{f', after request {neighbour.request_id!r}' if neighbour else ''}."
    for receipt in chain:
        name = f"Receipt {receipt.number} (request {receipt.request_id!r})"
        following = by_number.get(receipt.number + 1)
        if not 0 <= receipt.number < count:
            yield f"{name} was added: the store has served {count} requests."
        elif sealed(receipt) != receipt:
            yield f"{name} was edited: its hash does not match its contents."
        elif receipt.number == count - 1 and receipt.hash != head:
            yield f"{name} was replaced: it is not the last receipt that the manifest names."
        elif following is not None and sealed(following) == following and following.previous != receipt.hash:
            yield f"{name} was replaced: receipt {following.number} follows another."


def _rows(path: Path, selection: str, *values: Any) -> list[sqlite3.Row]:
    with _connected(path, write=False) as database:
        database.row_factory = sqlite3.Row
        return database.execute(f"SELECT {selection}", values).fetchall()


def _receipt(stored: sqlite3.Row, path: Path) -> Receipt:
    row = {name: value for name, value in dict(stored).items() if value is not None or name not in _OPTIONAL}
    try:
        lists: dict[str, Any] = {name: tuple(json.loads(row[name])) for name in _LISTS if name in row}
        receipt = Receipt(**row | lists)
        json.dumps(vars(receipt))
        if not isinstance(receipt.number, int):
            raise ValueError("it has no number")
    except (KeyError, TypeError, ValueError) as error:
        name = f"Receipt {row.get('number')} (request {row.get('request_id')!r})"
        raise StorageError(f"{name} in {path} was edited, and cannot be read: {error}.") from error
    return receipt


@contextlib.contextmanager
def _connected(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """By way of memory if SQLite cannot open a path so long. Only then, since not every build of it can do that."""
    long = len(os.fsencode(path)) > _LONGEST_PATH
    uri = "file::memory:" if long else f"{path.as_uri()}?{'mode=rwc' if write else 'mode=ro&immutable=1'}"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            if long and path.exists():
                database.deserialize(path.read_bytes())
            yield database
            if long and write:
                path.write_bytes(database.serialize())
    # SQLite reports some damage as a lack of memory.
    except (sqlite3.Error, OSError, UnicodeDecodeError, IndexError, MemoryError) as error:
        raise StorageError(f"Cannot use the ledger {path}: {str(error) or 'it is damaged'}.") from error
