import json
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxunlearn.core.errors import InputError
from jaxunlearn.lm.files import load, save
from jaxunlearn.nets.attention import causal

SHARED = {"vocab_size": 272, "max_position_embeddings": 320, "hidden_size": 32, "num_attention_heads": 4}
SHARED |= {"num_hidden_layers": 2, "bos_token_id": 271, "eos_token_id": 271}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2 scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 256}),
    "opt": ("opt", {"ffn_dim": 48}),
    "opt projected, norm last": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "smollm2": ("llama", {**LLAMA, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e5}}),
    "llama linear": ("llama", {**LLAMA, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": (
        "llama",
        {**LLAMA, "head_dim": 16, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 64}},
    ),
}
TOKENS = np.random.default_rng(0).integers(2, 272, (2, 300))


def their_logits(peer):
    import torch

    with torch.no_grad():
        return peer.eval()(torch.tensor(TOKENS)).logits.numpy()


def written(transformers, variant, folder, tiny_folder):
    import torch

    family, settings = VARIANTS[variant]
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHARED, **settings)
    )
    # The initial biases are zero and the scores flat, which would hide most mistakes.
    for weight in peer.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    peer.save_pretrained(folder, max_shard_size="40KB")
    for path in tiny_folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    return peer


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


def test_the_old_spelling_of_rope_is_the_same_model(transformers, tiny_folder, tmp_path):
    written(transformers, "llama3", tmp_path, tiny_folder)
    new, settings = load(tmp_path).config, json.loads((tmp_path / "config.json").read_text())
    rope = settings.pop("rope_parameters")
    settings |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": settings.pop("dtype")}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert load(tmp_path).config == new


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
