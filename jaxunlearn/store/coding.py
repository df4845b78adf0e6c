"""The preprocessing that is fitted to the rows. Every request fits it again, so that it forgets too."""

import dataclasses
import re
from typing import Any, Self

import numpy as np

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.datasets.arrow import positions_in, to_numpy
from jaxunlearn.datasets.encoder import Encoder
from jaxunlearn.store.rows import Rows
from jaxunlearn.store.settings import Settings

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
        classes = _classes(rows["target"].unique(), settings.target) if settings.classifies else None
        if not (encoder := Encoder.fit(rows.features)).width:
            raise InputError("No input column would have any value, which leaves nothing to learn from.")
        return cls(encoder, classes)

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        return cls(Encoder.from_json(entry["encoder"]), entry["classes"] and tuple(entry["classes"]))

    def to_json(self) -> dict[str, Any]:
        return {"encoder": self.encoder.to_json(), "classes": self.classes}

    def targets(self, rows: Rows) -> np.ndarray:
        """Numbers, or positions among the classes."""
        if self.classes is None:
            return to_numpy(rows["target"], np.float64)
        return positions_in(rows["target"], self.classes)


def _classes(distinct: Any, target: str) -> tuple[str, ...]:
    labels, advice = distinct[: MOST_CLASSES + 1].to_pylist(), "To predict a number, choose the model ridge."
    if len(labels) > MOST_CLASSES:
        raise InputError(
            f"{target!r} has {len(distinct):,} different values, over the limit of {MOST_CLASSES} classes. {advice}"
        )
    if len(labels) < 2:
        raise InputError(f"A classifier needs two classes, but {target!r} would have only {listed(labels)}.")
    whole = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in labels)
    return tuple(sorted(labels, key=lambda label: (int(label) if whole else 0, label)))
