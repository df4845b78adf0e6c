"""What `ju.train` needs to fine-tune a language model: each step's rows in micro-batches of one shape, and its loss."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.models.on_mesh import layout_of
from jaxunlearn.lm.inference.likelihood import packed_sum, with_gradient
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text, windows

# Tokens in a micro-batch. Attention costs its square, and a CPU's products gain nothing from more.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 2048
# Room for a batch that is fuller than the mean.
_SLACK = 1.02
_LONG_EPOCH = 16
# Above this many values in the residual streams of a micro-batch, each block is computed again in the backward pass.
_MOST_KEPT = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class Packer:
    """Its shape follows from the rows that it is given, and not from the width of the array that holds them.

    Attributes:
        pieces: Of each row, the windows that fit the model.
        sizes: The tokens that each row puts through the model.
        extra: The most pieces that a batch can have beyond one for each row.
    """

    pieces: list[list[Text]]
    sizes: np.ndarray
    length: int
    extra: int

    @classmethod
    def of(cls, texts: Sequence[Text], batch_size: int, window: int) -> Self:
        pieces = [[each.piece for each in windows([text], window)] for text in texts]
        lengths = [[len(piece.tokens) - 1 for piece in own] for own in pieces]
        sizes, longest = np.array(list(map(sum, lengths))), max(map(max, lengths))
        steps = math.ceil(len(texts) / batch_size)
        fullest = _SLACK * sizes.mean() * math.ceil(len(texts) / steps)
        most = max(longest, _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS)
        length = max(longest, math.ceil(fullest / math.ceil(fullest / most)))
        # Short runs share four lengths to each doubling. In a long one, padding costs more than compiling.
        unit = max(batches.bucket(length) // (8 if steps < _LONG_EPOCH else 32), 16)
        extra = sum(sorted(len(own) - 1 for own in pieces)[-batch_size:])
        return cls(pieces, sizes, math.ceil(length / unit) * unit, extra)

    @property
    def blank(self) -> Packed:
        return Packed.of([], [], 1, 16)

    def __call__(self, positions: np.ndarray, weights: np.ndarray) -> Packed:
        """With weights that make the step's loss the mean over its scored tokens, as transformers' Trainer has it."""
        live = weights > 0
        pairs = zip(positions[live], weights[live], strict=True)
        held = [(piece, weight) for at, weight in pairs for piece in self.pieces[at]]
        mean = sum(piece.targets for piece, _ in held) / max(live.sum(), 1)
        pieces, factors = [piece for piece, _ in held], [-weight / mean for _, weight in held]
        return Packed.of(pieces, factors, len(positions) + self.extra, self.length)


def packed_loss(model: Any, batch: Packed) -> jax.Array:
    """Each micro-batch is differentiated at once, so only its activations are ever held. First derivatives only."""
    fixed, layout, config = jax.lax.stop_gradient(model), layout_of(model), model.config
    # A row for each device that shares the batch.
    rows = math.prod(layout.mesh.shape[axis] for axis in layout.row_axes) if layout else 1
    arrays = batches.pad(batch[:-1], math.ceil(len(batch.tokens) / rows) * rows)
    remat = batch.tokens.shape[1] * config.layers * config.width > _MOST_KEPT

    def loss(params: Any, at: jax.Array) -> jax.Array:
        own, part = fixed.replace(params=params), [jax.lax.dynamic_slice_in_dim(a, at * rows, rows) for a in arrays]
        if layout:
            own, part = own.replace(params=layout.held((params, own.state))[0]), layout.held_rows(part)
        return packed_sum(own, Packed._make([*part, rows]), remat=remat)

    def add(at: jax.Array, total: Any) -> Any:
        return optax.tree.add(total, jax.value_and_grad(loss)(fixed.params, at))

    zeros = optax.tree.zeros_like((0.0, fixed.params), jnp.float32)
    return with_gradient(model.params, *jax.lax.fori_loop(0, -(-batch.count // rows), add, zeros))
