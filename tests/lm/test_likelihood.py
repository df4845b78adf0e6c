from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from benchmarks.random_decoder import write_model
from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.files import load
from jaxunlearn.lm.inference import likelihood
from jaxunlearn.lm.inference.likelihood import packed_sum, token_scores
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.unlearning.losses import Kl
from tests.lm.training import log_likelihoods

TOKENS = np.random.default_rng(0).integers(0, 272, (3, 12), dtype=np.int32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 11)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Five chunks of seven positions, the last of them padded."""
    monkeypatch.setattr(likelihood, "_GRADIENT_CHUNK_VALUES", 8 * 272)
    monkeypatch.setattr(likelihood, "_CHUNK_VALUES", 8 * 272)
    monkeypatch.setattr(likelihood, "_CPU_CHUNK", 7)


@jax.jit
def chunked(model, tokens):
    return token_scores(model, tokens, moments=True)


def total(model, tokens=TOKENS, weights=WEIGHTS, remat=False):
    tokens, weights = jnp.asarray(tokens), jnp.asarray(weights)
    return packed_sum(model, Packed(tokens[:, :-1], None, None, tokens[:, 1:], weights, len(tokens)), remat=remat)


total_and_gradient = jax.jit(jax.value_and_grad(total))


def test_scores_equal_those_from_all_the_logits(shallow):
    tokens = TOKENS.copy()
    tokens[:, 5] = shallow.predict(tokens)[:, 4]
    log_p = log_softmax(shallow.logits(tokens)[:, :-1].astype(np.float64), axis=-1)
    mean = (np.exp(log_p) * log_p).sum(-1)
    expected = likelihood.TokenScores(
        np.take_along_axis(log_p, tokens[:, 1:, None], -1)[..., 0],
        log_p.argmax(-1) == tokens[:, 1:],
        1 + ((-log_p).argsort(-1) == tokens[:, 1:, None]).argmax(-1),
        mean,
        (np.exp(log_p) * log_p**2).sum(-1) - mean**2,
    )
    assert expected.correct[:, 4].all()
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), chunked(shallow, tokens), expected)


def test_the_sum_and_its_gradient_equal_those_from_all_the_logits(shallow):
    expected = jax.jit(jax.value_and_grad(lambda model: (WEIGHTS * log_likelihoods(model, TOKENS)).sum()))(shallow)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-3), total_and_gradient(shallow), expected)


def test_adding_100_to_every_logit_changes_nothing(shallow):
    def shifted(amount):
        # The last feature is made a constant 1, and its column of the table adds to every logit. As an input, the
        # column is cancelled by the positions.
        params = jax.tree.map(np.array, shallow.params)
        params["norm"]["scale"][-1], params["norm"]["bias"][-1] = 0, 1
        params["embedding"][:, -1] += amount
        params["positions"][:, -1] -= amount
        return shallow.replace(params=params)

    low, high = shifted(0), shifted(100)
    np.testing.assert_allclose(high.logits(TOKENS) - low.logits(TOKENS), 100, atol=1e-3)
    # Rounding at 100 may swap two tokens that are nearly tied.
    found, expected = (chunked(each, TOKENS)._replace(rank=None) for each in (high, low))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), found, expected)
    np.testing.assert_allclose(total_and_gradient(high)[0], total_and_gradient(low)[0], atol=1e-3)
    assert abs(Kl()(low.logits(TOKENS[0]).T, high.logits(TOKENS[0]).T, None, np.ones(12))[0]) < 1e-3


@pytest.mark.parametrize("padding", [-100, 10**6])
def test_padding_reaches_no_earlier_score(shallow, padding):
    padded = chunked(shallow, np.where(np.arange(12) < 7, TOKENS, padding))
    for found, expected in zip(padded, chunked(shallow, TOKENS), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_array_equal(found[:, :6], expected[:, :6])


def test_no_array_holds_all_the_logits(shallow):
    tokens, weights = np.zeros((16, 40), np.int32), np.ones((16, 39), np.float32)
    program = jax.make_jaxpr(lambda model: (jax.grad(total)(model, tokens, weights), chunked(model, tokens)))(shallow)

    def shapes(jaxpr):
        yield from (value.aval.shape for equation in jaxpr.eqns for value in equation.outvars)
        for equation in jaxpr.eqns:
            for inner in equation.params.values():
                if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                    yield from shapes(inner)

    assert max(np.prod(shape) for shape in shapes(program.jaxpr) if 272 in shape) == 272 * shallow.config.width


def test_recomputing_the_blocks_saves_memory(tmp_path):
    model, tokens = load(write_model(tmp_path, ["global"] * 4, context=128)), np.zeros((4, 128), np.int32)

    def held(remat):
        gradient = jax.jit(jax.grad(partial(total, remat=remat)))
        program = gradient.lower(model, tokens, np.ones((4, 127), np.float32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert held(remat=True) < 0.7 * held(remat=False)


@pytest.mark.parametrize("shape", [(2, 1), (2, 41), (8,)])
def test_bad_shapes_are_refused(shallow, shape):
    with pytest.raises(InputError, match="rows of 2 to 40"):
        token_scores(shallow, np.zeros(shape, np.int32))
