"""The inputs to which an edit may respond: those of the spans, less what they share with other text.

A key is the input of an edited matrix at one token. With C the keys' second moment on other text, the change that is
smallest there is spanned by K C⁻¹, for the spans' keys K (Meng et al., 2023).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.edit.layers import edited_blocks
from jaxunlearn.lm.unlearning.micro_batches import packed
from jaxunlearn.lm.unlearning.outputs import Outputs

# Shares of the mean eigenvalue. C comes from few tokens, and the keys of a text and its variants nearly coincide.
_DAMPING, _RIDGE = 0.1, 0.03
_MOST_KEYS = 2048


class Bases:
    """`original` is given the features of whatever is read in its model, so that no text is read twice."""

    def __init__(self, original: Outputs) -> None:
        self._original, self._blocks = original, edited_blocks(original.model.config.layers)
        self._others = list[tuple[np.ndarray, np.ndarray]]()

    def avoid(self, others: Sequence[Text]) -> None:
        """Adds to the other text, all of which must come before the first basis."""
        self._others += self._read(self._original.model, others, whole=True)

    def spanning(self, model: LanguageModel, pieces: Sequence[Text], rank: int) -> dict[int, np.ndarray]:
        """For each block, [rank, inputs]. Scaled so that equal steps in any direction disturb other text equally."""
        found, keys = {}, np.concatenate([own for own, _ in self._read(model, pieces)], axis=1)
        keys = keys[:, :: -(-keys.shape[1] // _MOST_KEYS)]
        for block, own, (others, factor, damping, scale) in zip(self._blocks, keys, self._moments, strict=True):
            if others is None:
                solved = scipy.linalg.cho_solve(factor, own.T).T
            else:  # Woodbury's identity
                solved = (own - scipy.linalg.cho_solve(factor, others @ own.T / len(others)).T @ others) / damping
            values, vectors = np.linalg.eigh(solved @ own.T)
            directions = vectors / np.sqrt(np.maximum(values, 0) + _RIDGE * np.abs(values).mean() + 1e-30)
            found[block] = batches.pad((scale * directions.T[::-1][:rank] @ solved).astype(np.float32), rank)
        return found

    @cached_property
    def _moments(self) -> list[tuple[np.ndarray | None, Any, float, float]]:
        """For each block: `_factor` of the other keys, and the median size."""
        keys, sizes = zip(*self._others, strict=True)
        del self._others
        scales = np.median(np.concatenate(sizes, axis=1), axis=1)
        return [(*_factor(np.concatenate([part[at] for part in keys])), scale) for at, scale in enumerate(scales)]

    def _read(
        self, model: LanguageModel, pieces: Sequence[Text], *, whole: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """At the targets or at all tokens, in parts: keys as [blocks, tokens, inputs] and sizes as [blocks, tokens]."""
        tokens, homes = packed([Text.after(piece.tokens, 1) for piece in pieces], self._original.shape)
        for batch in range(tokens.count):
            keys, sizes, features = map(np.asarray, _keys(model, batches.take(tokens[:-1], batch)))
            wanted = []
            for piece, (home, places) in zip(pieces, homes, strict=True):
                if home == batch:
                    wanted.append(places if whole else places[piece.places - 1])
                    if model is self._original.model:
                        self._original.remember_features(piece, features[places[piece.places - 1]])
            yield keys[:, np.concatenate(wanted)], sizes[:, np.concatenate(wanted)]


def _factor(keys: np.ndarray) -> tuple[np.ndarray | None, Any, float]:
    """The keys if they are fewer than the inputs, the factor of the smaller Gram matrix, and its damping."""
    are_few = len(keys) < keys.shape[1]
    gram = (keys @ keys.T if are_few else keys.T @ keys) / len(keys)
    damping = float(_DAMPING * gram.trace() / keys.shape[1]) + 1e-12
    gram[np.diag_indices_from(gram)] += damping
    return keys if are_few else None, scipy.linalg.cho_factor(gram, overwrite_a=True, check_finite=False), damping


@jax.jit
def _keys(model: LanguageModel, tokens: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The keys, their sizes and the features.

    A size is that of what the edited matrix's output is added to, or of that output if a norm follows it.
    """
    network, blocks = model.decoder(), edited_blocks(model.config.layers)
    keys, streams = list[jax.Array](), list[jax.Array]()
    for number in blocks:
        block: Any = network.blocks[number]
        name = "mlp_output_norm" if model.config.output_norms else "mlp_norm"
        vars(block).update({"down": partial(_recorded, keys, block.down)})
        vars(block).update({name: partial(_recorded, streams, getattr(block, name))})
    ids, positions, ends = tokens
    features = network.read(ids, positions=positions, ends=ends)[0].reshape(ids.size, -1)
    sizes = jnp.linalg.norm(jnp.stack(streams).astype(jnp.float32), axis=-1)
    return jnp.stack(keys).astype(jnp.float32), sizes, features.astype(jnp.float32)


def _recorded(inputs: list[jax.Array], layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    inputs.append(x)
    return layer(x)
