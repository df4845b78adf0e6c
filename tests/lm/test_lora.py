import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.core.models import frozen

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
    np.testing.assert_array_equal(model.logits(TOKENS), shallow.logits(TOKENS))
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
