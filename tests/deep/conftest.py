import optax
import pytest

import jaxunlearn as ju
from tests.networks import cnn, images, plain_mlp

ADAM = optax.adam(1e-2)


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
    """Overfitted, with BatchNorm and dropout."""
    return ju.train(ju.Recipe(cnn, ADAM, epochs=40, batch_size=32), data)


@pytest.fixture(scope="session")
def mlp(data):
    """Overfitted and deterministic."""
    return ju.train(ju.Recipe(plain_mlp, ADAM, epochs=40, batch_size=32), data)
