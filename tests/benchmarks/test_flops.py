"""The formulas against XLA's own count, which also has the few operations that are not products."""

import jax
import numpy as np
import pytest

import jaxunlearn as ju
from benchmarks import flops
from benchmarks.kernels import hvp_of
from benchmarks.lm_random import random_model
from jaxunlearn.nets import layers

SIZES, ROWS = (200, 300, 400, 250), 256
X, Y = np.zeros((ROWS, SIZES[0]), np.float32), np.zeros(ROWS, np.int32)


def counted(function, *arguments):
    return pytest.approx(jax.jit(function).lower(*arguments).cost_analysis()["flops"], rel=0.03)


def gradient(model):
    return jax.grad(lambda params, x, y: model.loss(model.apply(params, model.state, x)[0], y).mean())


def test_an_mlp():
    model = jax.eval_shape(lambda: ju.nets.mlp(SIZES, key=jax.random.key(0)))
    assert flops.mlp_step(SIZES, ROWS) == counted(gradient(model), model.params, X, Y)
    assert flops.mlp_hvp(SIZES, ROWS) == counted(hvp_of(model), model.params, model.params, X, Y)


def test_a_resnet(monkeypatch):
    # XLA leaves out the padding only of its own convolutions. No other test builds this width, so none is cached.
    monkeypatch.setattr(layers, "convolution", jax.lax.conv_general_dilated)
    model = jax.eval_shape(lambda: ju.nets.resnet18(10, key=jax.random.key(0), width=67))
    model = model.replace(state=jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), model.state))
    images = np.zeros((8, 32, 32, 3), np.float32)
    assert flops.resnet18_step(67, 8) == counted(gradient(model), model.params, images, Y[:8])


def test_a_decoder():
    model = random_model(width=256, layers=2, vocabulary=2000, context=16)
    logits = counted(lambda params, x: model.apply(params, {}, x)[0], model.params, np.zeros((4, 16), np.int32))
    assert flops.decoder_forward(model.config, 4, 16) == logits
