"""A network as a user would write it: plain Flax layers, and nothing from `ju.nets`."""

import jax
from flax import nnx

import jaxunlearn as ju


class FashionCnn(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 16, (3, 3), strides=2, rngs=rngs)
        self.norm1 = nnx.BatchNorm(16, rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.norm2 = nnx.BatchNorm(32, rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 32, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm1(self.conv1(images / 255)))
        x = nnx.relu(self.norm2(self.conv2(x)))
        return self.head(self.dropout(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


def build(classes: int, *, key: jax.Array) -> ju.Model:
    return ju.Model.from_nnx(FashionCnn(classes, nnx.Rngs(key)))
