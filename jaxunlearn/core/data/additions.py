"""Whether new rows fit a Dataset, and its table with them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches, packing
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.keys import Index, is_text
from jaxunlearn.core.data.mixed import in_order
from jaxunlearn.core.data.schema import column_order
from jaxunlearn.core.data.table import COLUMNS, Table, form_of
from jaxunlearn.core.errors import RequestError, listed


def with_additions(data: Dataset, table: Table, parts: Sequence[Dataset]) -> Table:
    """`table`, which is that of `data` or an edited copy, with the rows of all the parts at its end."""
    for rows in parts:
        _require_same_columns(table, rows)
    ids = np.concatenate([rows.ids for rows in parts])
    if len(repeated := Index(ids).repeated):
        raise RequestError(f"These ids are added twice: {listed(repeated)}. Give each new row its own, with ids=.")
    _require_new(data, ids)
    x = batches.concatenate([_inputs(data, rows) for rows in parts])
    columns = {name: batches.concatenate([_column(table, rows, name) for rows in parts]) for name in COLUMNS}
    if table.weights is None and all(rows.weights is None for rows in parts):
        columns["weights"] = None
    return table.with_added(x, columns)


def _require_same_columns(table: Table, rows: Dataset) -> None:
    if rows.view.table.positional_ids:
        raise RequestError(
            "The added rows have no ids, but they came with a pandas index or an id column. Make their Dataset with "
            "ids=frame.index or ids= that column."
        )
    for name in ("y", "ids", "subjects", "clients"):
        own, new = getattr(table, name), getattr(rows, name)
        if new is None and own is not None:
            raise RequestError(f"The data has {name}, but the added rows do not. Pass {name}= to their Dataset.")
        if own is None and new is not None:
            raise RequestError(f"The added rows have {name}, but the data does not. Give {name} to both or neither.")
        if form_of(own) != form_of(new):
            raise RequestError(
                f"The data has {_described(own)} for {name}, but the added rows have {_described(new)}. Pass them a "
                f"{name}= of the data's kind."
            )


def _described(column: Batch) -> Any:
    def words(part: np.ndarray) -> str:
        return ("text" if is_text(part) else "numbers") + f" of shape {part.shape[1:]}" * (part.ndim > 1)

    return jax.tree.map(words, column)


def _require_new(data: Dataset, ids: np.ndarray) -> None:
    """Only the rows that it holds count. Those that have left are still in its table, but not once it is saved."""
    positions, which = data.view.table.indexes["ids"].find(ids)
    if len(held := ids[which[data.view.selection.holds(positions)]]):
        numbered = not is_text(ids) and np.array_equal(ids, np.arange(len(ids)))
        cause = "A Dataset without ids numbers its rows from 0. " * numbered
        raise RequestError(
            f"{len(held):,} of {len(ids):,} added ids are in the data already: {listed(held)}. {cause}Give the new "
            "rows unused ones with ids=, or use ju.Request.corrections to change a row."
        )


def _inputs(data: Dataset, rows: Dataset) -> Batch:
    table = data.view.table
    own, new = data.schema.integer_images, rows.schema.integer_images
    if None not in (own, new) and own != new:
        raise RequestError(
            f"The data's images are {sample_of(data).dtype}, but the added ones are {sample_of(rows).dtype}, which are "
            "on another scale. Convert them as the data was."
        )
    order = column_order(rows.schema.x, table.names.x, "The added x")
    x = packing.read_whole(rows.view.table, rows.view.selection, "Add fewer rows at a time.")
    header = in_order(rows.view.table.inputs.header, order)
    return table.inputs.conform(x if order is None else x[:, order], "added", header)


def _column(table: Table, rows: Dataset, name: str) -> Batch:
    values = getattr(rows, name)
    if name == "y" and (order := column_order(rows.schema.y, table.names.y, "The added y")) is not None:
        return values[:, order]
    return np.ones(len(rows)) if name == "weights" and values is None else values
