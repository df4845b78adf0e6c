import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.unlearning import aims, measurement
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.pace import Pace
from jaxunlearn.lm.unlearning.retain import sampled_texts
from jaxunlearn.lm.unlearning.spans.watch import Watch
from jaxunlearn.lm.unlearning.trainer import Trainer
from tests.lm.training import log_likelihoods, log_probabilities, shared_programs, trained  # noqa: F401
from tests.networks import bits

RNG = np.random.default_rng(0)
# Each has tokens of its own, so that pushing one does not teach another.
SECRETS = RNG.integers(1, 10, (4, 32)) + 10 * np.arange(4)[:, None]
# A language that the model knows: each token is the last plus one or two.
GENERAL = 40 + np.cumsum(RNG.choice([1, 2], (64, 32), p=[0.5, 0.5]), axis=1) % 20
UNGUIDED = {"stop": "never", "max_perplexity_increase": None}
THRESHOLDS = 0.5, 0.05
SGD = optax.sgd(0.01, momentum=0.5)

shared = pytest.mark.usefixtures("shared_programs")


@pytest.fixture(scope="module")
def memorised(shallow):
    fresh = 40 + np.cumsum(np.random.default_rng(1).integers(1, 3, (60, 8, 32)), axis=2) % 20
    return trained(shallow, ([*SECRETS, *rows] for rows in fresh), np.linspace(1e-2, 3e-3, len(fresh)))


@pytest.fixture(scope="module")
def limits(memorised):
    validation = ju.lm.dataset(memorised, GENERAL[56:])
    assert ju.lm.extraction_likelihood(memorised, ju.lm.dataset(memorised, SECRETS)).min() > 0.8
    return {
        "memorization": ju.lm.memorization_accuracy(memorised, validation).mean(),
        "extraction": ju.lm.extraction_likelihood(memorised, validation).mean(),
    }


def forget(model, method, *, retain=True, **options):
    data = ju.lm.dataset(model, np.vstack([SECRETS, GENERAL[:48]]) if retain else SECRETS)
    options = {"validation": ju.lm.dataset(model, GENERAL[56:]), "throw": False} | options
    return ju.unlearn(model, data, ju.Request.rows(range(4)), method, **options)


def is_gone(result):
    """A push in one direction may overshoot, which is no failure but is not "ok"."""
    return result.status == "ok" or (result.status == "unchecked" and "an observer" in result.diagnostics["note"])


@pytest.mark.parametrize(
    "method",
    [
        ju.lm.GradDiff(learning_rate=3e-3),
        ju.lm.GradDiff(learning_rate=3e-3, focus=False, chunk=2),
        ju.lm.Npo(learning_rate=3e-3, beta=0.02, retain_weight=100),
        ju.lm.SimNpo(learning_rate=3e-3),
        *(kind(learning_rate=3e-3) for kind in (ju.lm.Dpo, ju.lm.Wga, ju.lm.SatImp, ju.lm.CeU, ju.lm.Pdu)),
        ju.lm.JensUn(learning_rate=3e-3),
    ],
    ids=lambda method: type(method).__name__,
)
@shared
def test_every_text_is_forgotten_within_the_budget(memorised, limits, method):
    secrets, validation = (ju.lm.dataset(memorised, rows) for rows in (SECRETS, GENERAL[56:]))
    before = bits(memorised)
    # The first measures the thresholds for itself.
    result = forget(memorised, dataclasses.replace(method, steps=60, thresholds=None if method.focus else limits))
    assert is_gone(result)
    assert result.guarantee.kind == "empirical"
    assert result.diagnostics["thresholds"] == pytest.approx(limits)
    assert ju.lm.memorization_accuracy(result.model, secrets).max() <= limits["memorization"]
    assert ju.lm.extraction_likelihood(result.model, secrets).max() <= limits["extraction"]
    assert ju.lm.perplexity(result.model, validation) <= 1.1 * ju.lm.perplexity(memorised, validation)
    assert bits(memorised) == before


@pytest.mark.parametrize("pulling_steps", [aims._PULLING_STEPS, 0])
@shared
def test_the_search_brings_back_a_span_that_has_overshot(memorised, limits, monkeypatch, pulling_steps):
    monkeypatch.setattr(aims, "_PULLING_STEPS", pulling_steps)
    result = forget(memorised, ju.lm.GradDiff(learning_rate=3e-3, thresholds=limits))
    assert (is_gone(result), result.status == "ok") == (True, bool(pulling_steps))


@shared
def test_a_negative_weight_teaches_whatever_the_method(memorised):
    (text,) = texts_of(memorised, ju.lm.dataset(memorised, SECRETS[:1, ::-1]))
    found = []
    for kind in (ju.lm.GradDiff, ju.lm.Wga):
        trainer = Trainer(kind(learning_rate=1e-3, retain_weight=1), memorised, [text], [text], ju.Context())
        trainer.push([], [Weighted(text, np.ones(31))])
        found.append(float(log_likelihoods(trainer.model, text.tokens[None]).sum()))
    assert found[1] == pytest.approx(found[0], rel=1e-3)
    assert found[1] > log_likelihoods(memorised, text.tokens[None]).sum() + 1


@pytest.mark.parametrize(
    ("settings", "fastest", "slowest", "loosest"),
    [
        ({}, 100, 0.1, 1e-3),
        ({"max_perplexity_increase": None}, 100, 0.1, 1),
        ({"learning_rate": 1e-3}, 1, 0.1, 1),
        ({"optimizer": SGD}, 1, 1, 1),
        ({"stop": "mean"}, 1, 1, 1),
    ],
)
def test_the_pace_keeps_to_what_the_user_set(settings, fastest, slowest, loosest):
    pace, certain = Pace(ju.lm.GradDiff(**settings)), np.zeros(3, np.float32)
    for _ in range(200):
        pace.follow(certain, certain, distance=5.0)
    assert (pace.scale, pace.hold) == (fastest, loosest)
    for _ in range(20):
        pace.follow(certain, certain - 5, distance=0.0)
        pace.ease()
    assert (pace.scale, pace.hold) == (slowest, 1)


@shared
def test_a_search_that_goes_on_after_a_pass_falls_back_on_it(memorised, limits, monkeypatch):
    def doubting(watch, model, examine=Watch.examine):
        return [each._replace(variants=watch.passages[:1]) for each in examine(watch, model)]

    def learn_from(self, findings):
        # As if the later updates had brought the texts back.
        monkeypatch.setattr(Trainer, "model", memorised)

    monkeypatch.setattr(Watch, "examine", doubting)
    monkeypatch.setattr(aims.Aims, "learn_from", learn_from)
    result = forget(memorised, ju.lm.GradDiff(learning_rate=3e-3, steps=60, thresholds=limits))
    assert (result.status, result.diagnostics["rolled_back"]) == ("unchecked", True)
    assert ju.lm.memorization_accuracy(result.model, ju.lm.dataset(memorised, SECRETS)).max() <= limits["memorization"]


@pytest.mark.parametrize(
    "method", [ju.lm.Undial(learning_rate=3e-3), ju.lm.Rmu(learning_rate=2e-2)], ids=["Undial", "Rmu"]
)
@shared
def test_a_slow_method_gets_part_of_the_way_and_says_so(memorised, limits, method):
    result = forget(memorised, dataclasses.replace(method, steps=24, thresholds=limits))
    highest = ju.lm.memorization_accuracy(result.model, ju.lm.dataset(memorised, SECRETS)).max()
    assert limits["memorization"] < highest < 0.9
    assert result.status == "target_not_reached"


@shared
def test_an_adapter_is_searched_on_and_its_base_is_shared(memorised, limits):
    model = ju.lm.with_lora(memorised, rank=8, key=jax.random.key(0))
    result = forget(model, ju.lm.Wga(learning_rate=1e-2, steps=60, thresholds=limits))
    assert is_gone(result)
    assert ju.lm.memorization_accuracy(result.model, ju.lm.dataset(model, SECRETS)).max() <= limits["memorization"]
    assert result.model.state["base"].value["embedding"] is memorised.params["embedding"]


@shared
def test_with_no_retain_texts_the_model_writes_its_own(memorised):
    result = forget(memorised, ju.lm.GradDiff(steps=2, thresholds=THRESHOLDS), retain=False)
    assert result.diagnostics["retain_texts"] == "written by the original model"
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 2)
    assert not any(text["forgotten"] for text in result.diagnostics["texts"])


@shared
def test_ascent_stops_before_it_wrecks_the_model(memorised):
    result = forget(memorised, ju.lm.GradientAscent(learning_rate=0.3, thresholds=THRESHOLDS))
    assert (result.status, result.diagnostics["rolled_back"]) == ("target_not_reached", True)
    assert result.diagnostics["perplexity_increase"] <= 0.1
    unlimited = forget(memorised, dataclasses.replace(result.method, stop="mean", max_perplexity_increase=None))
    assert unlimited.status != "ok"
    assert unlimited.diagnostics["perplexity_increase"] > 1


@shared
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


# Three forget texts and five retain texts, by the tokens that are scored. The second has a prompt.
MIXED = np.vstack([SECRETS[:3], GENERAL[:5]])
STARTS, ENDS = np.array([1, 9, 1, 1, 1, 1, 1, 1]), np.array([32, 30, 12, 32, 20, 7, 32, 25])
SCORED = (STARTS[:, None] <= np.arange(1, 32)) & (np.arange(1, 32) < ENDS[:, None])


def mixed(model):
    texts = [row[start:end] for row, start, end in zip(MIXED, STARTS, ENDS, strict=True)]
    return ju.lm.dataset(model, texts, prompts=[row[:start] for row, start in zip(MIXED, STARTS, strict=True)])


def papers_losses(model, original):
    now, before = (log_likelihoods(each, MIXED) for each in (model, original))
    log_p, log_q = (log_probabilities(each, MIXED) for each in (model, original))
    kl, own = (jnp.exp(log_q) * (log_q - log_p)).sum(-1)[3:].mean(where=SCORED[3:]), SCORED[:3]
    return {
        "GradientAscent": now[:3].mean(where=own),
        "GradDiff": now[:3].mean(where=own) - 3 * now[3:].mean(where=SCORED[3:]),
        "Npo": -20 * jax.nn.log_sigmoid(-0.1 * (now - before)[:3].sum(1, where=own)).mean() + 3 * kl,
        "SimNpo": -4 * jax.nn.log_sigmoid(-0.5 * now[:3].mean(1, where=own) - 0.5 * 2).mean() + 3 * kl,
    }


@jax.jit
def papers_gradient(model, original, chosen):
    return jax.vjp(lambda own: papers_losses(own, original), model)[1](chosen)[0].params


def flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


@pytest.mark.parametrize(
    "method",
    [
        ju.lm.GradientAscent(learning_rate=1e-3),
        ju.lm.GradDiff(optimizer=SGD, retain="loss", focus=False, remat=True),
        ju.lm.Npo(optimizer=SGD, beta=0.1),
        ju.lm.SimNpo(optimizer=SGD, beta=0.5, margin=2),
    ],
    ids=lambda method: type(method).__name__,
)
@shared
def test_the_steps_are_the_optimisers_on_the_papers_loss(shallow, method):
    optimizer, params = method.optimizer or optax.adam(1e-3, b2=0.98), shallow.params
    chosen = {name: float(name == type(method).__name__) for name in ("GradientAscent", "GradDiff", "Npo", "SimNpo")}
    weights, unflatten = ravel_pytree(params)
    state = optimizer.init(weights)
    for _ in range(3):
        gradient = papers_gradient(shallow.replace(params=unflatten(weights)), shallow, chosen)
        update, state = optimizer.update(flat(gradient), state)
        weights += update
    method = dataclasses.replace(method, steps=3, retain_weight=3, **UNGUIDED)
    result = ju.unlearn(shallow, mixed(shallow), ju.Request.rows(range(3)), method)
    assert result.status == "unchecked"
    assert np.linalg.norm(flat(result.model.params) - weights) < 2e-4 * np.linalg.norm(weights - flat(params))


@shared
def test_focus_pushes_only_what_is_predicted_or_given_away(memorised, monkeypatch):
    pushed = []
    monkeypatch.setattr(Trainer, "step", lambda _, texts, **__: pushed.append(texts))
    # The first half of the first text is known, and the second text is not known at all.
    texts = np.vstack([np.hstack([SECRETS[0, :16], np.arange(100, 116)]), np.arange(200, 232)])
    method = ju.lm.GradientAscent(focus=True, steps=1, thresholds=(0.3, 0.3), max_perplexity_increase=None)
    ju.unlearn(memorised, ju.lm.dataset(memorised, texts), ju.Request.rows([0, 1]), method, throw=False)
    ((text, weights, _),) = pushed[0]
    assert (text.tokens == texts[0]).all()
    assert (weights[1:15].all(), weights[15:].any(), weights.sum()) == (True, False, pytest.approx(1))


@pytest.mark.parametrize(("max_steps", "taken"), [(None, 6), (1, 1), (4, 4), (9, 6)])
@shared
def test_max_steps_bounds_the_updates_of_all_chunks(memorised, max_steps, taken):
    method = ju.lm.SimNpo(steps=3, chunk=2, max_steps=max_steps, thresholds=THRESHOLDS)
    result = forget(memorised, method)
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", taken)


@pytest.mark.parametrize("settings", [{"learning_rate": 1e-3}, {"optimizer": SGD}], ids=["Adam", "SGD"])
@shared
def test_a_repair_starts_without_momentum(shallow, settings):
    texts = texts_of(shallow, mixed(shallow))
    trainer = Trainer(ju.lm.Npo(retain_weight=1e-12, **settings), shallow, texts[:1], texts[3:], ju.Context())
    trainer.step([Weighted(texts[0], np.ones(31))])
    before = flat(trainer.model.params)
    trainer.reset_momentum()
    trainer.step([])
    assert np.abs(flat(trainer.model.params) - before).max() < 1e-3 * np.abs(before - flat(shallow.params)).max()


@shared
def test_over_the_budget_only_the_retain_term_works(memorised, monkeypatch):
    calls, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, own, **_: calls.append(bool(own)) or step(self, own))
    monkeypatch.setattr(Trainer, "reset_momentum", lambda _: calls.append("reset"))
    monkeypatch.setattr(measurement.Measurement, "rise", 0.2)
    result = forget(memorised, ju.lm.GradDiff(steps=4, thresholds=THRESHOLDS))
    assert (calls, result.diagnostics["rolled_back"]) == ([True, True, "reset", False, False], True)


@shared
@pytest.mark.parametrize("thresholds", [(0.1, 0.6), (0.9, 0.4)], ids=["MA", "EL"])
def test_a_text_above_one_threshold_alone_is_pushed_and_fails(memorised, monkeypatch, thresholds):
    monkeypatch.setattr(measurement, "extraction_of", lambda *_, **__: 0.5)
    data, validation = (ju.lm.dataset(memorised, rows) for rows in (GENERAL[:48], GENERAL[56:]))
    method = ju.lm.GradDiff(learning_rate=1e-9, steps=1, thresholds=thresholds)
    result = ju.unlearn(memorised, data, ju.Request.rows([0]), method, validation=validation, throw=False)
    assert result.diagnostics["texts"][0]["span_bits"] < 2.8
    assert (result.status, result.diagnostics["steps"]) == ("target_not_reached", 1)


def test_a_sampled_retain_text_that_repeats_a_forget_text_is_left_out(shallow, monkeypatch):
    samples = np.tile(GENERAL[:2], (16, 1))
    samples[1::2, 5:15] = SECRETS[0, 8:18]
    monkeypatch.setattr(type(shallow), "generate", lambda *_, **__: samples)
    kept = sampled_texts(shallow, texts_of(shallow, ju.lm.dataset(shallow, SECRETS)), n=10, seed=0)
    assert [text.tokens[1:].tolist() for text in kept] == [GENERAL[0].tolist()] * 16
    samples[:] = samples[1]
    with pytest.raises(ju.UnsupportedError, match="Add retain texts"):
        forget(shallow, ju.lm.SpanEdit(max_perplexity_increase=None), retain=False, validation=None)
    assert forget(shallow, ju.lm.SpanEdit(max_perplexity_increase=None), validation=None).status == "unchecked"


def test_prompts_are_not_pushed_and_short_or_long_texts_are_served(memorised):
    long = np.concatenate(SECRETS[:2])
    data = ju.lm.dataset(memorised, [SECRETS[0, 28:], long], prompts=[SECRETS[0, :28], []])
    method = ju.lm.GradientAscent(
        learning_rate=3e-3, thresholds=(0.3, 0.1), n=20, max_perplexity_increase=None, batch_tokens=80
    )
    short, whole = ju.unlearn(memorised, data, ju.Request.rows([0, 1]), method).diagnostics["texts"]
    assert (short["tokens"], short["extraction"], short["forgotten"] is False) == (4, None, False)
    assert (whole["tokens"], whole["forgotten"] is False) == (63, False)


def test_bfloat16_is_kept(memorised):
    narrow = memorised.replace(params=jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), memorised.params))
    result = forget(narrow, ju.lm.GradientAscent(learning_rate=3e-3, steps=5, **UNGUIDED), validation=None)
    assert {leaf.dtype for leaf in jax.tree.leaves(result.model.params)} == {jnp.dtype(jnp.bfloat16)}
    assert all(text["memorization"] < text["memorization_before"] for text in result.diagnostics["texts"])


ON_A_MESH = """
import sys, jax, numpy as np, optax
jax.config.update("jax_num_cpu_devices", 4)
import jaxunlearn as ju
from jaxunlearn.lm.transformer.sharding import shardings
from jaxunlearn.lm.unlearning.trainer import Trainer
model, step, tokens = ju.lm.load(sys.argv[1]), Trainer.step, np.load(sys.argv[2])

def checked(self, texts, **options):
    step(self, texts, **options)
    for tree in (self._carry.params, self._carry.optimizer_state[0].trace):
        assert tree["embedding"].addressable_data(0).shape == (68, 32)

Trainer.step = checked
split = jax.device_put(model, shardings(model, jax.sharding.Mesh(jax.devices(), ("a",))))
assert split.params["embedding"].addressable_data(0).shape == (68, 32)
assert split.params["norm"]["scale"].is_fully_replicated
method = ju.lm.Npo(optimizer=optax.sgd(0.01, momentum=0.5), steps=2, stop="never", max_perplexity_increase=None)
mesh = jax.make_mesh((2, 2), ("a", "b"))
result = ju.unlearn(model, ju.lm.dataset(model, tokens), ju.Request.rows([0, 1]), method, mesh=mesh)
np.savez(sys.argv[3], split.generate(tokens[:1, :8]), *jax.tree.leaves(result.model.params))
"""


@shared
def test_a_mesh_shards_the_weights_and_the_optimiser_and_changes_no_result(shallow, shallow_folder, tmp_path):
    np.save(tokens := tmp_path / "tokens.npy", MIXED)
    command = [sys.executable, "-c", ON_A_MESH, shallow_folder, tokens, tmp_path / "out.npz"]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, timeout=300)
    with np.load(tmp_path / "out.npz") as found:
        generated, *weights = found.values()
    method = ju.lm.Npo(optimizer=SGD, steps=2, **UNGUIDED)
    alone = ju.unlearn(shallow, ju.lm.dataset(shallow, MIXED), ju.Request.rows([0, 1]), method).model
    assert_allclose(flat(weights), flat(alone.params), atol=1e-4)
    assert (shallow.predict(np.hstack([MIXED[:1, :8], generated]))[:, 7:-1] == generated).all()


def test_mistakes_are_named(shallow):
    data, request = ju.lm.dataset(shallow, SECRETS), ju.Request.rows([0])
    with pytest.raises(ju.UnsupportedError, match="validation"):
        ju.unlearn(shallow, data, request)
    with pytest.raises(ju.UnsupportedError, match=r"ju\.lm\.GradDiff"):
        ju.unlearn(shallow, data, request, ju.deep.Finetune())
    with pytest.raises(ju.InputError, match="No validation text"):
        ju.unlearn(shallow, data, request, ju.lm.GradDiff(), validation=ju.lm.dataset(shallow, GENERAL[:, :5]))
    with pytest.raises(ju.InputError, match="is also a forget text"):
        ju.unlearn(shallow, data, request, validation=ju.lm.dataset(shallow, SECRETS[::-1]))
    for wrong in ({"stop": "all"}, {"thresholds": (0.3,)}, {"steps": 0}, {"retain": "l2"}, {"beta": 0}):
        with pytest.raises(ju.InputError, match=next(iter(wrong))):
            ju.lm.Npo(**wrong)
    for wrong in ({"max_steps": 0}, {"optimizer": optax.adam}, {"learning_rate": 0.1, "optimizer": SGD}):
        with pytest.raises(ju.InputError, match=next(iter(wrong))):
            ju.lm.Npo(**wrong)


@shared
def test_a_second_request_goes_on_from_the_first(memorised, limits):
    data, validation = (ju.lm.dataset(memorised, rows) for rows in (np.vstack([SECRETS, GENERAL[:48]]), GENERAL[56:]))
    method = ju.lm.GradDiff(learning_rate=3e-3, thresholds=limits)
    first = ju.unlearn(memorised, data, ju.Request.rows([0]), method, validation=validation)
    method = ju.lm.GradDiff(learning_rate=3e-3, thresholds=first.diagnostics["thresholds"])
    second = ju.unlearn(first.model, first.data, ju.Request.rows([1]), method, validation=validation)
    assert (is_gone(first), is_gone(second), len(second.data)) == (True, True, 50)
    assert second.diagnostics["perplexity_requests"] == 2
    assert second.diagnostics["thresholds"] == first.diagnostics["thresholds"]
    (before,) = ju.lm.memorization_accuracy(first.model, data[1:2])
    assert second.diagnostics["texts"][0]["memorization_before"] == pytest.approx(before)


@shared
def test_a_request_keeps_the_structure_and_its_guarantee_is_for_its_own_weights(shallow, tmp_path):
    def request(model):
        return ju.unlearn(model, mixed(model), ju.Request.rows([0]), ju.lm.GradDiff(steps=1, **UNGUIDED))

    after = request(shallow).model
    assert jax.tree.structure(after) == jax.tree.structure(shallow)
    edited = jax.jit(lambda *models: jax.tree.map(lambda a, b: (a + b) / 2, *models))(after, shallow)
    ju.lm.save(edited, tmp_path)
    assert (after.guarantee.kind, edited.guarantee, ju.lm.load(tmp_path).guarantee) == ("empirical", None, None)
    assert request(edited).guarantee.kind == "empirical"


@shared
def test_short_texts_need_no_long_validation_texts(memorised):
    data, validation = (
        ju.lm.dataset(memorised, rows[:, 28:], prompts=rows[:, :28]) for rows in (SECRETS, GENERAL[56:])
    )
    method = ju.lm.GradientAscent(learning_rate=1e-3, max_perplexity_increase=1e9)
    diagnostics = ju.unlearn(memorised, data, ju.Request.rows(range(4)), method, validation=validation).diagnostics
    assert diagnostics["thresholds"]["extraction"] is None
    assert all(text["forgotten"] is not False for text in diagnostics["texts"])
    again = dataclasses.replace(method, thresholds=diagnostics["thresholds"], max_perplexity_increase=None)
    text = ju.unlearn(memorised, data, ju.Request.rows([0]), again).diagnostics["texts"][0]
    assert text["memorization"] <= diagnostics["thresholds"]["memorization"] < text["memorization_before"]
    with pytest.raises(ju.InputError, match="thresholds has no EL"):
        ju.unlearn(memorised, ju.lm.dataset(memorised, SECRETS), ju.Request.rows([0]), again)
