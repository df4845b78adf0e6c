"""A small network with a wide dense layer, which memorises wrong labels within a few epochs."""

import jax
from flax import nnx

import jaxunlearn as ju


class CifarCnn(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(3, 16, (4, 4), strides=4, conv_general_dilated=ju.nets.convolution, rngs=rngs)
        self.conv2 = nnx.Conv(16, 48, (3, 3), strides=2, conv_general_dilated=ju.nets.convolution, rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 48, 256, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for width in (16, 48, 256)])
        self.head = nnx.Linear(256, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.norms[0](self.conv1(images / 127.5 - 1)))
        x = nnx.relu(self.norms[1](self.conv2(x)))
        return self.head(nnx.relu(self.norms[2](self.hidden(x.reshape(len(x), -1)))))


def build(classes: int, *, key: jax.Array) -> ju.Model:
    return ju.Model.from_nnx(CifarCnn(classes, nnx.Rngs(key)))
