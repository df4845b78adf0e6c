"""What RMU chooses from the model: the layer, the length of its target, and the weights that train."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.lm.inference.texts import Text, window_size, windows
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.micro_batches import Shape, micro_batch
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.settings import Settings

# The norms of activations differ widely between models and layers, so no one coefficient serves them all.
_NORMS = 5.0
_SAMPLED_PIECES = 16


def layer_of(model: LanguageModel, given: int | None) -> int:
    """The paper steers block 7 of 32."""
    layers = model.config.layers
    if given is not None and given >= layers:
        raise InputError(f"layer is {given}, but this model's blocks are 0 to {layers - 1}. Leave it out, or lower it.")
    return (layers - 1) // 4 if given is None else given


def coefficient_of(settings: Settings, model: LanguageModel, forget: Sequence[Text], layer: int) -> float:
    pieces = [window.piece for window in windows(forget, window_size(model))]
    pieces = pieces[:: -(-len(pieces) // _SAMPLED_PIECES)]
    longest = max(pieces, key=lambda piece: len(piece.tokens))
    shape = Shape.of([pieces], longest, model.config, micro_batch(settings, model, longest)[0])
    # Not the mean, since a text's first token has a far larger norm than the rest.
    return _NORMS * float(np.median(np.linalg.norm(Outputs(model, shape, layer + 1).features(pieces), axis=1)))


def trainable(model: LanguageModel, layer: int, blocks: int) -> tuple[bool, ...]:
    """A flag for each leaf of the model's `params`."""
    chosen = range(max(layer + 1 - blocks, 0), layer + 1)
    paths = ([each.key for each in path] for path, _ in jax.tree.leaves_with_path(model.params))
    flags = tuple(
        path[0] == "blocks" and path[1] in chosen and (has_adapter(model) or path[2:] == ["down", "weight"])
        for path in paths
    )
    if not any(flags):
        raise UnsupportedError(
            f"The adapter has no weights in blocks {chosen.start} to {layer}, which RMU would train. Pass a layer "
            "that the adapter reaches, or merge the adapter into the model."
        )
    return flags
