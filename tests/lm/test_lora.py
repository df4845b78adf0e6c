from functools import partial

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from jaxunlearn.core.data import batches
from jaxunlearn.core.models import frozen
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.inference.likelihood import packed_sum
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import factors_of, merged
from jaxunlearn.lm.transformer import decoder, trimmed
from jaxunlearn.lm.transformer.rolled import can_roll
from jaxunlearn.lm.unlearning import step, trainer
from jaxunlearn.lm.unlearning.edit.basis import Bases
from jaxunlearn.lm.unlearning.edit.layers import Edited
from jaxunlearn.lm.unlearning.micro_batches import Shape, packed
from jaxunlearn.lm.unlearning.outputs import Outputs

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, 272, (3, 12), dtype=np.int32)
STEPS = ju.lm.GradDiff(stop="never", max_perplexity_increase=None, steps=2, focus=False, learning_rate=1e-2)


def tuned(model, spread=0.1, **settings):
    """With an adapter that is far from zero."""
    model, rng = ju.lm.with_lora(model, **{"rank": 2, "key": KEY} | settings), np.random.default_rng(0)
    return model.replace(params=jax.tree.map(lambda leaf: np.float32(rng.normal(0, spread, leaf.shape)), model.params))


def shares_base(model, base):
    return list(map(id, jax.tree.leaves(frozen.parts(model.state)))) == list(map(id, jax.tree.leaves(base.params)))


@pytest.fixture(scope="module")
def adapted(shallow):
    return tuned(shallow)


@pytest.fixture(scope="module")
def unlearned(adapted):
    return ju.unlearn(adapted, ju.lm.dataset(adapted, TOKENS), ju.Request.rows([0]), STEPS).model


def test_a_new_adapter_changes_nothing_and_shares_its_base(shallow):
    model = ju.lm.with_lora(shallow, rank=2, key=KEY)
    # The compiler fuses the two programs differently.
    np.testing.assert_allclose(model.logits(TOKENS), shallow.logits(TOKENS), rtol=0, atol=2e-6)
    assert not any(np.any(factors[1]) for factors in factors_of(model).values())
    assert shares_base(model, shallow)
    assert sum(leaf.size for leaf in jax.tree.leaves(model.params)) == 2 * (4 * (32 + 32) + 2 * (32 + 128))


def test_an_adapter_acts_as_its_product_added_to_the_weights(shallow, adapted):
    params = jax.tree.map(np.array, shallow.params)
    for name, pair in adapted.params["blocks"][0].items():
        params["blocks"][0][name]["weight"] += 2 * pair["lora_B"] @ pair["lora_A"]
    summed, data = shallow.replace(params=params), ju.lm.dataset(shallow, TOKENS)
    assert abs(summed.logits(TOKENS) - shallow.logits(TOKENS)).max() > 0.1
    assert_allclose(adapted.logits(TOKENS), summed.logits(TOKENS), atol=1e-5)
    assert_allclose(ju.lm.perplexity(adapted, data), ju.lm.perplexity(summed, data), rtol=1e-5)
    assert adapted.generate("The", max_new_tokens=8) == summed.generate("The", max_new_tokens=8)
    assert_allclose(*(ju.lm.extraction_likelihood(each, data, n=1) for each in (adapted, summed)))


def test_a_request_moves_the_adapter_alone(shallow, adapted, unlearned):
    forget = ju.lm.dataset(adapted, TOKENS[:1])
    assert ju.lm.perplexity(unlearned, forget) > 1.1 * ju.lm.perplexity(adapted, forget)
    assert shares_base(unlearned, shallow)


def test_an_adapter_stays_merged_after_a_request_whatever_follows(shallow, adapted, unlearned, tmp_path):
    ju.lm.save(unlearned, tmp_path / "alone", merge=False)
    reopened, data = ju.lm.load(tmp_path / "alone", base=shallow), ju.lm.dataset(shallow, TOKENS[1:])
    for name, start in {"tuned": adapted, "unlearned": unlearned, "reopened": reopened}.items():
        ju.lm.save(start.trained_on(data), tmp_path / name)  # as ju.train leaves it
        assert (tmp_path / name / "adapter_config.json").exists() == (name == "tuned")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With enough blocks of one kind to run as a loop."""
    return tuned(ju.lm.load(write_model(tmp_path_factory.mktemp("deep"), ["local"] * 3, context=32)))


@pytest.mark.parametrize("targets", [None, ["q_proj"]])
def test_an_edit_keeps_the_blocks_alike_and_ends_up_in_the_adapter(tmp_path, targets):
    def weights(model):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(merged(model).params)])

    base, rng = ju.lm.load(write_model(tmp_path, ["local"] * 4, context=32)), np.random.default_rng(0)
    edited = Edited.of(model := tuned(base, targets=targets))
    working, trainable = edited.working({block: rng.normal(size=(4, 128)).astype("f") for block in edited.changes})
    for each in (edited.model, working):
        assert can_roll(list(each.decoder().blocks)[1:])
        assert_allclose(weights(each), weights(model), atol=1e-6)
    leaves, structure = jax.tree.flatten(working.params)
    moved = [leaf + 0.1 * flag for leaf, flag in zip(leaves, trainable, strict=True)]
    working = working.replace(params=jax.tree.unflatten(structure, moved))
    returned = edited.returned(edited.after(working).model)
    assert (sum(trainable), shares_base(returned, base)) == (3, True)
    assert_allclose(weights(returned), weights(working), atol=1e-5)
    assert_allclose(weights(Edited.of(returned).model), weights(working), atol=1e-5)


def test_blocks_in_a_loop_write_what_the_merged_ones_do(deep):
    assert "scan[" in str(jax.make_jaxpr(type(deep).logits)(deep, TOKENS))
    np.testing.assert_array_equal(*(each.generate(TOKENS, max_new_tokens=9) for each in (deep, merged(deep))))


@pytest.mark.parametrize("remat", [False, True])
def test_blocks_in_a_loop_have_the_unrolled_gradient_and_keep_no_copy_of_the_base(deep, remat, monkeypatch):
    batch = jax.device_put(Packed.of([(row, np.arange(12) > 0) for row in TOKENS[:2]], [1.0, -2.0], rows=1, length=24))

    def traced():
        loss = jax.value_and_grad(lambda own, model: packed_sum(model.replace(params=own), batch, remat=remat))
        return jax.jit(loss).trace(deep.params, deep)

    looped = traced()
    assert "f32[3,24,32]" in str(looped.jaxpr)
    assert "f32[3,128,32]" not in str(looped.jaxpr)
    monkeypatch.setattr(decoder, "can_roll", lambda blocks: False)
    found, expected = (each.lower().compile()(deep.params, deep) for each in (looped, traced()))
    assert optax.tree.norm(optax.tree.sub(found[1], expected[1])) < 1e-5 * optax.tree.norm(expected[1])
    assert_allclose(found[0], expected[0], rtol=1e-5)


def test_an_adapter_that_is_stacked_by_block_takes_the_same_steps(deep, monkeypatch):
    texts = texts_of(deep, ju.lm.dataset(deep, TOKENS))

    def trained(leaves):
        own = trainer.Trainer(ju.lm.GradDiff(learning_rate=1e-2), deep, texts[:1], texts[1:], ju.Context())
        assert len(jax.tree.leaves(own._carry.params)) == leaves
        for after in (own.reset_optimizer, own.reset_momentum, own.snapshot):
            own.push([trainer.Pushed(texts[0], np.ones(11, bool))])
            last = after()
        own.push([trainer.Pushed(texts[0], np.ones(11, bool))])
        assert jax.tree.structure(last) == jax.tree.structure(deep)
        return optax.tree.sub(last.params, deep.params)

    found = trained(12)
    monkeypatch.setattr(trainer, "can_stack", lambda model: False)
    expected = trained(36)
    assert optax.tree.norm(optax.tree.sub(found, expected)) < 1e-3 * optax.tree.norm(expected)


def test_an_edit_reads_the_inputs_of_blocks_that_would_run_as_a_loop(deep, monkeypatch):
    texts, found = [Text.after(row, start) for row, start in zip(TOKENS, (1, 4, 9), strict=True)], []
    for model in (deep, merged(deep)):
        (bases := Bases(outputs := Outputs(model, Shape(3, 12, 8)))).avoid(texts)
        found.append([keys for keys, *_ in bases._moments])
        monkeypatch.setattr(outputs, "_read", None)  # the features came with the keys
        assert_allclose(outputs.features(texts), Outputs(deep, outputs.shape).features(texts), atol=1e-4)
    assert np.shape(found[0]) == (3, 33, 128)
    assert_allclose(*found, atol=1e-4)


def test_reading_goes_on_from_the_stream_after_some_blocks(deep):
    tokens = packed([Text.after(row, 1) for row in TOKENS], shape := Shape(1, 24, 8))[0]
    batch, after = batches.take((tokens[:-1], Outputs(deep, shape).streams(tokens, 2)), 1)
    # The ids are no longer read.
    found = jax.jit(step.features, static_argnums=2)(deep, (0 * batch[0], *batch[1:]), None, after=after)
    assert_allclose(found, jax.jit(step.features, static_argnums=2)(deep, batch, None), atol=1e-5)


@pytest.mark.parametrize(("remat", "dtype", "error"), [(False, "float32", 1e-5), (True, "bfloat16", 0.03)])
def test_skipping_the_padding_changes_neither_features_nor_gradient(shallow_folder, monkeypatch, remat, dtype, error):
    monkeypatch.setattr(trimmed, "_LEAST_WEIGHTS", 4 * 32 * 32)
    model = tuned(ju.lm.load(shallow_folder, dtype=dtype))

    @partial(jax.jit, static_argnums=0)
    def read(frozen, tokens, slopes):
        own = partial(step.features, tokens=tokens, depth=None, remat=remat, frozen=frozen)
        found, pull = jax.vjp(lambda params: own(model.replace(params=params)), model.params)
        return found, pull(slopes)

    for lengths, count in (([6], 5), ([7], 6), ([11, 3], 12), ([11, 7], 16)):
        texts = [Text.after(row[:length], 1) for row, length in zip(TOKENS, lengths, strict=False)]
        tokens = batches.take(packed(texts, Shape(2, 10, 8))[0][:-1], 0)
        slopes = np.float32(np.random.default_rng(0).normal(size=(20, 32)) * (np.arange(20) < count)[:, None])
        (found, gradient), (whole, expected) = (read(frozen, tokens, slopes) for frozen in (True, False))
        assert_allclose(found[:count], whole[:count], atol=3 * error)
        assert optax.tree.norm(optax.tree.sub(gradient, expected)) < error * optax.tree.norm(expected)
        assert (abs(found[-1] - whole[-1]).max() > 0.1) == (count <= 15)


def test_a_given_optimiser_sees_each_factor_by_itself(deep):
    seen, texts = [], texts_of(deep, ju.lm.dataset(deep, TOKENS))
    optimizer = optax.GradientTransformation(
        lambda own: seen.append(jax.tree.map(np.shape, own)), optax.identity().update
    )
    trainer.Trainer(ju.lm.GradientAscent(optimizer=optimizer), deep, texts, [], ju.Context())
    assert seen == [jax.tree.map(np.shape, deep.params)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": 10**9}, "rank"),
        ({"alpha": float("nan")}, "alpha"),
        ({"key": 0}, "jax.random.key"),
        ({"targets": "q_proj"}, "list of names"),
        ({"targets": ["q_proj", "lm_head"]}, "called 'lm_head'. Use .*'c_fc'"),
    ],
)
def test_bad_settings_are_refused(shallow, settings, message):
    with pytest.raises(ju.InputError, match=message):
        ju.lm.with_lora(shallow, **{"rank": 2, "key": KEY} | settings)


def test_a_second_adapter_is_refused(adapted):
    with pytest.raises(ju.UnsupportedError, match="already has an adapter"):
        ju.lm.with_lora(adapted, rank=2, key=KEY)


def test_a_deep_adapter_goes_on_from_a_stream_in_a_loop(deep, monkeypatch):
    def read(model, stream):
        return model.decoder().read(TOKENS, after=stream)[0]

    monkeypatch.setattr(decoder, "_FEW_BLOCKS", 2)
    stream = decoder.Stream(jax.jit(lambda own: own.decoder().read(TOKENS, depth=0)[0].reshape(36, -1))(deep), 0)
    assert "scan[" in str(jax.make_jaxpr(read)(deep, stream))
    assert_allclose(jax.jit(read)(deep, stream), jax.jit(read)(merged(deep), None), atol=1e-4)
