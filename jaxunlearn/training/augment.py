"""Augmentation that runs on the device, inside the training step."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.batches import Batch, row_shape
from jaxunlearn.core.errors import InputError, require_choice, require_count

Augment = Callable[[jax.Array, Batch], Batch]

# Beyond this, padding may be as wide as the image. More would only shift it out of sight.
_ALWAYS_ALLOWED = 32


@dataclasses.dataclass(frozen=True)
class CropAndFlip:
    """Shift each NHWC image by up to `padding` pixels, filling with zeros, and mirror half of them."""

    padding: int = 4
    flip: bool = True

    def __post_init__(self) -> None:
        require_count("padding", self.padding, least=0)
        require_choice("flip", self.flip, (True, False))

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        if getattr(images, "ndim", None) != 4:
            raise InputError(
                f"CropAndFlip needs one array of images of shape (height, width, channels), not {row_shape(images)}."
            )
        require_count("padding", self.padding, least=0, most=max(_ALWAYS_ALLOWED, *images.shape[1:3]))
        shift_key, flip_key = jax.random.split(key)
        corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * self.padding + 1)
        padded = jnp.pad(images, ((0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)))
        cropped = jax.vmap(lambda image, at: jax.lax.dynamic_slice(image, jnp.append(at, 0), images.shape[1:]))(
            padded, corners
        )
        if not self.flip:
            return cropped
        return jnp.where(jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1)), cropped[:, :, ::-1], cropped)


@dataclasses.dataclass(frozen=True)
class Pinned:
    """An augmentation that carries the steps' fingerprints into the key of the compiled program."""

    augment: Augment | None
    steps: frozenset[str]

    def __call__(self, key: jax.Array, x: Batch) -> Batch:
        return x if self.augment is None else self.augment(key, x)
