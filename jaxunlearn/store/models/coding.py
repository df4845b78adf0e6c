"""The preprocessing that is fitted to the rows. Every request makes it again from their sums, so it forgets too."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.store.data.rows import Rows
from jaxunlearn.store.data.sums import Sums
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import positions_in, to_numpy
from jaxunlearn.tables.categories import Categories
from jaxunlearn.tables.cells import Cells
from jaxunlearn.tables.columns import MARKERS
from jaxunlearn.tables.encoder import Encoder

MOST_CLASSES = 100


@dataclasses.dataclass(frozen=True)
class Coding:
    """
    Attributes:
        classes: In order, by value if all are whole numbers; None for a regression.
    """

    encoder: Encoder
    classes: tuple[str, ...] | None

    @classmethod
    def fit(cls, rows: Rows, settings: Settings) -> Self:
        return cls.of(Sums.of(rows, settings), settings)

    @classmethod
    def of(cls, sums: Sums, settings: Settings) -> Self:
        """It raises if no model can be fitted to rows with these sums."""
        classes = _classes(sums.classes.values, settings) if settings.classifies else None
        encoder = Encoder.of(sums.inputs)
        # With its last real value gone, a column of "None" and the like would be read as empty by a new fit.
        kept = {
            name: values
            for name, values in encoder.categories.items()
            if name in settings.categorical or any(each.lower() not in MARKERS for each in values)
        }
        encoder = dataclasses.replace(encoder, categories=kept)
        if not encoder.width:
            raise InputError("No input column would have any value, which leaves nothing to learn from.")
        return cls(encoder, classes)

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        return cls(Encoder.from_json(entry["encoder"]), entry["classes"] and tuple(entry["classes"]))

    def to_json(self) -> dict[str, Any]:
        return {"encoder": self.encoder.to_json(), "classes": self.classes}

    def read(
        self, cells: Cells, column: str, name: str, settings: Settings, respell: Callable[[str, bool], str]
    ) -> Any:
        """A later table's `column` as the input `name` was read. `respell` is as in `Cells.categories`."""
        encoder = self.encoder
        if name in settings.text:
            return cells.texts(column)
        if name in encoder.temporal:
            is_time = encoder.temporal[name] == "times"
            return cells.times(column) if is_time else cells.dates(column, settings.date_order(name))
        if name in encoder.scales:
            return cells.numbers(column)
        if name in encoder.categories or name in settings.categorical:
            return cells.categories(column, encoder.categories.get(name, ()), respell)
        return cells.feature(column, settings.date_order(name))

    def categories(self, name: str, settings: Settings) -> Categories:
        """Of an input column, or the target's classes."""
        known = self.classes if name == settings.target else self.encoder.categories.get(name)
        return Categories(known or (), by_value=settings.source is None or name not in settings.categorical)

    def targets(self, rows: Rows) -> np.ndarray:
        """Numbers, or positions among the classes."""
        if self.classes is None:
            return to_numpy(rows["target"], np.float64)
        return positions_in(rows["target"], self.classes)


def _classes(labels: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    target, declared = settings.target, settings.target in settings.categorical
    advice = "To predict a number, choose the model ridge."
    if len(labels) > MOST_CLASSES:
        raise InputError(
            f"{target!r} has {len(labels):,} different values, over the limit of {MOST_CLASSES} classes. {advice}"
        )
    if len(labels) < 2:
        raise InputError(f"A classifier needs two classes, but {target!r} would have only {listed(labels)}.")
    if fractions := [label for label in labels if re.fullmatch(r"-?[0-9]+\.[0-9]+", label) and not declared]:
        raise InputError(f"Values such as {listed(fractions, 3)} are not classes. {advice}")
    whole = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in labels)
    return tuple(sorted(labels, key=lambda label: (int(label) if whole else 0, label)))
