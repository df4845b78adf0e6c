"""The kinds of model that ship with the package. `jaxunlearn/families.py` fills this in, from the layer above them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Routing(NamedTuple):
    """For models whose SISA shards do not combine their outputs: an input goes to the shard whose rows it is most like.

    Attributes:
        profile: `(member, rows)` gives what is kept of one shard's rows to route by. Its shape depends on no row. It
            raises if such a model cannot be a shard.
        joined: `(members, profiles)`, both by shard and without the empty ones, gives the one model that they make.
    """

    profile: Callable[[Any, Any], Any]
    joined: Callable[[Mapping[int, Any], Mapping[int, Any]], Any]


class Family(NamedTuple):
    """A subclass of `Model`, the method for a model and a `Change` when the user names none, and what serves
    `ju.influence`, `Model.verify` and `ju.sisa`.

    `recovery(original, references, change, holdout, rewordings, steps, seed)` gives the audit a function from a model
    to its list of `Trial`s, or to the reason why it has none. The first trial must catch the original on every row.
    """

    model: Any
    default_method: Callable[[Any, Any], Any]
    influence: Callable[..., Any] | None = None
    verify: Callable[..., Any] | None = None
    routing: Routing | None = None
    recovery: Callable[..., Any] | None = None


# By `Model.kind`. Each entry imports its family when it is called. A file only chooses among these: it names no code.
FAMILIES: dict[str, Callable[[], Family]] = {}
