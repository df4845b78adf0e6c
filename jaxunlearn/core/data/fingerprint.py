"""What identifies a model's training rows."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.selection import Selection

_IDS_AT_ONCE = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class RowHashes:
    """A hash of each streamed row's x, by which a model knows a source without reading it.

    Attributes:
        values, ids: Those of a whole table, so that a request need not copy them; or else the two results of `own`.
    """

    values: np.ndarray
    ids: np.ndarray | str
    selection: Selection | None = None

    def own(self) -> tuple[np.ndarray, str]:
        """The hashes in the rows' order, and a digest of their ids. Neither holds anything of other rows."""
        rows = slice(None) if self.selection is None else self.selection.rows
        return self.values[rows], self.ids if isinstance(self.ids, str) else ids_digest(self.ids[rows])

    def __reduce__(self) -> tuple[Any, ...]:
        return RowHashes, self.own()


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies a collection of rows by their contents and weights, whatever their order, ids or storage.

    Attributes:
        each: For streamed rows. It is kept here so that it cannot outlive the rows that it describes.
    """

    rows: int
    digest: int
    each: RowHashes | None = dataclasses.field(default=None, compare=False, repr=False)

    def after(self, removed: "Fingerprint", added: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.rows - removed.rows + added.rows, (self.digest - removed.digest + added.digest) % 2**64)


def ids_digest(ids: np.ndarray) -> str:
    """Of the ids in their order. It is saved with models, so it must never change."""
    digest = hashlib.sha256()
    for span in batches.spans(len(ids), _IDS_AT_ONCE):
        digest.update(json.dumps(ids[span].tolist()).encode())
    return digest.hexdigest()
