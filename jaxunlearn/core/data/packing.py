"""Some rows of a table as JSON settings and plain arrays, which hold nothing of its other rows, and the way back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.categories import narrowed_header
from jaxunlearn.core.data.inputs import Inputs
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.data.mixed import Column, Header, Mixed
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.data.selection import Selection
from jaxunlearn.core.data.table import COLUMNS, Table, require_finite
from jaxunlearn.core.limits import require_memory

RAW_FORMS = ("texts", "images")
MIXED_FORM = "mixed"


def read_whole(table: Table, selection: Selection, remedy: str) -> Batch:
    """The inputs of all those rows, unless they are streamed and would not fit in memory."""
    inputs = table.inputs
    if inputs.stream is None:
        return table.read(selection.rows)
    if raw.is_raw(inputs.sample):
        parts, size = [], 0
        spans = batches.spans(len(selection), inputs.scan_rows)
        for part in table.read_each([selection.positions[span] for span in spans]):
            parts.append(part)
            size += raw.size(part)
            require_memory("The first of these streamed rows and their copy", 2 * size, remedy)
        return np.concatenate(parts)
    if not batches.is_sparse(inputs.sample):
        size = len(selection) * sum(part.nbytes for part in jax.tree.leaves(inputs.sample))
        require_memory("These streamed rows", size, remedy)
    x = table.read(selection.rows)
    require_finite(x, table.ids[selection.rows], "x")  # or a save would succeed and the load refuse
    return x


def packed(
    table: Table, selection: Selection, x: Batch, *, partial: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Those rows, with `x` for their inputs."""
    settings: dict[str, Any] = {"partial": partial, "revoked": list(table.inputs.revoked)}
    settings |= {"names": list(table.names), "positional_ids": table.positional_ids}
    if (header := _own_header(table.inputs, selection)) is not None:
        settings["header"] = [column.to_json() for column in header]
    if isinstance(x, Mixed):
        settings["x"], arrays = MIXED_FORM, _flattened("x", x.packed())[1]
    elif batches.is_sparse(x):
        from scipy import sparse

        settings |= {"x": "csr_array" if isinstance(x, sparse.sparray) else "csr_matrix", "shape": list(x.shape)}
        arrays = {"x.data": x.data[: x.nnz], "x.indices": x.indices[: x.nnz], "x.indptr": x.indptr}
    elif raw.is_raw(x):
        settings["x"], arrays = raw.kind_of(table.inputs.sample) or "texts", _flattened("x", raw.packed(x))[1]
    else:
        settings["x"], arrays = _flattened("x", x)
    y, *others = (batches.take(getattr(table, name), selection.rows) for name in COLUMNS)
    settings["y"], targets = _flattened("y", y)
    columns = targets | dict(zip(COLUMNS[1:], others, strict=True))
    return settings, arrays | {name: _narrowed(column) for name, column in columns.items() if column is not None}


def stored_x(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Batch:
    x = _unflattened("x", settings["x"], arrays)
    if settings["x"].startswith("csr"):
        from scipy import sparse

        form = sparse.csr_array if settings["x"] == "csr_array" else sparse.csr_matrix
        x = form((x["data"], x["indices"], x["indptr"]), shape=tuple(settings["shape"]))
    if settings["x"] == MIXED_FORM:
        return Mixed.unpacked(tuple(map(Column.from_json, settings["header"])), x)
    return raw.unpacked(x) if settings["x"] in RAW_FORMS else x


def stored_inputs(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Inputs:
    inputs = Inputs.of(stored_x(settings, arrays))
    if inputs.is_mixed or "header" not in settings:
        return inputs
    return dataclasses.replace(inputs, header=tuple(map(Column.from_json, settings["header"])))


def unpacked(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], inputs: Inputs) -> Table:
    columns = {**arrays, "y": _unflattened("y", settings.get("y", "array"), arrays)}
    return Table(inputs, columns, Schema.from_json(settings.get("names", [])), settings.get("positional_ids", False))


def _own_header(inputs: Inputs, selection: Selection) -> Header | None:
    """With no category that only the table's other rows have, or that a revoked column had."""
    others = np.delete(np.arange(inputs.count), selection.positions) if inputs.is_mixed else np.zeros(0, np.intp)
    header = narrowed_header(inputs, selection, inputs, others)
    return header and tuple(column.revoked() if at in inputs.revoked else column for at, column in enumerate(header))


def _flattened(name: str, batch: Batch) -> tuple[str, dict[str, np.ndarray]]:
    if not batches.is_several(batch):
        return "array", {name: batch}
    return type(batch).__name__, {f"{name}.{key}": part for key, part in batches.parts_of(batch).items()}


def _unflattened(name: str, form: str, arrays: Mapping[str, np.ndarray]) -> Batch:
    parts = {key.removeprefix(f"{name}."): part for key, part in arrays.items() if key.startswith(f"{name}.")}
    return arrays.get(name) if form == "array" else tuple(parts.values()) if form == "tuple" else parts


def _narrowed(column: np.ndarray) -> np.ndarray:
    """Text at the width of its longest value. The table's own width may be that of a forgotten one."""
    return column.astype(f"U{np.strings.str_len(column).max(initial=1)}") if is_text(column) else column
