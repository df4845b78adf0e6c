"""Checks on what callers pass, that need no rows."""

import numbers
import re
import uuid
from collections.abc import Iterable
from typing import Any

from jaxunlearn.core.errors import InputError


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
