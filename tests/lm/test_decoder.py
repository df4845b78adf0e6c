from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.files import load, save
from jaxunlearn.nets.attention import causal
from tests.lm.peers import TOKENS, VARIANTS, their_logits, written


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_loaded_and_exported(transformers, variant, tiny_folder, tmp_path):
    peer = written(transformers, variant, tmp_path / "in", tiny_folder)
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    model = load(tmp_path / "in")
    np.testing.assert_allclose(model.logits(TOKENS), their_logits(peer), atol=1e-3, rtol=0)

    changed = model.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, model.params))
    save(changed, tmp_path / "out")
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(changed.logits(TOKENS), their_logits(again), atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["gpt-neo", "opt projected, norm last", "llama3"])
def test_the_cache_gives_the_tokens_of_a_whole_pass(transformers, variant, tiny_folder, tmp_path):
    written(transformers, variant, tmp_path, tiny_folder)
    model = load(tmp_path)
    new = model.generate(TOKENS[:, :250], max_new_tokens=50)
    np.testing.assert_array_equal(model.predict(np.hstack([TOKENS[:, :250], new]))[:, 249:-1], new)


def test_the_gradient_of_attention_is_that_of_jax():
    queries, keys, values, slopes = np.random.default_rng(0).normal(size=(4, 2, 9, 3, 4)).astype(np.float32)

    def ours(queries, keys, values):
        return causal(queries[:, :, :, None], keys, values, window=4)[0][:, :, :, 0]

    def gradient(attend):
        return jax.jit(lambda: jax.vjp(attend, queries, keys, values)[1](slopes))()

    theirs = partial(jax.nn.dot_product_attention, scale=1.0, is_causal=True, local_window_size=(3, 0))
    np.testing.assert_allclose(gradient(ours), gradient(theirs), atol=1e-5)


def test_bfloat16_weights_give_close_float32_logits(tiny, tiny_folder):
    narrow = load(tiny_folder, dtype="bfloat16")
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow.params)} == {jnp.dtype("bfloat16")}
    logits = narrow.logits(TOKENS[:, :40])
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, tiny.logits(TOKENS[:, :40]), atol=0.05)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 272]], "272 are outside"),
        ([-1], "-1 are outside"),
        (np.array([2**32 + 1]), "outside"),
        ([0] * 65, "context of 64"),
        ([[0.5]], "integers"),
        ([[1, 2], [3]], "integers"),
        (np.zeros((1, 0), int), "at least one"),
        ("text", "tokenizer.encode"),
    ],
)
def test_bad_tokens_are_refused(tiny, tokens, message):
    with pytest.raises(InputError, match=message):
        tiny.logits(tokens)


def test_two_loads_share_a_compiled_program(tiny, tiny_folder):
    traces = []

    @jax.jit
    def logits(model, tokens):
        traces.append(1)
        return model.logits(tokens)

    expected = jax.jit(lambda module: module(TOKENS[:1, :8])[0])(tiny.to_nnx())
    for model in (tiny, load(tiny_folder)):
        np.testing.assert_allclose(logits(model, TOKENS[0, :8]), expected, atol=1e-5)
    assert len(traces) == 1
