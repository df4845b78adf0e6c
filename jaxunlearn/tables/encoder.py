"""Named columns to a matrix, with every statistic taken from the training rows."""

import dataclasses
import itertools
from functools import cached_property
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.text import suggestion
from jaxunlearn.tables import texts
from jaxunlearn.tables.arrow import positions_in, strings
from jaxunlearn.tables.categories import Categories
from jaxunlearn.tables.reader import read_table
from jaxunlearn.tables.summary import Summary, kind_of, numbers
from jaxunlearn.tables.sums.moments import standardised
from jaxunlearn.tables.sums.vocabulary import Vocabulary, weighted

MOST_CATEGORIES = 1_000
MOST_TERMS = 5_000_000
MOST_VALUES = 2**30


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Standardises numbers and dates, one-hot encodes categories, and weights the terms of texts by TF-IDF.

    A missing value, an unseen category and an unseen term become zeros.

    Attributes:
        columns: The names, in order. One with no values is in none of the others.
        scales: The mean and standard deviation of each column of numbers, dates or times. A constant has deviation 1.
        categories: The sorted values of each column of categories.
        temporal: "dates" or "times", for those among `scales` that are.
        vocabularies: Of each column that has a list of terms for each row.
        embeddings: The width of each column that has a vector for each row. It is taken as it is.
    """

    columns: list[str]
    scales: dict[str, tuple[float, float]]
    categories: dict[str, tuple[str, ...]]
    temporal: dict[str, str] = dataclasses.field(default_factory=dict)
    vocabularies: dict[str, Vocabulary] = dataclasses.field(default_factory=dict)
    embeddings: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, features: Any) -> "Encoder":
        """From a pyarrow Table."""
        return cls.of(Summary.of(features))

    @classmethod
    def of(cls, summary: Summary) -> "Encoder":
        encoder = cls(list(summary.columns), {}, {})
        for name, (kind, sums) in ((name, each) for name, each in summary.columns.items() if each):
            if kind == "categories":
                encoder.categories[name] = _few_categories(name, sums.values)
            elif kind == "vectors":
                (encoder.embeddings[name],) = sums.values
            elif kind != "terms":
                encoder.scales[name] = sums.mean, sums.deviation or 1.0
                encoder.temporal.update({} if kind == "numbers" else {name: kind})
            elif len(sums):
                # A missing text counts as an empty one.
                encoder.vocabularies[name] = dataclasses.replace(_few_terms(name, sums), rows=summary.rows)
        return encoder

    @cached_property
    def positions(self) -> dict[str, range]:
        """Where each column is in the matrix. One with no values takes no room."""
        positions, end = {}, 0
        for name in self.columns:
            values = self.categories.get(name) or self.vocabularies.get(name, ())
            width = 1 if name in self.scales else self.embeddings.get(name, len(values))
            positions[name] = range(end, end := end + width)
        return positions

    @property
    def width(self) -> int:
        return sum(map(len, self.positions.values()))

    def encode(self, features: Any, *, sparse: bool = False) -> Any:
        """A float64 array, or a CSR matrix with sorted indices and no stored zeros."""
        names, rows = [name for name, place in self.positions.items() if place], features.num_rows
        stored = len(names) + sum(self.embeddings.values())
        if rows * (width := stored if sparse else self.width) > MOST_VALUES:
            raise InputError(
                f"{rows:,} rows of {width:,} encoded columns are over the limit of {MOST_VALUES:,} values. "
                "List some columns under drop, those with many categories first."
            )
        if sparse:
            return self._sparse(features, names)
        matrix, each = np.zeros((rows, width)), np.arange(rows)
        for name in names:
            if self._is_text(name):
                block, place = self.block(features, name), self.positions[name]
                matrix[:, place.start : place.stop] = block if name in self.embeddings else block.toarray()
            else:
                indices, values = self._entries(features, name)
                matrix[each, indices] = values
        return matrix

    def block(self, features: Any, name: str) -> Any:
        """A column of texts: a CSR matrix of TF-IDF, or a float32 array of embeddings."""
        if name in self.vocabularies:
            return weighted(self.counts(features, name), self.vocabularies[name].idf())
        vectors = texts.vectors_in(_column(features, name))
        return (
            np.unpackbits(vectors, axis=1, bitorder="little").astype(np.float32)
            if vectors.dtype == np.uint8
            else vectors
        )

    def counts(self, features: Any, name: str) -> Any:
        """How often each row has each term of a column's vocabulary, as a CSR matrix."""
        return texts.term_counts(_column(features, name), self.vocabularies[name])

    def _is_text(self, name: str) -> bool:
        return name in self.vocabularies or name in self.embeddings

    def _sparse(self, features: Any, names: list[str]) -> Any:
        from scipy.sparse import csr_matrix, hstack  # slow to import, and not every command needs them

        blocks = []
        for is_text, group in itertools.groupby(names, self._is_text):
            if is_text:
                blocks += [csr_matrix(self.block(features, name), dtype=np.float64) for name in group]
                continue
            run = list(group)
            start, stop = self.positions[run[0]].start, self.positions[run[-1]].stop
            shape = features.num_rows, len(run)
            indices, values = np.empty(shape, np.int32), np.empty(shape)
            for number, name in enumerate(run):
                indices[:, number], values[:, number] = self._entries(features, name)
            indices -= start
            starts = np.arange(shape[0] + 1) * shape[1]
            blocks.append(csr_matrix((values.ravel(), indices.ravel(), starts), shape=(shape[0], stop - start)))
            blocks[-1].eliminate_zeros()
        return hstack(blocks, "csr") if len(blocks) > 1 else blocks[0] if blocks else csr_matrix((features.num_rows, 0))

    def _entries(self, features: Any, name: str) -> tuple[Any, np.ndarray]:
        """The one position that a column may fill in each row, and the value there."""
        start, column = self.positions[name].start, _column(features, name)
        if name in self.scales:
            return start, self._standardised(name, numbers(name, column))
        codes = self._codes(name, column)
        return start + np.maximum(codes, 0), codes >= 0

    def _codes(self, name: str, column: Any) -> np.ndarray:
        if column.null_count == len(column):
            return np.full(len(column), -1)
        if kind_of(name, column) != "categories":
            raise InputError(f"Column {name!r} holds categories, so it must be text, not {column.type}.")
        return positions_in(column, self.categories[name])

    def _standardised(self, name: str, values: np.ndarray) -> np.ndarray:
        mean, deviation = self.scales[name]
        scores = standardised(values, mean, deviation)
        if (far := np.isinf(scores)).any():
            raise InputError(f"Column {name!r} has {values[far][0]:g}, too far from its mean of {mean:g} to scale.")
        return np.where(np.isnan(values), 0.0, scores)

    def unseen(self, features: Any) -> dict[str, int]:
        """For each column that has any, how many rows hold a category that no training row did."""
        counts = {
            name: int((self._codes(name, features[name]) < 0).sum()) - features[name].null_count
            for name in self.categories
        }
        return {name: count for name, count in counts.items() if count}

    def encode_value(self, name: str, value: float | str) -> np.ndarray:
        """The entries at `positions[name]` for one value in the table's own units; "" is a missing value."""
        if value == "" or not self.positions[name]:
            return np.zeros(len(self.positions[name]))
        if name in self.temporal:
            cells = read_table({name: strings([str(value)])}, expect=[name])
            read = cells.dates if self.temporal[name] == "dates" else cells.times
            return self._standardised(name, numbers(name, read(name)))
        if name in self.scales:
            if isinstance(value, str):
                raise InputError(f'Column {name!r} holds numbers, not {value!r}. Give a number, or "" to erase it.')
            return self._standardised(name, np.array([value], np.float64))
        known, text = self.categories[name], value if isinstance(value, str) else str(value).removesuffix(".0")
        try:
            text = Categories(known, by_value=False).same(text, stored=not isinstance(value, str)) or text
        except InputError as error:
            raise InputError(f"{value!r} for column {name!r} {error}") from None
        if text not in known:
            hint = suggestion(text, known)
            raise InputError(f'No training row has {text!r} in column {name!r}. {hint} To erase it, use "".')
        return np.array([each == text for each in known], np.float64)

    def to_json(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return plain | {"vocabularies": {name: each.to_json() for name, each in self.vocabularies.items()}}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoder":
        return cls(
            saved["columns"],
            {name: (float(mean), float(deviation)) for name, (mean, deviation) in saved["scales"].items()},
            {name: tuple(values) for name, values in saved["categories"].items()},
            saved.get("temporal", {}),
            {name: Vocabulary.from_json(each) for name, each in saved.get("vocabularies", {}).items()},
            saved.get("embeddings", {}),
        )


def _column(features: Any, name: str) -> Any:
    if features.schema.get_field_index(name) < 0:
        raise InputError(f"The table has no column {name!r}. {suggestion(name, features.column_names)}")
    return features[name]


def _few_categories(name: str, values: tuple[str, ...]) -> tuple[str, ...]:
    if len(values) > MOST_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {len(values):,} different values (such as {listed(values[:3])}), over the limit of "
            f"{MOST_CATEGORIES:,} categories. Give it as id or subject, or list it under drop. A store takes free "
            "text under text (--text)."
        )
    return values


def _few_terms(name: str, vocabulary: Vocabulary) -> Vocabulary:
    if len(vocabulary) > MOST_TERMS:
        raise InputError(
            f"Column {name!r} has {len(vocabulary):,} different terms, over the limit of {MOST_TERMS:,}. Give an "
            "encoder, or choose the model sisa, which hashes them."
        )
    return vocabulary
