"""A categorical dtype lists its values, so it must lose those that only rows which have gone had."""

import numpy as np

from jaxunlearn.core.data.inputs import Inputs
from jaxunlearn.core.data.mixed import Header
from jaxunlearn.core.data.selection import Selection

_FIRST_BLOCK = 256


def narrowed_header(inputs: Inputs, kept: Selection, before: Inputs, gone: np.ndarray) -> Header | None:
    """The header of `inputs` without the categories that the rows `gone` had `before`, and no row that is kept has."""
    if inputs.header is None or not len(gone):
        return inputs.header
    header = list(inputs.header)
    for at, column in enumerate(header):
        if column.categories is None or at in inputs.revoked:
            continue
        sought = {cell for cell in before.read_columns(gone, [at]).vectors[0] if cell in column.codes}
        # Most categories are common, and turn up in the first block.
        start, size = 0, _FIRST_BLOCK
        while sought and start < len(kept):
            sought.difference_update(
                inputs.read_columns(kept.positions[start : start + size], [at]).vectors[0].tolist()
            )
            start, size = start + size, 8 * size
        header[at] = column.without(sought)
    return inputs.header if all(new is old for new, old in zip(header, inputs.header, strict=True)) else tuple(header)
