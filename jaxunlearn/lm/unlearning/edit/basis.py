"""The inputs to which an edit may respond: those of the spans, less what they share with other text.

A key is the input of an edited matrix at one token. With C the keys' second moment on other text, the change that is
smallest there is spanned by K C⁻¹, for the spans' keys K (Meng et al., 2023).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.edit.layers import edited_blocks
from jaxunlearn.lm.unlearning.micro_batches import Shape, packed

# Shares of the mean eigenvalue. C comes from few tokens, and the keys of a text and its variants nearly coincide.
_DAMPING, _RIDGE = 0.1, 0.03
_MOST_KEYS = 2048


class Bases:
    def __init__(self, model: LanguageModel, others: Sequence[Text], shape: Shape) -> None:
        self._shape, self._blocks = shape, edited_blocks(model.config.layers)
        self._keys, sizes = self._read(model, [Text.after(text.tokens, 1) for text in others])
        self._scales = np.median(sizes, axis=1)
        self._factors = list(map(_factor, self._keys))

    def spanning(self, model: LanguageModel, pieces: Sequence[Text], rank: int) -> dict[int, np.ndarray]:
        """For each block, [rank, inputs]. Scaled so that equal steps in any direction disturb other text equally."""
        found, (keys, _) = {}, self._read(model, pieces)
        keys = keys[:, :: -(-keys.shape[1] // _MOST_KEYS)]
        for block, own, others, (factor, damping), scale in zip(
            self._blocks, keys, self._keys, self._factors, self._scales, strict=True
        ):
            # Woodbury's identity, since there are fewer other keys than a large model's matrix has inputs.
            solved = (own - scipy.linalg.cho_solve(factor, others @ own.T / len(others)).T @ others) / damping
            values, vectors = np.linalg.eigh(solved @ own.T)
            directions = vectors / np.sqrt(np.maximum(values, 0) + _RIDGE * np.abs(values).mean() + 1e-30)
            found[block] = batches.pad((scale * directions.T[::-1][:rank] @ solved).astype(np.float32), rank)
        return found

    def _read(self, model: LanguageModel, pieces: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
        """At the targets, in no order: the keys as [blocks, tokens, inputs], and the sizes as [blocks, tokens]."""
        (tokens, homes), found = packed(pieces, self._shape), []
        for batch in range(tokens.count):
            places = np.concatenate([places for home, places in homes if home == batch])
            found.append([np.asarray(part)[:, places] for part in _keys(model, batches.take(tokens[:-1], batch))])
        keys, sizes = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
        return keys, sizes


def _factor(keys: np.ndarray) -> tuple[Any, float]:
    gram = keys @ keys.T / len(keys)
    damping = float(_DAMPING * gram.trace() / keys.shape[1]) + 1e-12
    gram[np.diag_indices_from(gram)] += damping
    return scipy.linalg.cho_factor(gram, overwrite_a=True, check_finite=False), damping


@jax.jit
def _keys(model: LanguageModel, tokens: Any) -> tuple[jax.Array, jax.Array]:
    """With the size of what each edited matrix's output is added to, or of that output if a norm follows it."""
    network, blocks = model.decoder(), edited_blocks(model.config.layers)
    keys, streams = list[jax.Array](), list[jax.Array]()
    for number in blocks:
        block: Any = network.blocks[number]
        name = "mlp_output_norm" if model.config.output_norms else "mlp_norm"
        vars(block).update({"down": partial(_recorded, keys, block.down)})
        vars(block).update({name: partial(_recorded, streams, getattr(block, name))})
    ids, positions, ends = tokens
    network.read(ids, positions=positions, ends=ends)
    return jnp.stack(keys).astype(jnp.float32), jnp.linalg.norm(jnp.stack(streams).astype(jnp.float32), axis=-1)


def _recorded(inputs: list[jax.Array], layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    inputs.append(x)
    return layer(x)
