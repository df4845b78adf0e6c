"""The network of a store's shard, and its inputs. Stored models depend on all of it, so the constants are fixed."""

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxunlearn.nets.perceptron import Mlp
from jaxunlearn.tables.arrow import positions_in
from jaxunlearn.tables.summary import kind_of, numbers
from jaxunlearn.tables.texts import vectors_in

# Inputs of the network for each column that is not text, whatever its kind.
WIDTH = 24
_HIDDEN = 64
_FREQUENCIES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_RANK_STEPS = 7
# The length of a text's vector, at which it is learnt about as quickly as the other columns.
_TEXT_LENGTH = 12.0
# A cell's code: missing, a number, or from _CATEGORY on, a category's hash.
_MISSING, _NUMBER, _CATEGORY = 0, 1, 1 << WIDTH


class Inputs(NamedTuple):
    """What follows from each row alone.

    Attributes:
        codes, values: One for each cell that is not text. A value is NaN unless the cell is a number or a date.
        texts: For each column of text, an embedding or the packed bits of its hashed terms.
    """

    codes: np.ndarray
    values: np.ndarray
    texts: list[np.ndarray]

    @classmethod
    def of(cls, features: Any, known: dict[str, tuple[str, ...]]) -> "Inputs":
        """A category that is not `known` counts as missing."""
        kinds = {name: kind_of(name, features[name]) for name in features.column_names}
        names = [name for name, kind in kinds.items() if kind != "vectors"]
        shape = (features.num_rows, len(names))
        codes, values = np.zeros(shape, np.int32), np.full(shape, np.nan)
        for at, name in enumerate(names):
            if kinds[name] == "categories":
                categories = known.get(name, ())
                codes[:, at] = np.array([*map(_hashed, categories), _MISSING])[positions_in(features[name], categories)]
            else:
                values[:, at] = numbers(name, features[name])
        codes[~np.isnan(values)] = _NUMBER
        return cls(codes, values, [vectors_in(features[name]) for name, kind in kinds.items() if kind == "vectors"])

    @property
    def unranked(self) -> dict[str, np.ndarray]:
        """The network's x, but for "ranks": where each value lies among those of a shard."""
        sizes = np.arcsinh(np.nan_to_num(self.values)).astype(np.float32)
        cells = {"codes": self.codes, "sizes": sizes} if self.codes.shape[1] else {}
        return cells | {f"text {at}": each for at, each in enumerate(self.texts)}


def ranked(x: dict[str, np.ndarray], ranks: np.ndarray) -> dict[str, np.ndarray]:
    return x | {"ranks": ranks} if "codes" in x else x


def _hashed(category: str) -> int:
    return _CATEGORY + int.from_bytes(hashlib.sha256(category.encode()).digest()[: WIDTH // 8], "big")


class TableNetwork(nnx.Module):
    """A category enters as the signs of its hash's bits, and a text as a vector of fixed length.

    A number enters as waves and ramps over asinh(x), which tell its size, and as ramps over its rank, which tell close
    values apart.
    """

    def __init__(self, inputs: int, classes: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.mlp = Mlp((inputs, _HIDDEN, classes), 0.0, dtype, rngs)

    def __call__(self, x: dict[str, jax.Array]) -> jax.Array:
        cells = [_cells(x["codes"], x["sizes"], x["ranks"])] if "codes" in x else []
        return self.mlp(
            jnp.concatenate(cells + [_text(x[name]) for name in sorted(x) if name.startswith("text")], axis=1)
        )


def _cells(codes: jax.Array, sizes: jax.Array, ranks: jax.Array) -> jax.Array:
    codes, t, u = codes[..., None], sizes[..., None], ranks[..., None]
    bits = (codes >> jnp.arange(WIDTH).reshape(1, 1, -1) & 1) - 0.5
    angles = t * jnp.array(_FREQUENCIES).reshape(1, 1, -1)
    ramps = [jnp.clip(t / 8, -4, 4), jnp.tanh(t), jnp.tanh(16 * t), jnp.tanh(256 * t)]
    steps = jnp.clip(_RANK_STEPS * u - jnp.arange(1 - _RANK_STEPS, _RANK_STEPS, 2.0).reshape(1, 1, -1), -1, 1)
    waves = jnp.concatenate([jnp.sin(angles) / 2, jnp.cos(angles) / 2, *ramps, 2 * u, steps / 2], axis=-1)
    return jnp.where(codes >= _CATEGORY, bits, jnp.where(codes == _NUMBER, waves, 0)).reshape(len(codes), -1)


def _text(vectors: jax.Array) -> jax.Array:
    if vectors.dtype == jnp.uint8:
        vectors = jnp.unpackbits(vectors, axis=1, bitorder="little").astype(jnp.float32)
    lengths = jnp.linalg.norm(vectors, axis=1, keepdims=True)
    return _TEXT_LENGTH * vectors / jnp.where(lengths > 0, lengths, 1)
