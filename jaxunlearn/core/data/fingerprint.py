"""What identifies a model's training rows."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data.selection import Selection


class RowHashes(NamedTuple):
    """A hash of each row's x, by which a model knows a source without reading it.

    They tell whoever holds a row whether it was trained on, so they are never saved or pickled with a model.

    Attributes:
        values, ids: Those of a whole table, so that a request need not copy them.
    """

    values: np.ndarray
    ids: np.ndarray
    selection: Selection


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies a collection of rows by their contents and weights, whatever their order, ids or storage.

    Attributes:
        each: It is kept here so that it cannot outlive the rows that it describes.
    """

    rows: int
    digest: int
    each: RowHashes | None = dataclasses.field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (self.rows, self.digest)

    def to_json(self) -> dict[str, Any]:
        # As text, because many JSON readers round a 64-bit integer.
        return {"rows": self.rows, "digest": f"{self.digest:016x}"}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Fingerprint":
        return cls(entry["rows"], int(entry["digest"], 16))

    def after(self, removed: "Fingerprint", added: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.rows - removed.rows + added.rows, (self.digest - removed.digest + added.digest) % 2**64)
