"""Checks on what callers pass, that need no rows."""

import numbers
import re
import uuid
from collections.abc import Iterable
from typing import Any

from jaxunlearn.core.errors import InputError

MOST_REQUEST_ID = 200


def names_in(what: str, values: Any) -> list[str]:
    """One name or many, as distinct text. A table's cells are stripped too."""
    items = [values] if isinstance(values, str | bytes) or not isinstance(values, Iterable) else list(values)
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral | uuid.UUID):
            raise InputError(f"{what} must be text or whole numbers, not {item!r}.")
    names = list(dict.fromkeys(str(item).strip() for item in items))
    if broken := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"The name {broken[0]!r} is not valid text. Type it in UTF-8.")
    return names


def require_request_id(request_id: Any) -> None:
    valid = isinstance(request_id, str) and request_id.strip() and request_id.isprintable()
    if request_id is not None and not (valid and len(request_id) <= MOST_REQUEST_ID):
        raise InputError(
            f"A request id is one line of 1 to {MOST_REQUEST_ID} characters, not {request_id!r:.60}. "
            "Leave it out to get a new one."
        )
