"""Erased names that come again. The ledger has only keyed hashes of them, so spellings are matched by a plain form."""

import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxunlearn.core.data.keys import key_form
from jaxunlearn.store.ledger import Kind, Receipt, keyed_hashes
from jaxunlearn.store.version import Version


class Return(NamedTuple):
    """
    Attributes:
        erased_by: The latest receipt that erased this name, or one like it.
        hashes: By which the ledger knows it: that of its plain form, and of each spelling that was erased.
    """

    name: str
    erased_by: Receipt
    hashes: list[str]


def plain_form(name: str) -> str:
    """What its spellings share. A spreadsheet drops leading zeros, too."""
    form = key_form(name)
    return form.lstrip("0") or "0" if form.isdigit() else form


def alike_hashes(key: bytes, kind: Kind, erased: Iterable[str]) -> list[str]:
    """Of the plain forms of erased names, apart from those that are in it already."""
    return keyed_hashes(key, kind, {form for name in erased if (form := plain_form(name)) != name})


def returning(version: Version, kind: Kind, strangers: Iterable[str], widths: Collection[int]) -> list[Return]:
    """Those of some names that the store does not hold which it has erased, in this spelling or another.

    Args:
        widths: To which the store's numbers are padded with zeros.
    """
    if not version.ledger.has_any("erased"):
        return []
    hashes = {name: keyed_hashes(version.key, kind, _spellings(name, widths)) for name in strangers}
    sought = [each for own in hashes.values() for each in own]
    erased, alike = (version.ledger.latest(field, sought) for field in ("erased", "alike"))
    found = []
    for name, own in hashes.items():
        if receipts := [each[digest] for each in (erased, alike) for digest in own if digest in each]:
            known = {own[0], *filter(erased.__contains__, own)}
            found.append(Return(name, max(receipts, key=lambda each: each.number), sorted(known)))
    return found


def undoing(version: Version, receipt: Receipt, kind: Kind, name: str) -> Receipt | None:
    """The latest addition, if any, that brought the name back after that receipt had erased it."""
    found = version.ledger.latest("returned", keyed_hashes(version.key, kind, {name, plain_form(name)}))
    later = [each for each in found.values() if each.number > receipt.number]
    return max(later, key=lambda each: each.number, default=None)


def _spellings(name: str, widths: Collection[int]) -> list[str]:
    """The plain form first. The rest are guesses, for receipts of format 1, which have no plain forms."""
    form = plain_form(name)
    spellings = [form, name, f"{form}.0", *map(form.zfill, widths)] if form.isdigit() else [form, name]
    spellings += [change(each) for each in (name, form) for change in (str.lower, str.upper, str.title)]
    if not name.isascii():
        spellings += [unicodedata.normalize(kind, each) for each in spellings for kind in ("NFC", "NFD")]
    return list(dict.fromkeys(spellings))
