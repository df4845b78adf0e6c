"""The kinds of model that ship with the package. `jaxunlearn/families.py` fills this in, from the layer above them."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Family(NamedTuple):
    """A subclass of `Model`, the method for a model and a `Change` when the user names none, and what serves
    `ju.influence` and `Model.verify`.
    """

    model: Any
    default_method: Callable[[Any, Any], Any]
    influence: Callable[..., Any] | None = None
    verify: Callable[..., Any] | None = None


# By `Model.kind`. Each entry imports its family when it is called. A file only chooses among these: it names no code.
FAMILIES: dict[str, Callable[[], Family]] = {}
