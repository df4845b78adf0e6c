"""One matrix in each of the forms that a Dataset takes, and the way back to a matrix."""

import operator
from collections.abc import Mapping

import numpy as np
from scipy import sparse

FORMS = ("array", "memmap", "csr_matrix", "csc_array", "dict", "source", "records")


class Source:
    """Rows behind a batched `__getitem__`, with a count of those that were read."""

    def __init__(self, x):
        self._x, self.rows_read = x, 0

    def __len__(self):
        return len(self._x)

    def __getitem__(self, positions):
        self.rows_read += len(positions)
        return self._x[positions]


class Records:
    """Records behind a `__getitem__` that takes only one position, with a list of those that were read."""

    def __init__(self, records):
        self.records, self.read = records, []

    def __len__(self):
        return len(self.records)

    def __getitem__(self, position):
        self.read.append(operator.index(position))
        if isinstance(record := self.records[position], Exception):
            raise record
        return record


def in_form(form, x, folder=None):
    if form == "memmap":
        np.save(folder / "x.npy", x)
        return np.load(folder / "x.npy", mmap_mode="r")
    if form == "dict":
        return {f"c{column}": x[:, column] for column in range(x.shape[1])}
    return {"array": np.array, "source": Source, "records": Records}.get(form, getattr(sparse, form, None))(x)


def matrix(data):
    x = data.x
    if sparse.issparse(x):
        return x.toarray()
    if not isinstance(x, Mapping | np.ndarray):
        x = x[np.arange(len(x))]
    return np.stack([x[name] for name in sorted(x)], axis=1) if isinstance(x, Mapping) else np.asarray(x)


def plain(rows):
    """Raw rows as values that compare with ==."""
    return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
