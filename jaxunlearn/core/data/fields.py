"""Labels, ids and other columns that a source's records hold beside their inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.core.data.inputs import Inputs
from jaxunlearn.core.data.stream import Stream
from jaxunlearn.core.data.table import Hashes, not_finite
from jaxunlearn.core.errors import InputError, SourceError


def fields_named(source: Any, columns: Mapping[str, Any], batched: bool | None) -> dict[str, str | int]:
    """The columns that were given as a key of the records. For a source of one row, that may be its value instead."""
    fields = {name: key for name, key in columns.items() if type(key) in (str, int)}
    if fields and not len(source):
        raise InputError(f"The source has no records, so nothing can be read as {', '.join(fields)}. Check its files.")
    if fields and len(source) == 1:
        try:
            row, _ = Stream(source, batched=batched).first
        except SourceError:
            return fields  # not all of the record is input
        return {name: key for name, key in fields.items() if batches.is_several(row) and key in batches.parts_of(row)}
    return fields


def columns_in_records(inputs: Inputs, fields: Mapping[str, str | int]) -> tuple[dict[str, Any], Hashes]:
    """Those columns. They take a pass over the source, which hashes its rows too."""
    hashes = Hashes.unknown(inputs.count)
    if inputs.stream is None or not fields:
        return {}, hashes
    parts, values = [inputs.positions(span) for span in batches.spans(inputs.count, inputs.scan_rows)], []
    for rows, (x, named) in zip(parts, inputs.stream.read(parts), strict=True):
        # The others are refused when they are needed, and by then have ids.
        finite = ~not_finite(x)
        hashes.learn(rows[finite], hash_rows(x)[finite])
        values.append(named)
    # The table keeps the columns from now on, so later reads pass over them.
    inputs.stream.first = inputs.sample, {}
    return {name: np.concatenate([each[key] for each in values]) for name, key in fields.items()}, hashes
