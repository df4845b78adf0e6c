"""The parts of a request other than its classes, each with the forget rows that it names."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxunlearn.audit.reporting.figures import Part
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Request


class Kind(NamedTuple):
    """One kind of request, such as `Request.subjects`.

    Attributes:
        calls: For each request of that kind that was combined, which of the forget rows it names.
    """

    part: Part
    name: str
    calls: list[np.ndarray]


def kinds(request: Request, forget: Dataset) -> Iterator[Kind]:
    """The names hold no id or subject, since they go into reports."""
    found = [
        Kind("rows", "the rows deleted by id", [np.isin(forget.ids, each.keys) for each in request._ids]),
        Kind("rows", "the subjects' rows", [np.isin(forget.subjects, each.keys) for each in request._subjects]),
        Kind("changes", "the rows with corrected inputs", [np.isin(forget.ids, each.ids) for each in request._new_x]),
        Kind("changes", "the rows with corrected labels", [np.isin(forget.ids, each.ids) for each in request._new_y]),
    ]
    return (kind for kind in found if kind.calls)
