"""A request to erase rows, people or columns. All that can be refused is refused here."""

import dataclasses
import re
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from jaxunlearn.core.data.keys import ROUNDED
from jaxunlearn.core.errors import RequestError, listed
from jaxunlearn.core.printing import in_ascii
from jaxunlearn.store.data.rows import FEATURE, Rows
from jaxunlearn.store.data.segments import Segments
from jaxunlearn.store.ledger import Receipt, keyed_hashes
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.requests import naming, returns
from jaxunlearn.store.settings import Settings
from jaxunlearn.store.version import Step, Version
from jaxunlearn.tables.arrow import pc, strings
from jaxunlearn.tables.headers import Names
from jaxunlearn.tables.identifiers import numbers_rows_otherwise
from jaxunlearn.tables.reader import KeyList, read_keys

_NOTHING_LEFT = "The request leaves nothing to train on. Delete the store instead."


@dataclasses.dataclass(frozen=True)
class Erasure:
    """The options are those of `Store.forget`.

    Attributes:
        given: The names that are not in files, under "id" and "subject".
    """

    version: Version
    given: dict[str, list[str]]
    features: list[str]
    files: list[Path]
    encoding: str | None = None
    skip_unknown: bool = False
    leave_similar: bool = False
    row_numbers: bool = False

    erases = True

    def step(self) -> Step:
        version, settings, segments = self.version, self.version.settings, self.version.segments
        if self.given["subject"] and settings.subject is None:
            raise RequestError("This store was fitted without a subject column. Name the rows by id.")
        self._require_plain_lists()
        if "id" in self._keys and settings.id is None and not self.row_numbers:
            naming.require_row_numbers(version, self._keys["id"])
        keys = {kind: naming.as_stored(version, kind, names) for kind, names in self._keys.items()}
        self._require_all_digits(keys)
        if not (self._revoked() or keys):
            raise RequestError("The request matches nothing: it names no row, subject or feature.")
        if len(self._columns) == len(version.coding.encoder.positions):
            raise RequestError(_NOTHING_LEFT)
        gone = self._named(keys)
        after = segments.changed(removed=gone["id"], revoked=self._columns)
        self._require_none_alike(after)
        for kind, names in keys.items():
            naming.require_known(version, kind, names, skip_unknown=self.skip_unknown)
        if not after.count:
            raise RequestError(_NOTHING_LEFT)
        settings, by_kind = self._settings(), self._erased(keys, gone, after).items()
        erased, alike = (
            tuple(sorted(each for kind, own in by_kind for each in hashes(version.key, kind, own)))
            for hashes in (keyed_hashes, returns.alike_hashes)
        )
        coding = Coding.of(after.sums, settings)
        return Step("forget", settings, after, coding, self._hit(gone), tuple(self._columns), erased, alike)

    def wording(self) -> Any:
        return ["forget", {kind: sorted(names) for kind, names in self.given.items()}, sorted(self._columns)]

    def contents(self) -> dict[str, Any]:
        return {"names": ["forget", {kind: sorted(names) for kind, names in self._keys.items()}, sorted(self._columns)]}

    def was_done_by(self, receipt: Receipt) -> bool:
        version = self.version
        if receipt.action != "forget" or set(receipt.features) != set(self._columns):
            return False
        if "subject" in self._keys and version.settings.subject is None:
            return False
        self._require_plain_lists()
        counts = {}
        for kind, names in self._keys.items():
            counts[kind] = len(set(keyed_hashes(version.key, kind, names)).intersection(receipt.erased))
            if naming.held(version, kind, names) or (counts[kind] < len(names) and not self.skip_unknown):
                return False
        self._require_none_alike(version.segments)
        # The receipt has a hash for each of its rows and subjects, so it also shows if it erased more than this names.
        if not counts or receipt.features:
            return bool(receipt.features) and any(counts.values()) == bool(receipt.erased)
        totals = {"id": receipt.rows, "subject": len(receipt.erased) - receipt.rows}
        return len(counts) == 2 or all(count == totals[kind] for kind, count in counts.items())

    @cached_property
    def _lists(self) -> list[tuple[Path, Any, KeyList]]:
        """Each file, with the kind of name that it has."""
        settings = self.version.settings
        # The subject comes last, so that it wins if one column is both.
        kinds = {settings.id or "id": "id"} | ({settings.subject: "subject"} if settings.subject else {})
        found = [(path, read_keys(path, list(kinds), self.encoding)) for path in self.files]
        return [(path, kinds[each.column or list(kinds)[-1]], each) for path, each in found]

    @cached_property
    def _keys(self) -> dict[Any, list[str]]:
        keys = {kind: list(names) for kind, names in self.given.items()}
        for _, kind, each in self._lists:
            keys[kind] += each.keys
        return {kind: list(dict.fromkeys(names)) for kind, names in keys.items() if names}

    @cached_property
    def _columns(self) -> list[str]:
        settings = self.version.settings
        roles = filter(None, (settings.target, settings.id, settings.subject))
        names = Names([*self.version.coding.encoder.positions, *roles, *settings.ignored], "The store")
        return list(dict.fromkeys(map(names.find, self.features)))

    def _revoked(self) -> list[str]:
        settings = self.version.settings
        for name in self._columns:
            if name in (settings.target, settings.id, settings.subject):
                raise RequestError(
                    f"{name!r} is the store's target, id or subject. Only an input column can be revoked."
                )
            if name not in self.version.coding.encoder.positions:
                raise RequestError(f"The store does not hold {name!r}: it was dropped at the fit, or revoked earlier.")
        return self._columns

    def _named(self, keys: dict[Any, list[str]]) -> Rows:
        """The rows that have one of those ids or subjects."""
        rows = self.version.segments.matching(**keys)
        masks = [pc.is_in(rows[kind], strings(names)) for kind, names in keys.items()]
        return rows.where(reduce(pc.or_, masks)) if masks else rows

    def _hit(self, gone: Rows) -> Any:
        """The ids of those rows, and of all that have a value in a revoked column."""
        if not self._columns:
            return gone["id"]
        ids = (segments := self.version.segments).column("id")
        touched = [segments.column(FEATURE + name).is_valid() for name in self._columns]
        return ids.filter(reduce(pc.or_, touched, pc.is_in(ids, gone["id"])))

    def _settings(self) -> Settings:
        """A revoked column that numbered the rows still makes an id doubtful."""
        settings, segments = self.version.settings, self.version.segments
        if (source := settings.source) and settings.id is None and self._columns:
            positions = naming.whole_numbers_of(segments, "id")
            numbers = {name: naming.whole_numbers_of(segments, FEATURE + name) for name in self._columns}
            numberings = {
                name: bool((each <= max(positions.max(), self.version.ledger.rows_taken())).any())
                for name, each in numbers.items()
                if numbers_rows_otherwise(name, each, positions)
            }
            source = dataclasses.replace(source, numberings=source.numberings | numberings)
        if source:
            orders = {name: order for name, order in source.date_orders.items() if name not in self._columns}
            source = dataclasses.replace(source, date_orders=orders)
        text = [name for name in settings.text if name not in self._columns]
        return dataclasses.replace(settings, ignored=settings.ignored + self._columns, source=source, text=text)

    def _erased(self, keys: dict[Any, list[str]], gone: Rows, after: Segments) -> dict[Any, set[str]]:
        """Each erased id, and each subject whose last row went."""
        erased: dict[Any, set[str]] = {"id": set(gone["id"].to_pylist())}
        if self.version.settings.subject is not None:
            names = set(gone["subject"].to_pylist())
            erased["subject"] = names.difference(after.names_matching("subject", names).to_pylist())
        for kind, stored in keys.items():
            # Also in the form that was asked for, in which the ledger will be asked too.
            erased[kind] |= {name for name, each in zip(self._keys[kind], stored, strict=True) if each in erased[kind]}
        return erased

    def _require_plain_lists(self) -> None:
        segments, kinds = self.version.segments, ["id", "subject"] if self.version.settings.subject else ["id"]
        for path, kind, each in self._lists:
            if each.column is None and kind == "subject":
                naming.require_one_kind(self.version, str(path), each.keys)
            cells = [cell for title in each.titles for cell in (title, *re.split(r"[,;\t|]", title))]
            if cells and (named := [name for kind in kinds for name in naming.alike(segments, kind, cells)]):
                raise RequestError(
                    f"{path} has {listed(named)} above its header or on another sheet, and the store has them too. "
                    "Move them under the header or, if they are not to be erased, remove them."
                )

    def _require_all_digits(self, keys: dict[Any, list[str]]) -> None:
        """A stored id that is rounded still names one row. A subject may be several people."""
        for kind, names in keys.items():
            rounded = set(filter(re.compile(ROUNDED).fullmatch, names))
            if rounded and (rounded := rounded - (naming.held(self.version, kind, rounded) if kind == "id" else set())):
                raise RequestError(
                    f"The {kind}s {listed(sorted(rounded))} have lost digits, so each may stand for several. Write "
                    "every digit or, if the store has them so, name the rows by id."
                )

    def _require_none_alike(self, after: Segments) -> None:
        for kind, names in () if self.leave_similar else self._keys.items():
            if twins := naming.alike(after, kind, names):
                raise RequestError(
                    f"The store also has the {kind}s {_visible(twins)}, which are spelt like those named. Nothing was "
                    "changed. Name them too or, if they are others, pass --leave-similar (leave_similar=True)."
                )


def _visible(names: list[str]) -> str:
    """With escapes too, since such names may look the same."""
    shown = listed(names, 20)
    return shown if shown.isascii() else f"{shown} (that is, {in_ascii(shown)})"
