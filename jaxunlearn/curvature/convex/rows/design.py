"""A Dataset as weighted blocks. Requests change only the weights, so the rows go to the device once."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, sample_of, with_view
from jaxunlearn.core.data.inputs import Inputs
from jaxunlearn.core.data.selection import Selection
from jaxunlearn.curvature.convex.rows.blocks import Block, dense_block, snug, sparse_block
from jaxunlearn.curvature.convex.rows.device import DevicePart

Encode = Callable[[np.ndarray], np.ndarray]

# A CPU wants a block that stays in its cache, and a GPU one that is worth a launch.
_DENSE_BLOCK_VALUES, _GPU_BLOCK_VALUES = 1 << 21, 1 << 23
_SPARSE_BLOCK_VALUES = 1 << 25
_LEAST_ROWS = 256
# Corrected and added rows go to the device at every request, until they are this share of the rows.
_PASSING_SHARE = 1 / 8
# The most values, 128 MiB of them, that are worth a second copy for quicker passes.
_TRANSPOSED_VALUES = 1 << 24


class _Piece(NamedTuple):
    block: Block
    positions: np.ndarray
    rows: int
    host: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    pieces: list[_Piece]
    inputs: Inputs
    selection: Selection
    extent: np.ndarray

    @classmethod
    def of(cls, data: Dataset, outputs: int, *, inherit: bool) -> "Design":
        """The design of `data`. With `inherit`, that of an earlier view serves while most of its rows remain."""
        design = data.view.prepared.get(__name__)
        if design is not None:
            same = design.inputs is data.view.table.inputs and design.selection is data.view.selection
            few = len(design.edited_in(data)) <= max(_LEAST_ROWS, _PASSING_SHARE * len(data))
            if same or (inherit and few and 2 * len(data) > len(design.selection)):
                return design
        pieces, extent = [], np.zeros(sample_of(data).shape[1])
        for x, piece in _pieces(data, outputs, resident=True):
            pieces.append(piece)
            extent = np.maximum(extent, _extent(x))
        return cls(pieces, data.view.table.inputs, data.view.selection, extent).attach(data)

    def attach(self, data: Dataset) -> "Design":
        data.view.prepared[__name__] = self
        return self

    def parts(self, data: Dataset, encode: Encode, outputs: int) -> tuple[list[DevicePart], np.ndarray]:
        """The rows of `data`, a later view of the rows held here, and a bound on the size of each column's values."""
        table = data.view.table
        weights = np.zeros(table.count)
        weights[data.view.selection.rows] = 1.0 if data.weights is None else data.weights
        corrected, extent = [], self.extent
        if len(positions := self.edited_in(data)):
            weights[positions] = 0
            corrected = _passing_parts(with_view(data, table, Selection.of(table.count, positions)), encode, outputs)
            extent = np.maximum(extent, _extent(table.inputs.edits.read(positions)))
        assert table.y is not None
        resident = [_part(piece, encode(table.y[piece.positions]), weights[piece.positions]) for piece in self.pieces]
        placed = jax.device_put([(part.targets, part.weights) for part in resident])
        resident = [part._replace(targets=y, weights=w) for part, (y, w) in zip(resident, placed, strict=True)]
        return resident + corrected, extent

    def edited_in(self, data: Dataset) -> np.ndarray:
        """The positions of its rows that were corrected or added after these were laid out."""
        positions = data.view.table.inputs.edits.since(self.inputs.edits)
        return positions[data.view.selection.holds(positions)]


def _passing_parts(data: Dataset, encode: Encode, outputs: int) -> list[DevicePart]:
    """Rows that are visited once or twice."""
    if not len(data):
        return []
    labels, weights = data.view.table.y, data.view.table.weights
    assert labels is not None
    return [
        _part(
            piece,
            encode(labels[piece.positions]),
            np.ones(len(piece.positions)) if weights is None else weights[piece.positions],
        )
        for _, piece in _pieces(data, outputs, resident=False)
    ]


def _pieces(data: Dataset, outputs: int, *, resident: bool) -> Iterator[tuple[Any, _Piece]]:
    inputs = data.view.table.inputs
    if batches.is_sparse(inputs.source):
        entries = outputs * max(1, inputs.source.nnz) / inputs.count
        step = max(1, int(_SPARSE_BLOCK_VALUES / entries))
    else:
        # Several outputs have large temporaries of their own.
        width = max(inputs.sample.shape[1], outputs) * min(outputs, 2)
        values = _GPU_BLOCK_VALUES if jax.default_backend() == "gpu" else _DENSE_BLOCK_VALUES
        step = batches.bucket(values // width + 1, 2 * _LEAST_ROWS) // 2
    if resident:
        rows = min(step, max(_LEAST_ROWS, snug(math.ceil(len(data) / math.ceil(len(data) / step)))))
    else:  # two shapes serve requests of every size
        rows = min(step, _LEAST_ROWS if len(data) <= 4 * _LEAST_ROWS else 16 * _LEAST_ROWS)
    for span, x in data.chunks(rows):
        positions = data.view.selection.positions[span]
        if batches.is_sparse(x):
            yield x, _Piece(sparse_block(x, rows, resident=resident), positions, rows, x)
        else:
            small = len(data) * x.shape[1] <= _TRANSPOSED_VALUES
            yield x, _Piece(dense_block(x, rows, transposed=small), positions, rows, None)


def _part(piece: _Piece, targets: np.ndarray, weights: np.ndarray) -> DevicePart:
    return DevicePart(piece.block, batches.pad(targets, piece.rows), batches.pad(weights, piece.rows), piece.host)


def _extent(x: Any) -> np.ndarray:
    x = x.astype(np.float64, copy=False)
    return np.maximum(np.ravel(batches.dense(x.max(axis=0))), -np.ravel(batches.dense(x.min(axis=0))))
