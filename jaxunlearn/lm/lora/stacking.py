"""An adapter as one array for each kind of factor, where it usually has one for each block too.

On a CPU, compiling a kernel for the gradient and the update of each of hundreds of factors takes more memory than the
step itself. The arrays are rearranged by NumPy, which compiles nothing.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.rolled import can_roll


def can_stack(model: LanguageModel) -> bool:
    return has_adapter(model) and can_roll(list(model.decoder().blocks))


def stacked(model: LanguageModel) -> LanguageModel:
    """Its first block has every block's factors. It can only read whole texts, through all the blocks."""
    forward: Any = model.forward
    scales = tuple((path, scale) for path, scale in forward.scales if path[0] != "blocks" or path[1] == 0)
    blocks = (model.params["blocks"][at] for at in range(model.config.layers))
    first = jax.device_put(jax.tree.map(lambda *factors: np.stack(factors), *blocks))
    params = {**model.params, "blocks": {0: first}}
    return model.replace(params=params, forward=dataclasses.replace(forward, scales=scales))


def unstacked(params: PyTree) -> PyTree:
    """The usual `params`, from a stacked model's."""
    leaves, structure = jax.tree.flatten(params["blocks"][0])
    # Copies, since the next step could not reuse an array of which a view is held.
    by_block = zip(*map(np.array, leaves), strict=True)
    blocks = {at: jax.tree.unflatten(structure, own) for at, own in enumerate(by_block)}
    return {**params, "blocks": jax.device_put(blocks)}
