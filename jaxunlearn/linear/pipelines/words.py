"""Count and TF-IDF vectorisers, from the counts of each row's terms. No text is cut into terms twice."""

import dataclasses
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer

from jaxunlearn.checkpoint.estimators import held_by, state_digest
from jaxunlearn.curvature.convex.rows.counts import Counts
from jaxunlearn.curvature.convex.rows.scaled import Scaled
from jaxunlearn.linear.pipelines.flows import Flow, Raw, Slab
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.tables.sums.vocabulary import Vocabulary, count_terms, renumbered, weighted

_WEIGHTING = ("norm", "use_idf", "smooth_idf", "sublinear_tf")
_NO_SAY_IN_COUNTS = (*_WEIGHTING, "min_df", "max_df", "max_features", "dtype")


class _Counted(NamedTuple):
    """A column of texts. A term keeps its number for as long as some row has it and `space` is the same object.

    Attributes:
        first, later: The counts by slot and number: of the rows that were there at first, and of those that came later.
        slots: That of each row.
        numbers: That of each of the vocabulary's terms.
    """

    first: Any
    later: Any
    slots: np.ndarray
    vocabulary: Vocabulary
    numbers: np.ndarray
    space: object

    @property
    def total(self) -> int:
        """How many numbers have been given out."""
        return self.later.shape[1]

    def counts(self, slots: np.ndarray, numbers: np.ndarray) -> Any:
        """Of some slots, in rising order, and of the terms with these numbers, in that order."""
        places, cut = np.full(self.total, -1, np.int32), slots.searchsorted(self.first.shape[0])
        places[numbers] = np.arange(len(numbers))
        parts = self.first[slots[:cut]], self.later[slots[cut:] - self.first.shape[0]]
        return scipy.sparse.vstack([renumbered(part, places, len(numbers)) for part in parts], "csr")


class _Laid(NamedTuple):
    """The counts as the solver reads them, with the number of each column's term and how many there were by then."""

    counts: Counts
    numbers: np.ndarray
    total: int
    space: object


@dataclasses.dataclass(eq=False)
class Terms(Flow):
    """The `kept` terms' counts, weighted by a fitted TfidfTransformer if there is one, and then by `weight`."""

    job: Job
    name: str
    counted: _Counted
    kept: np.ndarray
    dtype: Any
    tfidf: Any = None
    weight: float | None = None

    @cached_property
    def value(self) -> Any:
        order = np.argsort(self.counted.slots, kind="stable")
        matrix = self.counted.counts(self.counted.slots[order], self._numbers)[np.argsort(order)].astype(self.dtype)
        if self.tfidf is not None:
            idf = getattr(self.tfidf, "idf_", None)
            matrix = weighted(matrix, idf, sublinear=self.tfidf.sublinear_tf, norm=self.tfidf.norm)
        return matrix if self.weight is None else matrix * self.weight

    @property
    def width(self) -> int:
        return int(self.kept.sum())

    @property
    def entries(self) -> int:
        return int(self.counted.vocabulary.documents[self.kept].sum())

    @property
    def names(self) -> None:
        return None

    def times(self, weight: float) -> Flow:
        return dataclasses.replace(self, weight=weight) if self.weight is None else super().times(weight)

    def slabs(self) -> list[Slab]:
        laid = self.job.carried(("laid", self.name, self._is_sublinear), self._laid)
        by_number = np.full(self.counted.total, -1)
        by_number[self._numbers] = np.arange(self.width)
        outputs = by_number[laid.numbers]
        scale = np.append(getattr(self.tfidf, "idf_", np.ones(self.width)), 0.0)[outputs]
        factors = None
        if self.tfidf is not None and self.tfidf.norm is not None:
            sizes = np.sqrt(laid.counts.row_squares(scale)) if self.tfidf.norm == "l2" else laid.counts.matrix @ scale
            factors = 1 / np.where(sizes > 0, sizes, 1.0)
        group = Scaled(laid.counts, factors, scale if self.weight is None else scale * self.weight)
        return [Slab(group, outputs, self.width, self.counted.space, laid.numbers)]

    @property
    def _numbers(self) -> np.ndarray:
        return self.counted.numbers[self.kept]

    @property
    def _is_sublinear(self) -> bool:
        return self.tfidf is not None and bool(self.tfidf.sublinear_tf)

    def _laid(self, earlier: _Laid | None) -> _Laid:
        """The earlier layout with the new rows, unless it lacks an old term that is now kept, or is mostly unused."""
        counted, numbers, start = self.counted, self._numbers, 0
        if earlier is not None and earlier.space is counted.space and 2 * len(numbers) > len(earlier.numbers):
            absent = np.ones(counted.total, bool)
            absent[earlier.numbers] = False
            if ((new := numbers[absent[numbers]]) >= earlier.total).all():
                numbers, start = np.append(earlier.numbers, new), earlier.counts.shape[0]
        if earlier is not None and start == self.job.slots.total:
            return earlier
        matrix = counted.counts(np.arange(start, self.job.slots.total), numbers)
        matrix = weighted(matrix, None, sublinear=self._is_sublinear, norm=None)
        counts = earlier.counts.appended(matrix) if earlier is not None and start else Counts.of(matrix)
        return _Laid(counts, numbers, counted.total, counted.space)


def updated(step: Any, x: Flow, name: str) -> Flow | None:
    """Fit the step, and give its output; or None if counts cannot serve it."""
    if type(step) is TfidfTransformer:
        return _weighted(step, x) if isinstance(x, Terms) and x.tfidf is None and x.weight is None else None
    dtypes = {CountVectorizer: (np.int64, np.float64), TfidfVectorizer: (np.float64,)}.get(type(step), ())
    if not dtypes or step.dtype not in dtypes or step.vocabulary is not None or step.input != "content":
        return None
    if not isinstance(x, Raw) or not (isinstance(x.columns, int) or x.job.reading.form == "texts"):
        return None
    settings = {key: value for key, value in step.get_params(deep=False).items() if key not in _NO_SAY_IN_COUNTS}
    # A digest knows a function only by its name.
    functions = tuple(each for each in held_by(settings) if type(each).__name__ == "function")
    key = "terms", x.job.column_key(x.columns if isinstance(x.columns, int) else None), state_digest(settings)
    counted = x.job.carried((*key, functions), partial(_followed, step, x))

    vocabulary = counted.vocabulary
    least, most = (each * (1 if isinstance(each, Integral) else vocabulary.rows) for each in (step.min_df, step.max_df))
    kept = vocabulary.frequent(least, most, step.max_features, step.dtype)
    if not kept.any():
        return None  # scikit-learn says why
    step.fixed_vocabulary_ = False
    step.vocabulary_ = dict(zip(vocabulary.terms[kept].tolist(), range(len(kept)), strict=False))
    terms = Terms(x.job, name, counted, kept, step.dtype)
    if type(step) is CountVectorizer:
        return terms
    tfidf = TfidfTransformer(**{key: getattr(step, key) for key in _WEIGHTING})
    step._tfidf = tfidf  # noqa: SLF001 (no public name sets it whole)
    return _weighted(tfidf, terms)


def _weighted(tfidf: Any, terms: Terms) -> Terms:
    tfidf.fit(np.ones((1, terms.width)))
    if tfidf.use_idf:
        tfidf.idf_ = terms.counted.vocabulary.idf(tfidf.smooth_idf)[terms.kept]
    return dataclasses.replace(terms, tfidf=tfidf)


def _followed(step: Any, x: Raw, earlier: _Counted | None) -> _Counted:
    slots = x.job.slots
    if earlier is None:
        # Slots that this column has never seen get rows without terms.
        order = np.argsort(slots.slots, kind="stable")
        terms, matrix = _count(step, x.rows(order))
        starts = np.append(0, np.cumsum(np.bincount(slots.slots[order], np.diff(matrix.indptr), slots.total)))
        first = type(matrix)((matrix.data, matrix.indices, starts.astype(np.int64)), (slots.total, len(terms)))
        return _Counted(first, first[:0], slots.slots, Vocabulary.of(terms, matrix), np.arange(len(terms)), object())
    counted = _with_rows(earlier, *_count(step, x.rows(slots.fresh))) if len(slots.fresh) else earlier
    counted = _without(counted, np.sort(earlier.slots[slots.gone])) if len(slots.gone) else counted
    return counted._replace(slots=slots.slots)


def _count(step: Any, texts: Any) -> tuple[np.ndarray, Any]:
    terms, matrix = count_terms(map(step.build_analyzer(), texts if isinstance(texts, list) else texts.tolist()))
    if step.binary:
        matrix.data[:] = 1
    return terms, matrix


def _with_rows(counted: _Counted, terms: np.ndarray, matrix: Any) -> _Counted:
    vocabulary, later = counted.vocabulary, counted.later
    places = vocabulary.positions(terms)
    new, numbers = places < 0, counted.numbers[places]
    numbers[new] = np.arange(counted.total, total := counted.total + int(new.sum()))
    later = type(later)((later.data, later.indices, later.indptr), (later.shape[0], total))
    return counted._replace(
        later=scipy.sparse.vstack([later, renumbered(matrix, numbers, total)], "csr"),
        vocabulary=Vocabulary.merged([vocabulary, Vocabulary.of(terms, matrix)]),
        numbers=np.insert(counted.numbers, vocabulary.terms.searchsorted(terms[new]), numbers[new]),
    )


def _without(counted: _Counted, slots: np.ndarray) -> _Counted:
    vocabulary, matrix = counted.vocabulary, counted.counts(slots, counted.numbers)
    stays = vocabulary.documents > np.bincount(matrix.indices, minlength=len(vocabulary))
    vocabulary = vocabulary.minus(Vocabulary.of(vocabulary.terms, matrix))
    return counted._replace(vocabulary=vocabulary, numbers=counted.numbers[stays])
