"""Rotary positions (Su et al., 2021), which turn pairs of a head's entries by angles that grow with the position."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Rotary:
    """
    Attributes:
        frequencies: One for each pair. If a head has more entries than they cover, the rest stay as they are.
        gain: The factor on the entries that turn.
        switch: A sequence of more tokens than this takes `long_frequencies` at all its positions, as in LongRoPE.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    switch: int | None = None
    long_frequencies: tuple[float, ...] = ()

    def __call__(self, x: jax.Array, positions: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """`x` is [rows, tokens, heads, size]. By default a row's length is its highest position plus one."""
        frequencies, pairs = jnp.array(self.frequencies, jnp.float32)[None, None, None], len(self.frequencies)
        if self.switch is not None:
            long = (positions.max(1) + 1 if lengths is None else lengths)[:, None, None, None] > self.switch
            frequencies = jnp.where(long, jnp.array(self.long_frequencies, jnp.float32)[None, None, None], frequencies)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
        cuts = [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs]
        (first, second, *rest), cos, sin = jnp.split(x.astype(jnp.float32), cuts, -1), jnp.cos(angles), jnp.sin(angles)
        if self.gain != 1:
            cos, sin = self.gain * cos, self.gain * sin
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1).astype(x.dtype)
