"""The terms of a column of texts, how often each occurs, and the TF-IDF weights that follow."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """
    Attributes:
        terms: An array of Python strings, in sorted order, each of which some text has.
        counts, documents: For each term, how often it occurs, and in how many texts.
        rows: The number of texts, with those that have no term.
    """

    terms: np.ndarray
    counts: np.ndarray
    documents: np.ndarray
    rows: int

    @classmethod
    def of(cls, terms: Any, matrix: Any) -> "Vocabulary":
        """From sorted terms, and a CSR matrix of their counts with a row for each text and no entry twice."""
        counts = np.bincount(matrix.indices, matrix.data, len(terms)).astype(np.int64)
        documents = np.bincount(matrix.indices[matrix.data != 0], minlength=len(terms)).astype(np.int64)
        return cls(_objects(terms), counts, documents, matrix.shape[0]).where(documents > 0)

    @classmethod
    def merged(cls, parts: Iterable["Vocabulary"]) -> "Vocabulary":
        """The largest part is only searched, so adding a few texts to many costs little."""
        *others, largest = sorted(parts, key=len) or [cls.from_json([[], [], [], 0])]
        if not others:
            return largest
        terms, codes = _numbered(itertools.chain.from_iterable(each.terms.tolist() for each in others))
        known = largest.positions(terms)
        new = known < 0
        places = largest.terms.searchsorted(terms[new])

        def summed(name: str) -> np.ndarray:
            more = np.zeros(len(terms), np.int64)
            np.add.at(more, codes, np.concatenate([getattr(each, name) for each in others]))
            sums = getattr(largest, name).copy()
            sums[known[~new]] += more[~new]
            return np.insert(sums, places, more[new])

        rows = largest.rows + sum(each.rows for each in others)
        return cls(np.insert(largest.terms, places, terms[new]), summed("counts"), summed("documents"), rows)

    def minus(self, part: "Vocabulary") -> "Vocabulary":
        places, counts, documents = self.positions(part.terms), self.counts.copy(), self.documents.copy()
        if part.rows > self.rows or (places < 0).any() or (part.documents > documents[places]).any():
            raise ValueError("These texts are not among those that were counted.")
        counts[places] -= part.counts
        documents[places] -= part.documents
        return Vocabulary(self.terms, counts, documents, self.rows - part.rows).where(documents > 0)

    def __len__(self) -> int:
        return len(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.to_json() == other.to_json()

    def where(self, kept: np.ndarray) -> "Vocabulary":
        return Vocabulary(self.terms[kept], self.counts[kept], self.documents[kept], self.rows)

    def positions(self, terms: Any) -> np.ndarray:
        """Where each of these terms is, or -1."""
        terms = _objects(terms)
        # A search makes about 16 comparisons, each as dear as an entry of a dict.
        if 16 * len(terms) >= len(self):
            places = dict(zip(self.terms.tolist(), itertools.count()))
            return np.fromiter(map(places.get, terms.tolist(), itertools.repeat(-1)), np.intp, len(terms))
        found = np.minimum(self.terms.searchsorted(terms), len(self) - 1)
        return np.where(self.terms[found] == terms, found, -1)

    def frequent(self, least: float, most: float, limit: int | None = None, dtype: Any = np.int64) -> np.ndarray:
        """Which terms are in `least` to `most` texts, and are among the `limit` that occur most often.

        Ties fall as in scikit-learn, whose sort is not stable and so depends on the `dtype` of its matrix.
        """
        kept = (self.documents >= least) & (self.documents <= most)
        if limit is not None and kept.sum() > limit:
            kept[np.flatnonzero(kept)[(-self.counts[kept].astype(dtype)).argsort()[limit:]]] = False
        return kept

    def idf(self, smooth: bool = True) -> np.ndarray:
        """1 + ln(texts / texts with the term). `smooth` counts one more text, which has every term."""
        return np.log((self.rows + smooth) / (self.documents + smooth)) + 1

    def to_json(self) -> list[Any]:
        return [self.terms.tolist(), self.counts.tolist(), self.documents.tolist(), self.rows]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Vocabulary":
        return cls(_objects(saved[0]), np.array(saved[1], np.int64), np.array(saved[2], np.int64), saved[3])


def count_terms(texts: Iterable[Iterable[str]]) -> tuple[np.ndarray, Any]:
    """The sorted terms of some texts, each given as its terms, and a CSR matrix of how often each text has each."""
    lengths = []

    def measured(text: Iterable[str]) -> list[str]:
        lengths.append(len(found := text if isinstance(text, list) else list(text)))
        return found

    terms, codes = _numbered(itertools.chain.from_iterable(map(measured, texts)))
    return terms, counted(codes, np.cumsum([0, *lengths]), len(terms))


def counted(codes: np.ndarray, starts: np.ndarray, width: int) -> Any:
    """A CSR matrix of how often each text has each term. `starts` cuts `codes` into texts; a code of -1 is left out."""
    return _csr(np.ones(len(codes), np.int64), codes, starts, width)


def renumbered(matrix: Any, positions: np.ndarray, width: int) -> Any:
    """A CSR matrix with each column moved to its position, or left out where that is -1."""
    return _csr(matrix.data, positions[matrix.indices], matrix.indptr, width)


def weighted(matrix: Any, idf: np.ndarray | None, *, sublinear: bool = False, norm: str | None = "l2") -> Any:
    """TF-IDF from a CSR matrix of counts, whose indices it shares. `sublinear` takes 1 + ln(count) for a count."""
    values, lengths = matrix.data.astype(np.float64), np.diff(matrix.indptr)
    if sublinear:
        values = np.log(values) + 1
    if idf is not None:
        values *= idf[matrix.indices]
    if norm is not None and len(values):
        filled = lengths > 0
        sizes = np.add.reduceat(np.square(values) if norm == "l2" else np.abs(values), matrix.indptr[:-1][filled])
        values /= np.repeat(np.sqrt(sizes) if norm == "l2" else sizes, lengths[filled])
    return type(matrix)((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _csr(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> Any:
    from scipy.sparse import csr_matrix  # slow to import, and not every command needs it

    kept = columns >= 0
    starts = starts - np.flatnonzero(~kept).searchsorted(starts)
    matrix = csr_matrix((values[kept], columns[kept], starts), shape=(len(starts) - 1, width))
    matrix.sum_duplicates()
    return matrix


def _numbered(terms: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct terms in sorted order, and where each given one is among them."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(numbers.__getitem__, terms), np.int32)
    ordered = sorted(numbers)
    ranks = np.empty(len(ordered), np.int32)
    ranks[np.fromiter(map(numbers.__getitem__, ordered), np.int32, len(ordered))] = np.arange(len(ordered))
    return _objects(ordered), ranks[codes]


def _objects(terms: Any) -> np.ndarray:
    # NumPy's own strings would all be as wide as the longest.
    if isinstance(terms, np.ndarray):
        return terms.astype(object, copy=False)
    return np.fromiter(terms, object, len(terms))
