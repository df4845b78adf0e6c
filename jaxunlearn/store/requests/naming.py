"""Which rows a name means. Where it could mean others, the request is refused."""

import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxunlearn.core.data.keys import key_form
from jaxunlearn.core.errors import RequestError, listed
from jaxunlearn.store.data.rows import FEATURE
from jaxunlearn.store.data.segments import Segments
from jaxunlearn.store.ledger import Kind
from jaxunlearn.store.requests import returns
from jaxunlearn.store.version import Version
from jaxunlearn.tables.arrow import key_forms, matches, pa, pc, strings
from jaxunlearn.tables.headers import plain_name
from jaxunlearn.tables.identifiers import could_number_rows, described, numbers_rows_otherwise, whole_numbers

log = logging.getLogger(__name__)

_NOTHING = "Nothing was changed."
_WHOLE = r"^([0-9]+)(?:\.0)?$"


def as_stored(version: Version, kind: str, names: list[str]) -> list[str]:
    """The names in the form that the store has. macOS keeps an accent apart, and pandas may write 7 as 7.0."""
    found = held(version, kind, names)
    unknown = [name for name in names if name not in found]
    # One who was erased is never taken for another who was left.
    forms = {name: _forms(name) for name, by in zip(unknown, version.erasures(kind, unknown), strict=True) if not by}
    found = held(version, kind, itertools.chain.from_iterable(forms.values()))
    return [next((each for each in forms.get(name, ()) if each in found), name) for name in names]


def as_new(version: Version, kind: str, keys: Any) -> Any:
    """The same for a column of new rows. If it was saved as floats and the fitted one was not, it loses its ".0"."""
    names = (distinct := keys.unique()).to_pylist()
    if matches(distinct, r"[0-9]+\.0").all() and not any(version.erasures(kind, names)):
        some = next(iter(version.segments)).column(kind)
        names = names if matches(some, r"[0-9]+\.0").any() else [name.removesuffix(".0") for name in names]
    return strings(as_stored(version, kind, names)).take(pc.index_in(keys, distinct))


def _forms(name: str) -> list[str]:
    if whole := re.fullmatch(_WHOLE, name):
        return [whole[1], f"{whole[1]}.0"]
    return [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]


def held(version: Version, kind: str, names: Iterable[str]) -> set[str]:
    column = version.segments.names_matching(kind, names := list(names))
    return set(column.filter(pc.is_in(column, strings(names))).to_pylist())


def alike(segments: Segments, kind: str, names: list[str]) -> list[str]:
    """The ids or subjects that are spelt like one of the names, or are one."""
    distinct = segments.names_matching(kind, names).unique()
    return distinct.filter(pc.is_in(key_forms(distinct), key_forms(strings(names)))).to_pylist()


def padded_otherwise(version: Version, kind: str, names: list[str]) -> dict[str, str]:
    """Those that the store does not hold, each with a name that it does hold, which has more or fewer leading zeros."""
    near = version.segments.names_matching(kind, names).unique().to_pylist()
    stored, forms = {returns.plain_form(each): each for each in near}, set(map(key_form, near))
    strangers = (name for name in names if key_form(name) not in forms) if near else ()
    return {name: stored[form] for name in strangers if (form := returns.plain_form(name)) in stored}


def returning(version: Version, kind: Kind, names: list[str]) -> list[returns.Return]:
    """Those that were erased. One that the store holds has been let back, or was left as another person."""
    found, some = held(version, kind, names), next(iter(version.segments)).column(kind)
    widths = set(map(len, some.filter(pc.match_substring_regex(some, "^0[0-9]+$")).to_pylist()))
    return returns.returning(version, kind, (name for name in names if name not in found), widths)


def require_known(version: Version, kind: str, names: list[str], *, skip_unknown: bool) -> None:
    found = held(version, kind, names)
    if not (unknown := [name for name in names if name not in found]):
        return
    message = f"{len(unknown):,} of {len(names):,} {kind}s are not in the store: {listed(unknown)}."
    erasures = version.erasures(kind, unknown)
    if earlier := [each.request_id for each in erasures if each]:
        message += f" {len(earlier):,} of those were erased by the requests {listed(dict.fromkeys(earlier))}."
    if not skip_unknown:
        raise RequestError(f"{message} {_NOTHING} Leave them out, and send the request again.")
    strangers = [name for name, by in zip(unknown, erasures, strict=True) if by is None]
    if meant := _garbled(version.segments, kind, strangers):
        raise RequestError(
            f"{message} They cannot be skipped, since they may stand for {listed(meant)}. {_NOTHING} Write each name "
            "as the store has it, on a line of its own, or leave it out."
        )
    log.warning("%s They are skipped.", message)


def _garbled(segments: Segments, kind: str, names: list[str]) -> list[str]:
    """The keys that a list may have turned into those names, by joining cells or by taking them for numbers."""
    cells = [cell.strip(' "') for name in names for cell in re.split(r"[,;\t|]", name)]
    numbers = [found[1] for cell in cells if (found := re.fullmatch(r"0*([0-9]+?)(?:\.0+)?", cell))]
    distinct = segments.names_matching(kind, cells).unique()
    bare = pc.replace_substring_regex(distinct, r"^0*([0-9]+?)(?:\.0+)?$", r"\1") if numbers else distinct
    return distinct.filter(pc.or_(pc.is_in(distinct, strings(cells)), pc.is_in(bare, strings(numbers)))).to_pylist()


def require_row_numbers(version: Version, ids: list[str]) -> None:
    """For a store that numbers its rows: refuse ids that could be the table's own."""
    settings, segments = version.settings, version.segments
    if np.isnan(wanted := whole_numbers(strings(ids))).any():
        raise RequestError(
            f"This store was fitted without an id column, so its ids are row numbers from 0, and not "
            f"{listed(np.array(ids)[np.isnan(wanted)])}. {_NOTHING} Name subjects, or fit a new store with an id."
        )
    # A store that did not record its source knows only the names of the columns that it no longer has.
    doubts = dict.fromkeys(settings.ignored, True) if settings.source is None else settings.source.numberings
    known = held(version, "id", ids)
    strangers = [name for name, by in zip(ids, version.erasures("id", ids), strict=True) if not (by or name in known)]
    # The numbers of added rows may have run into those of another numbering, which are not kept.
    added = version.ledger.rows_taken() > version.first.rows and wanted.max() >= version.first.rows
    rival = next((name for name, overlaps in doubts.items() if overlaps or strangers or added), None)
    columns = {name: FEATURE + name for name in segments.none.features.column_names}
    columns |= {settings.subject: "subject"} if settings.subject else {}
    rival = rival or next((name for name in [*columns, *settings.ignored] if plain_name(name) == "id"), None)
    # An erased row may have had the least or the greatest of a column's numbers.
    erased = version.ledger.rows_taken() - segments.count
    for name, column in columns.items() if rival is None else ():
        numbers = whole_numbers_of(segments, column)
        least, most = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
        # Only a column that could number the rows is worth reading every id for.
        could = could_number_rows(name, numbers) and ((least - erased <= wanted) & (wanted <= most + erased)).any()
        if could and numbers_rows_otherwise(name, numbers, whole_numbers_of(segments, "id")):
            rival = name
            break
    if rival is not None:
        raise RequestError(
            f"This store numbers its rows from 0, but its table had {described(rival)} too, so an id could mean "
            f"either. {_NOTHING} Name subjects, or fit a new store with a named column as the id. If you do mean row "
            "numbers, pass --row-numbers (row_numbers=True)."
        )


def whole_numbers_of(segments: Segments, column: str) -> np.ndarray:
    """`whole_numbers` of a column of `Rows.table`. A category is parsed once for each segment."""
    kind, name = segments.schema.field(column).type, column.removeprefix(FEATURE)
    if pa.types.is_string(kind) and name != column:
        coded = (each.categories(name) for each in segments)
        return np.concatenate([np.append(whole_numbers(strings(values)), np.nan)[codes] for values, codes in coded])
    if pa.types.is_string(kind) or pa.types.is_floating(kind):
        return whole_numbers(segments.column(column))
    return np.full(segments.count, np.nan)


def require_one_kind(version: Version, source: str, subjects: list[str]) -> None:
    """For a list with no header, whose names are taken as subjects."""
    settings = version.settings
    if settings.id == settings.subject:
        return
    subjects = list({*as_stored(version, "subject", subjects), *as_stored(version, "id", subjects)})
    named, rows = strings(subjects), version.segments.matching(id=subjects, subject=subjects)
    ids, owners = rows["id"], rows["subject"]
    # A name is beyond doubt if it is the same one row either way.
    differ = pc.not_equal(ids, owners)
    as_subject = set(owners.filter(pc.and_(pc.is_in(owners, named), differ)).to_pylist())
    both = set(ids.filter(pc.and_(pc.is_in(ids, named), differ)).to_pylist()) | (
        as_subject & held(version, "id", subjects)
    )
    both |= {name for name, by in zip(subjects, version.erasures("id", subjects), strict=True) if by} & as_subject
    if both:
        raise RequestError(
            f"{source} has no header, and {listed(sorted(both))} could be ids as well as subjects. {_NOTHING} "
            f"Put {settings.subject!r} or {settings.id or 'id'!r} on its first line."
        )
