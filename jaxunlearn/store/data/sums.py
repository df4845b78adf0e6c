"""The sums of some rows, from which the preprocessing follows without those rows being read again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxunlearn.store.data.rows import Rows
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.summary import Summary, counts_of
from jaxunlearn.tables.sums.counts import Counts


@dataclasses.dataclass(frozen=True)
class Sums:
    """They are exact, so the merged sums of any parts have the bits of those of all the rows.

    Attributes:
        classes: Empty for a regression.
    """

    inputs: Summary
    classes: Counts

    @classmethod
    def of(cls, rows: Rows, settings: Settings) -> "Sums":
        return cls(Summary.of(rows.features), counts_of(rows["target"]) if settings.classifies else Counts())

    @classmethod
    def merged(cls, parts: Iterable["Sums"]) -> "Sums":
        parts = list(parts)
        return cls(Summary.merged([each.inputs for each in parts]), Counts.merged(each.classes for each in parts))

    def to_json(self) -> dict[str, Any]:
        return self.inputs.to_json() | {"classes": self.classes.to_json()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Sums":
        return cls(Summary.from_json(saved), Counts.from_json(saved["classes"]))
