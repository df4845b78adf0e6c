"""What is kept of each shard's rows, for a family that sends each input to the one shard whose rows it is most like."""

import numpy as np

from jaxunlearn.core.families import FAMILIES, Routing
from jaxunlearn.core.models.model import Model
from jaxunlearn.sisa.layout import Placed, Stage


def routing_of(member: Model) -> Routing | None:
    # To ask about a plain network would import all its methods.
    return FAMILIES[member.kind]().routing if not member.is_network and member.kind in FAMILIES else None


def profiles_of(member: Model, placed: Placed) -> np.ndarray | None:
    """One for each shard, from its own rows alone. None unless shards like `member` are routed."""
    if (routing := routing_of(member)) is None:
        return None
    whole = (Stage(shard, placed.layout.slices) for shard in range(placed.layout.shards))
    return np.stack([routing.profile(member, placed.rows(stage)) for stage in whole])
