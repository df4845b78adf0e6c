"""Ids, subjects and labels: host arrays of integers or text, and a sorted index over them."""

import difflib
import re
import unicodedata
import uuid
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed

# A long number as a spreadsheet or pandas writes it once it has been a float.
ROUNDED = r"\d(?:[.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d\d|\d{16,}\.0"
# What a column that numbers the rows may be called. pandas gives the last to the index of a file that it wrote.
ID_NAME = re.compile(
    r"(?i:(?:^|[\W_\d])(?:id|index|key|no\.?|nr\.?|number|row)$|^id[\W_]|^unnamed: 0$)|[a-z](?:Id|ID)$"
)
# Word processors put these for a hyphen.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_AS_HYPHENS = str.maketrans(DASHES, "-" * len(DASHES))
# Two words that are this alike may be one, mistyped.
SLIP = 0.75


def as_values(values: Any, name: str) -> np.ndarray:
    """A private array of numbers or of text. NumPy alone would turn a mixture into text in silence."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    array = np.array(values) if hasattr(values, "__array__") else np.array(list(values), dtype=object)
    if array.dtype.kind in "OT":
        items = array.ravel().tolist()
        if any(isinstance(item, uuid.UUID) for item in items):
            items = [str(item) if isinstance(item, uuid.UUID) else item for item in items]
            array = np.array(items, object).reshape(array.shape)
        others = [item for item in items if not isinstance(item, str)]
        if others and len(others) < len(items):
            raise InputError(f"{name} mix text with other or missing values: {listed(others)}. Use one kind.")
        try:
            array = np.array(array.tolist())
        except ValueError as error:
            raise InputError(f"{name} must all have the same shape.") from error
    if array.dtype.kind not in "biufU":
        raise InputError(f"{name} must be numbers or text with none missing, not {listed(array.ravel())}.")
    return np.atleast_1d(array)


def as_keys(values: Any, name: str) -> np.ndarray:
    """A vector of int64 or of text."""
    keys = as_values(values, name)
    if keys.size == 0:
        return np.zeros(0, np.int64)
    if keys.ndim != 1:
        raise InputError(f"{name} must be a flat list, not of shape {keys.shape}.")
    if keys.dtype.kind == "U":
        return keys
    if keys.dtype.kind not in "iu" or (keys.dtype == np.uint64 and keys.max() >= 2**63):
        raise InputError(f"{name} must be text or signed 64-bit integers, not {keys.dtype} such as {listed(keys, 3)}.")
    return keys.astype(np.int64, copy=False)


def require_all_digits(keys: np.ndarray | None, name: str) -> None:
    """A long number that a spreadsheet has rounded, as in 1.23450E+15, stands for many people."""
    if keys is None or not is_text(keys):
        return
    suspects = keys[np.any([np.strings.find(keys, mark) > 0 for mark in "+.,"], axis=0)]
    if rounded := dict.fromkeys(filter(re.compile(ROUNDED).fullmatch, np.strings.strip(suspects).tolist())):
        raise InputError(
            f"The {name} {listed(rounded)} have lost digits, so each may stand for several. Export that column again, "
            "as text."
        )


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind == "U"


def folded(text: str) -> str:
    """The form that texts share if they differ only in case, Unicode form, spacing or invisible characters."""
    if not text.isascii():
        text = "".join(each for each in text if unicodedata.category(each) != "Cf")
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(text.lower().split())


def key_form(key: str) -> str:
    """The form that a key's spellings share: `folded`, with no spaces, one kind of dash, and 7 for 7.0."""
    form = folded(key).replace(" ", "")
    if not form.isascii():
        return form.translate(_AS_HYPHENS)
    return form[:-2] if form.endswith(".0") and form[:-2].isdigit() else form


def mistyped(label: str, known: Iterable[str]) -> list[str]:
    """The known labels that a new one may be a slip for. Labels with other digits, as "v1" and "v2", differ."""
    form = key_form(label)
    forms = {each: key_form(each) for each in known if re.findall(r"\d", each) == re.findall(r"\d", label)}
    return [
        each
        for each, other in forms.items()
        if sorted(other) == sorted(form) or difflib.SequenceMatcher(None, form, other).ratio() >= SLIP
    ]


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` for a sorted second argument, at a cost that is only logarithmic in its length."""
    if len(ordered) == 0 or is_text(values) != is_text(ordered):
        return np.zeros(values.shape, bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def sorted_set(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which hashes integers first and takes twenty times as long over many."""
    values = np.sort(values)
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])


class Index:
    """Finds the positions that hold given keys without a pass over all of them."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys)
        self._sorted = keys[self._order]

    @cached_property
    def repeated(self) -> np.ndarray:
        return np.unique(self._sorted[1:][self._sorted[1:] == self._sorted[:-1]])

    def extended(self, keys: np.ndarray) -> "Index":
        """With more keys at the end. Merging them in is much quicker than sorting and spelling all again."""
        index, held = Index(keys), self._sorted.astype(np.result_type(self._sorted, keys), copy=False)
        if "spellings" in vars(self):
            merged = {form: [*self.spellings.get(form, ()), *found] for form, found in index.spellings.items()}
            index.spellings = self.spellings | merged
        places = held.searchsorted(index._sorted)
        index._order = np.insert(self._order, places, index._order + len(held))
        index._sorted = np.insert(held, places, index._sorted)
        return index

    def replaced(self, positions: np.ndarray, keys: np.ndarray) -> "Index":
        """With other numbers at those distinct positions, which are merged in likewise."""
        index, stays = Index(keys), np.ones(len(self._order), bool)
        stays[positions] = False
        order, held = self._order[stays := stays[self._order]], self._sorted[stays]
        places = held.searchsorted(index._sorted)
        index._order = np.insert(order, places, positions[index._order])
        index._sorted = np.insert(held, places, index._sorted)
        return index

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every position that holds one of `keys`, and for each position which of the keys it holds."""
        if is_text(keys) != is_text(self._sorted):
            return np.zeros(0, np.intp), np.zeros(0, np.intp)
        # A search with wider text would widen the whole index first.
        narrowed = keys.astype(self._sorted.dtype, copy=False)
        starts = self._sorted.searchsorted(narrowed)
        counts = (self._sorted.searchsorted(narrowed, "right") - starts) * (narrowed == keys)
        which = np.repeat(np.arange(len(keys)), counts)
        offsets = np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
        return self._order[starts[which] + offsets], which

    def alike(self, keys: np.ndarray) -> np.ndarray:
        """Every position whose key is spelt like one of `keys`, and is none of them."""
        if not (len(keys) and is_text(keys) and is_text(self._sorted)):
            return np.zeros(0, np.intp)
        spellings = {each for form in map(key_form, keys.tolist()) for each in (form, *self.spellings.get(form, ()))}
        return self.find(np.array(sorted(spellings.difference(keys.tolist())), str))[0]

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        """The keys by their `key_form`, apart from those that are in it already."""
        groups: dict[str, list[str]] = {}
        for key in dict.fromkeys(self._sorted.tolist() if is_text(self._sorted) else ()):
            if (form := key_form(key)) != key:
                groups.setdefault(form, []).append(key)
        return groups
