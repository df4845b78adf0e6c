import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm import likelihood
from jaxunlearn.lm.likelihood import token_scores

TOKENS = np.random.default_rng(0).integers(0, 272, (3, 12), dtype=np.int32)
WEIGHTS = np.random.default_rng(1).normal(size=(4, 3, 11)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Five chunks of seven positions, the last of them padded."""
    monkeypatch.setattr(likelihood, "_CHUNK_VALUES", 8 * 272)


@pytest.fixture(scope="module")
def other(tiny):
    return tiny.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf) * 1.2, tiny.params))


@jax.jit
def chunked(model, teacher, tokens=TOKENS):
    return token_scores(model, tokens, teacher=teacher, moments=True)


def plain(model, teacher):
    log_p, log_q = (jax.nn.log_softmax(each.logits(jnp.asarray(TOKENS))[:, :-1]) for each in (model, teacher))
    mean = (jnp.exp(log_p) * log_p).sum(-1)
    return likelihood.TokenScores(
        jnp.take_along_axis(log_p, TOKENS[:, 1:, None], -1)[..., 0],
        log_p.argmax(-1) == TOKENS[:, 1:],
        1 + ((-log_p).argsort(-1) == TOKENS[:, 1:, None]).argmax(-1),
        (jnp.exp(log_q) * (log_q - log_p)).sum(-1),
        mean,
        (jnp.exp(log_p) * log_p**2).sum(-1) - mean**2,
    )


def total(scores, model, teacher):
    found = scores(model, teacher)
    return (WEIGHTS * jnp.stack([found.log_likelihood, found.kl, found.mean, found.variance])).sum(), found


@pytest.mark.parametrize("remat", [False, True])
def test_values_and_gradients_equal_those_from_all_the_logits(tiny, other, remat):
    def ours(model, teacher):
        return token_scores(model, TOKENS, teacher=teacher, moments=True, remat=remat)

    (slope, teacher_slope), found = jax.jit(jax.grad(partial(total, ours), (0, 1), has_aux=True))(tiny, other)
    expected = jax.jit(jax.grad(partial(total, plain), has_aux=True))(tiny, other)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-3), (slope, found), expected)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(teacher_slope))


def test_the_models_own_continuation_is_correct(tiny):
    tokens = np.hstack([TOKENS[:, :4], tiny.generate(TOKENS[:, :4], max_new_tokens=8)])
    np.testing.assert_array_equal(chunked(tiny, tiny, tokens).correct, tiny.predict(tokens)[:, :-1] == tokens[:, 1:])
    assert chunked(tiny, tiny, tokens).correct[:, 3:].all()


def test_adding_100_to_every_logit_changes_nothing(tiny, other):
    def shifted(amount):
        # The last feature is made a constant 1, and its column of the table adds to every logit. As an input, the
        # column is cancelled by the positions.
        params = jax.tree.map(np.array, tiny.params)
        params["norm"]["scale"][-1], params["norm"]["bias"][-1] = 0, 1
        params["embedding"][:, -1] += amount
        params["positions"][:, -1] -= amount
        return tiny.replace(params=params)

    low, high = shifted(0), shifted(100)
    np.testing.assert_allclose(high.logits(TOKENS) - low.logits(TOKENS), 100, atol=1e-3)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), chunked(high, other), chunked(low, other))
    np.testing.assert_allclose(chunked(low, high).kl, 0, atol=1e-5)


def test_kl_from_itself_is_zero(tiny):
    np.testing.assert_allclose(chunked(tiny, tiny).kl, 0, atol=1e-6)


@pytest.mark.parametrize("padding", [-100, 10**6])
def test_padding_reaches_no_earlier_score(tiny, other, padding):
    padded = chunked(tiny, other, np.where(np.arange(12) < 7, TOKENS, padding))
    for found, expected in zip(padded, chunked(tiny, other, TOKENS), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_array_equal(found[:, :6], expected[:, :6])


def test_no_array_holds_all_the_logits(tiny):
    tokens = np.zeros((16, 64), np.int32)
    program = jax.make_jaxpr(jax.grad(lambda model: token_scores(model, tokens, teacher=tiny).kl.sum()))(tiny)

    def shapes(jaxpr):
        yield from (value.aval.shape for equation in jaxpr.eqns for value in equation.outvars)
        for equation in jaxpr.eqns:
            for inner in equation.params.values():
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    yield from shapes(inner)

    assert max(np.prod(shape) for shape in shapes(program.jaxpr) if 272 in shape) == 272 * tiny.config.width


@pytest.mark.parametrize("shape", [(2, 1), (2, 65), (8,)])
def test_bad_shapes_are_refused(tiny, shape):
    with pytest.raises(InputError, match="rows of 2 to 64"):
        token_scores(tiny, np.zeros(shape, np.int32))


SHARDED = """
import sys, jax, numpy as np
from jaxunlearn.lm.files import load
from jaxunlearn.lm.likelihood import token_scores
from jaxunlearn.lm.transformer.sharding import sharded, shardings

model, tokens = load(sys.argv[1]), np.arange(24).reshape(2, 12)
slope = jax.jit(jax.grad(lambda model: token_scores(model, tokens).log_likelihood.mean()))
for mesh in (jax.make_mesh((2, 2), ("a", "b")), jax.sharding.Mesh(jax.devices(), ("a",))):
    split = sharded(model, mesh)
    assert split.params["embedding"].addressable_shards[0].data.shape == (68, 32)
    assert split.params["norm"]["scale"].is_fully_replicated
    assert shardings(jax.eval_shape(slope, model), mesh).params["embedding"] == split.params["embedding"].sharding
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), slope(split), slope(model))
np.testing.assert_array_equal(split.generate(tokens), model.generate(tokens))
"""


def test_a_sharded_model_gives_the_same_gradient_and_tokens(tiny_folder):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SHARDED, tiny_folder], env=environment, check=True, timeout=300)
