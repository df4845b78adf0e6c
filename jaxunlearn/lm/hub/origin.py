"""Which checkpoint a decoder's weights are, so that an adapter can name its base and know it again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import paths
from jaxunlearn.hub.history import values_digest
from jaxunlearn.lm.hub.weights import layout
from jaxunlearn.lm.transformer.config import Config


class Origin(NamedTuple):
    """
    Attributes:
        name: A folder's absolute path, or a name on the Hub.
        suppressed: Whether a request has made the adapter hide what these weights know. It outlasts further tuning.
    """

    name: str
    revision: str | None
    fingerprint: str
    suppressed: bool = False


def fingerprint(config: Config, weights: PyTree) -> str:
    """Of the values rounded to bfloat16, so that it is the same in whichever type a checkpoint was loaded."""
    return values_digest(named_weights(config, weights), jnp.bfloat16)


def named_weights(config: Config, weights: PyTree) -> dict[str, Any]:
    """By their names in the checkpoint, but with our order of axes."""
    return dict(zip(map(layout(config).name, paths(weights)), jax.tree.leaves(weights), strict=True))
