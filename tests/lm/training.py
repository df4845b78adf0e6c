"""What the tests that train share, so that they compile few programs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxunlearn.lm.metrics import extraction
from jaxunlearn.lm.unlearning import trainer
from jaxunlearn.lm.unlearning.micro_batches import Shape

ROWS, LENGTH = 12, 40
_ADAM = optax.scale_by_adam()


@pytest.fixture
def shared_programs(monkeypatch):
    """One shape for all updates, with three rows to a micro-batch, and few for rollouts. Neither changes a result."""
    monkeypatch.setattr(Shape, "of", lambda *_: Shape(3, LENGTH, 16))
    monkeypatch.setattr(trainer, "_room", lambda sizes: np.array([20, 140, 140][: len(sizes)]))
    monkeypatch.setattr(extraction, "_SLOTS", (1, 12))


def log_probabilities(model, tokens):
    return jax.nn.log_softmax(model.apply(model.params, model.state, tokens)[0][:, :-1])


@jax.jit
def log_likelihoods(model, tokens):
    return jnp.take_along_axis(log_probabilities(model, tokens), tokens[:, 1:, None], axis=-1)[..., 0]


@jax.jit
def _step(model, state, tokens, scored, rate):
    updates, state = _ADAM.update(jax.grad(lambda own: log_likelihoods(own, tokens).mean(where=scored))(model), state)
    return optax.tree.add_scale(model, rate, updates), state


def trained(model, batches, rates):
    """After a step of Adam on each batch, which is a list of texts as token ids."""
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(_ADAM.init, model))
    for texts, rate in zip(batches, rates, strict=True):
        tokens, scored = np.zeros((ROWS, LENGTH), np.int32), np.zeros((ROWS, LENGTH - 1), bool)
        for row, text in enumerate(texts):
            tokens[row, : len(text)], scored[row, : len(text) - 1] = text, True
        model, state = _step(model, state, tokens, scored, np.float32(rate))
    return model
