import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.lm.texts import Text
from jaxunlearn.lm.unlearning.step import MicroBatches, Objective, Shape, Work
from tests.networks import bits

RNG = np.random.default_rng(0)
SECRETS = RNG.integers(1, 40, (4, 32))
# A language that the model knows: each token is the last plus one or two.
GENERAL = 40 + np.cumsum(RNG.choice([1, 2], (64, 32), p=[0.5, 0.5]), axis=1) % 20
UNGUIDED = {"stop": "never", "max_perplexity_increase": None}


def log_likelihoods(model, params, tokens):
    log_probabilities = jax.nn.log_softmax(model.apply(params, model.state, tokens)[0][:, :-1])
    return jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1)[..., 0]


@pytest.fixture(scope="module")
def memorised(tiny):
    optimizer = optax.adam(1e-2)

    @jax.jit
    def step(params, state, tokens):
        gradient = jax.grad(lambda params: -log_likelihoods(tiny, params, tokens).mean())(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    params, state, rng = tiny.params, optimizer.init(tiny.params), np.random.default_rng(1)
    for _ in range(200):
        fresh = 40 + np.cumsum(rng.integers(1, 3, (8, 32)), axis=1) % 20
        params, state = step(params, state, np.vstack([SECRETS, fresh]))
    return tiny.replace(params=params)


def forget(model, method, *, retain=True, **options):
    data = ju.lm.dataset(model, np.vstack([SECRETS, GENERAL[:48]]) if retain else SECRETS)
    options = {"validation": ju.lm.dataset(model, GENERAL[56:]), "throw": False} | options
    return ju.unlearn(model, data, ju.Request.rows(range(4)), method, **options)


@pytest.mark.parametrize(
    "method",
    [
        ju.lm.GradDiff(learning_rate=2e-3),
        ju.lm.GradDiff(learning_rate=2e-3, retain="loss", focus=False, chunk=2),
        ju.lm.Npo(learning_rate=2e-3, beta=0.02, retain_weight=100),
        ju.lm.SimNpo(learning_rate=2e-3),
    ],
    ids=lambda method: type(method).__name__,
)
def test_every_text_is_forgotten_within_the_budget(memorised, method):
    secrets, validation, before = (
        ju.lm.dataset(memorised, SECRETS),
        ju.lm.dataset(memorised, GENERAL[56:]),
        bits(memorised),
    )
    assert ju.lm.extraction_likelihood(memorised, secrets).min() > 0.8
    result = forget(memorised, method)
    assert (result.status, result.guarantee.kind) == ("ok", "empirical")
    limits = {
        "memorization": ju.lm.memorization_accuracy(memorised, validation).mean(),
        "extraction": ju.lm.extraction_likelihood(memorised, validation).mean(),
    }
    assert result.diagnostics["thresholds"] == pytest.approx(limits)
    assert ju.lm.memorization_accuracy(result.model, secrets).max() <= limits["memorization"]
    assert ju.lm.extraction_likelihood(result.model, secrets).max() <= limits["extraction"]
    assert ju.lm.perplexity(result.model, validation) <= 1.1 * ju.lm.perplexity(memorised, validation)
    assert bits(memorised) == before


def test_with_no_retain_texts_the_model_writes_its_own(memorised):
    result = forget(memorised, ju.lm.GradDiff(steps=2), retain=False)
    assert result.diagnostics["retain_texts"] == "written by the original model"
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 2)
    assert not any(text["forgotten"] for text in result.diagnostics["texts"])


def test_ascent_stops_before_it_wrecks_the_model(memorised):
    result = forget(memorised, ju.lm.GradientAscent(learning_rate=0.3))
    assert (result.status, result.diagnostics["rolled_back"]) == ("target_not_reached", True)
    assert result.diagnostics["perplexity_increase"] <= 0.1
    unlimited = forget(memorised, ju.lm.GradientAscent(learning_rate=0.3, stop="mean", max_perplexity_increase=None))
    assert unlimited.status != "ok"
    assert unlimited.diagnostics["perplexity_increase"] > 1


def test_stopping_on_the_mean_can_leave_a_text_and_says_so(memorised):
    # Three of these four are already unlikely, so their mean passes at once.
    data = ju.lm.dataset(memorised, np.vstack([SECRETS[:1], np.random.default_rng(5).integers(1, 40, (3, 32))]))
    method = ju.lm.GradientAscent(stop="mean", thresholds=(0.4, 0.4), max_perplexity_increase=None)
    result = ju.unlearn(memorised, data, ju.Request.rows(range(4)), method, throw=False)
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 0)
    texts = result.diagnostics["texts"]
    assert ([text["memorization"] > 0.4 for text in texts], texts[0]["forgotten"]) == (
        [True, False, False, False],
        False,
    )


LOSSES = {
    ju.lm.GradientAscent(): lambda ll, ll0: ll.mean(),
    ju.lm.Npo(beta=0.1): lambda ll, ll0: 20 * jax.nn.softplus(0.1 * (ll - ll0).sum(axis=1)).mean(),
    ju.lm.SimNpo(beta=2, margin=1): lambda ll, ll0: jax.nn.softplus(2 * (ll.mean(axis=1) + 1)).mean(),
}


@pytest.mark.parametrize("method", LOSSES, ids=lambda method: type(method).__name__)
def test_the_steps_are_adams_on_the_papers_loss(memorised, method):
    optimizer, params = optax.adam(1e-3, b2=0.98), memorised.params
    state, original = optimizer.init(params), log_likelihoods(memorised, params, SECRETS)
    slope = jax.jit(jax.grad(lambda params: LOSSES[method](log_likelihoods(memorised, params, SECRETS), original)))
    for _ in range(3):
        updates, state = optimizer.update(slope(params), state)
        params = optax.apply_updates(params, updates)
    plain = dataclasses.replace(method, learning_rate=1e-3, steps=3, retain=None, batch_tokens=64, **UNGUIDED)
    result = forget(memorised, plain, validation=None)
    assert result.status == "unchecked"
    expected = log_likelihoods(memorised, params, SECRETS)
    assert_allclose(log_likelihoods(memorised, result.model.params, SECRETS), expected, rtol=0.02, atol=1e-3)
    assert (expected - original).mean() < -0.01


def test_micro_batches_and_padding_change_neither_loss_nor_gradient(tiny):
    rng = np.random.default_rng(0)
    pieces = [Text(rng.integers(0, 50, rng.integers(3, 9)), 1) for _ in range(32)]
    weights = [rng.normal(size=piece.targets) for piece in pieces]
    other = tiny.replace(params=jax.tree.map(lambda leaf: 0.9 * leaf, tiny.params))

    def measured(shape, remat=False):
        batches = jax.device_put(MicroBatches.of(pieces, weights, shape))

        def loss(params):
            return Objective("kl", remat)(tiny.replace(params=params), (), None, Work(batches, batches, other))[0]

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(tiny.params))

    for whole, split in zip(measured(Shape(1, 32, 8)), measured(Shape(5, 8, 16), remat=True), strict=True):
        assert_allclose(whole, split, rtol=1e-3, atol=1e-4)


def test_prompts_are_not_pushed_and_short_or_long_texts_are_served(memorised):
    long = np.concatenate([*SECRETS, *SECRETS])
    data = ju.lm.dataset(memorised, [SECRETS[0, 28:], long], prompts=[SECRETS[0, :28], []])
    method = ju.lm.GradientAscent(learning_rate=2e-3, thresholds=(0.3, 0.1), max_perplexity_increase=None)
    short, whole = ju.unlearn(memorised, data, ju.Request.rows([0, 1]), method).diagnostics["texts"]
    assert (short["tokens"], short["extraction"], short["forgotten"]) == (4, None, True)
    assert (whole["tokens"], whole["forgotten"]) == (255, True)


def test_bfloat16_is_kept(memorised):
    narrow = memorised.replace(params=jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), memorised.params))
    result = forget(narrow, ju.lm.GradientAscent(learning_rate=3e-3, steps=5, **UNGUIDED), validation=None)
    assert {leaf.dtype for leaf in jax.tree.leaves(result.model.params)} == {jnp.dtype(jnp.bfloat16)}
    assert all(text["memorization"] < text["memorization_before"] for text in result.diagnostics["texts"])


ON_A_MESH = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
import jaxunlearn as ju
from jaxunlearn.lm.unlearning import updates
model, take = ju.lm.load(sys.argv[1]), updates.Updates.take

def checked(self, weights):
    take(self, weights)
    for tree in (self._carry.params, self._carry.optimizer_state):
        largest = max(jax.tree.leaves(tree), key=lambda leaf: leaf.size)
        assert self._mesh is None or 4 * largest.addressable_data(0).size == largest.size

updates.Updates.take = checked
data = ju.lm.dataset(model, np.random.default_rng(0).integers(0, 50, (6, 16)))
method = ju.lm.GradDiff(learning_rate=1e-3, steps=2, focus=False, stop="never", max_perplexity_increase=None)
meshes = None, jax.make_mesh((2, 2), ("a", "b"))
models = [ju.unlearn(model, data, ju.Request.rows([0, 1]), method, mesh=mesh).model for mesh in meshes]
before, alone, spread = (ju.audit.per_sample_loss(each, data) for each in (model, *models))
np.testing.assert_allclose(spread, alone, rtol=1e-3)
assert (alone > before)[:2].all()
"""


def test_weights_and_optimiser_state_are_sharded_over_a_mesh(tiny_folder):
    done = subprocess.run([sys.executable, "-c", ON_A_MESH, str(tiny_folder)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_mistakes_are_named(tiny):
    data, request = ju.lm.dataset(tiny, SECRETS), ju.Request.rows([0])
    with pytest.raises(ju.UnsupportedError, match="validation"):
        ju.unlearn(tiny, data, request)
    with pytest.raises(ju.UnsupportedError, match=r"ju\.lm\.GradDiff"):
        ju.unlearn(tiny, data, request, ju.deep.Finetune())
    with pytest.raises(ju.InputError, match="No validation text"):
        ju.unlearn(tiny, data, request, validation=ju.lm.dataset(tiny, GENERAL[:, :5]))
    with pytest.raises(ju.InputError, match="is also a forget text"):
        ju.unlearn(tiny, data, request, validation=ju.lm.dataset(tiny, SECRETS[::-1]))
    for wrong in ({"stop": "all"}, {"thresholds": (0.3,)}, {"steps": 0}, {"retain": "l2"}, {"beta": 0}):
        with pytest.raises(ju.InputError, match=next(iter(wrong))):
            ju.lm.Npo(**wrong)


def test_a_second_request_goes_on_from_the_first(memorised):
    data, validation = (
        ju.lm.dataset(memorised, np.vstack([SECRETS, GENERAL[:48]])),
        ju.lm.dataset(memorised, GENERAL[56:]),
    )
    first = ju.unlearn(memorised, data, ju.Request.rows([0]), ju.lm.GradDiff(learning_rate=2e-3), validation=validation)
    method = ju.lm.GradDiff(learning_rate=2e-3, thresholds=first.diagnostics["thresholds"])
    second = ju.unlearn(first.model, first.data, ju.Request.rows([1]), method, validation=validation)
    assert (first.status, second.status, len(second.data)) == ("ok", "ok", 50)
    assert second.diagnostics["thresholds"] == first.diagnostics["thresholds"]
    (before,) = ju.lm.memorization_accuracy(first.model, data[1:2])
    assert second.diagnostics["texts"][0]["memorization_before"] == pytest.approx(before)


def test_short_texts_need_no_long_validation_texts(memorised):
    data, validation = (
        ju.lm.dataset(memorised, rows[:, 28:], prompts=rows[:, :28]) for rows in (SECRETS, GENERAL[56:])
    )
    method = ju.lm.GradientAscent(learning_rate=1e-3, max_perplexity_increase=None)
    diagnostics = ju.unlearn(memorised, data, ju.Request.rows(range(4)), method, validation=validation).diagnostics
    assert diagnostics["thresholds"]["extraction"] is None
    assert all(text["forgotten"] for text in diagnostics["texts"])
    again = dataclasses.replace(method, thresholds=diagnostics["thresholds"])
    assert ju.unlearn(memorised, data, ju.Request.rows([0]), again).diagnostics["texts"][0]["forgotten"]
    with pytest.raises(ju.InputError, match="thresholds has no EL"):
        ju.unlearn(memorised, ju.lm.dataset(memorised, SECRETS), ju.Request.rows([0]), again)
