import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from tests import networks
from tests.networks import plain_mlp

ADAM = optax.adam(1e-2)
# Whatever the gradient, each step takes a hundredth off every weight. That also spares compiling the gradient.
DECAY = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.01))


def images(count, seed=0, noise=1.0):
    """Flat, so that columns can be revoked, and all tests share the programs of one shape."""
    x, y = networks.images(count, seed, noise)
    return x.reshape(count, -1), y


def fitted(x, targets):
    """A linear layer's weights, with no training loop to compile."""
    return np.linalg.lstsq(x, targets)[0].astype(np.float32)


class Cnn(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    hidden: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.conv = eqx.nn.Conv2d(1, 8, 3, stride=2, padding="SAME", key=keys[0])
        self.hidden, self.head = eqx.nn.Linear(72, 32, key=keys[1]), eqx.nn.Linear(32, 4, key=keys[2])
        self.norm, self.dropout = eqx.nn.BatchNorm(8, "rows", momentum=0.9, mode="batch"), eqx.nn.Dropout(0.1)

    def __call__(self, x, state, *, key):
        x, state = self.norm(self.conv(x.reshape(1, 6, 6)), state)
        return self.head(self.dropout(jax.nn.relu(self.hidden(jax.nn.relu(x).ravel())), key=key)), state


@pytest.fixture(scope="session")
def data():
    return ju.Dataset(*images(600, noise=2.0))


@pytest.fixture(scope="session")
def validation():
    return ju.Dataset(*images(1000, seed=1, noise=2.0))


@pytest.fixture(scope="session")
def holdout():
    return images(4000, seed=2, noise=2.0)


@pytest.fixture(scope="session")
def network(data):
    """Overfitted, with BatchNorm and dropout. Being Equinox's, it is vmapped and has its kernels' outputs first."""
    recipe = ju.Recipe(
        lambda key: ju.Model.from_equinox(*eqx.nn.make_with_state(Cnn)(key)), ADAM, epochs=40, batch_size=32
    )
    return ju.train(recipe, data)


@pytest.fixture(scope="session")
def mlp(data):
    """Overfitted and deterministic."""
    return ju.train(ju.Recipe(plain_mlp, ADAM, epochs=40, batch_size=32), data)
