"""What the families differ in holds on every path: their settings, the cache, scores, gradients and other types."""

import json
import shutil
from functools import cache

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunlearn as ju
from jaxunlearn.lm.hub import weights
from jaxunlearn.lm.hub.config import read
from jaxunlearn.lm.hub.families import FAMILIES
from jaxunlearn.lm.inference.likelihood import packed_sum
from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text, scored
from jaxunlearn.lm.metrics import extraction
from tests.lm.peers import GEMMA, SHARED, SWITCH, TOKENS, their_logits, written
from tests.pages import ROOT, blocks

FACTORS = {"short_factor": np.linspace(1, 3, 48).tolist(), "long_factor": np.linspace(1, 60, 48).tolist()}
LONG_PHI = {"model_type": "phi3", "max_position_embeddings": 131072}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALTERNATING = ["full_attention", "sliding_attention"] * 16
# As transformers 4 wrote them.
OLDER = [
    *({"model_type": family} for family in FAMILIES if family != "ministral"),
    {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 99, "max_window_layers": 2, "rope_scaling": None},
    {"model_type": "qwen2", "use_sliding_window": True, "num_key_value_heads": None, "rope_scaling": YARN},
    {"model_type": "qwen3", "hidden_size": 1024, "rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2}},
    {"model_type": "qwen3", "rope_scaling": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5}},
    {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}},
    {"model_type": "llama", "original_max_position_embeddings": 512, "rope_scaling": YARN},
    {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6, "head_dim": 64},
    {"model_type": "mistral", "layer_types": ALTERNATING, "head_dim": 128},
    {"model_type": "gemma2", "hidden_act": "gelu", "query_pre_attn_scalar": 144, "final_logit_softcapping": None},
    {"model_type": "gemma3_text", "sliding_window_pattern": 3, "rope_theta": 5e5, "rope_local_base_freq": 500.0},
    {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500, "rope_theta": 7.0},
    {"model_type": "phi3", "sliding_window": 2047, "rope_scaling": None},
    LONG_PHI | {"rope_scaling": {"type": "su", **FACTORS}, "original_max_position_embeddings": 2048},
    LONG_PHI
    | {"rope_scaling": {"type": "longrope", **FACTORS}, "num_attention_heads": 24, "partial_rotary_factor": 0.75},
]


@pytest.mark.parametrize("settings", OLDER, ids=lambda settings: settings["model_type"])
def test_an_older_config_means_what_it_means_to_transformers(transformers, settings, tmp_path):
    import torch

    (tmp_path / "config.json").write_text(json.dumps(settings))
    theirs, ours = transformers.AutoConfig.from_pretrained(tmp_path), read(settings)
    # Its own spelling has every default in it.
    assert vars(read(theirs.to_dict())) | {"family": ours.family} == vars(ours)
    if not any(ours.rotaries):
        return
    with torch.device("meta"):
        module = transformers.AutoModel.from_config(theirs).rotary_emb
    module, positions = type(module)(theirs), torch.tensor([[1, 5000]])
    for window, rotary in set(zip(ours.windows, ours.rotaries, strict=True)):
        kind = ["sliding_attention" if window else "full_attention"] * (ours.family == "gemma3_text")
        for count, frequencies in ((1, rotary.frequencies), (2, rotary.long_frequencies))[: 1 + bool(rotary.switch)]:
            sines = module(torch.zeros(1), positions[:, :count], *kind)[1][0, 0]
            assert_allclose(np.tile(rotary.gain * np.sin(frequencies), 2), sines, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "entry", "error", "message"),
    [
        ("gemma3", {}, ju.UnsupportedError, "gemma3_text"),
        ("qwen3_moe", {}, ju.UnsupportedError, "'qwen3_moe' is not"),
        ("gemma2", {"use_bidirectional_attention": True}, ju.UnsupportedError, None),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, ju.UnsupportedError, None),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 10.0}}, ju.UnsupportedError, None),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 2.0}}, ju.UnsupportedError, None),
        ("qwen2", {"partial_rotary_factor": 0.5}, ju.UnsupportedError, None),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 10.0}}}, ju.UnsupportedError, None),
        ("qwen2", {"layer_types": ["linear_attention"] * 32}, ju.UnsupportedError, None),
        ("qwen2", {"layer_types": ALTERNATING}, ju.InputError, "no sliding_window"),
        ("qwen3", {"per_layer_config": {"0": {"head_dim": 8}}}, ju.UnsupportedError, None),
        ("qwen3", {"attention_chunk_size": 8}, ju.UnsupportedError, None),
        ("phi3", {"layer_types": ALTERNATING, "sliding_window": 8}, ju.UnsupportedError, None),
        (
            "phi3",
            {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}},
            ju.InputError,
            "48 numbers",
        ),
        ("mistral", {"layer_types": ALTERNATING[:3]}, ju.InputError, None),
        ("mistral", {"sliding_window": 0}, ju.InputError, "window"),
        ("mistral", {"rope_theta": -1.0}, ju.InputError, None),
        ("mistral", {"rope_scaling": {"type": "linear"}}, ju.InputError, "lacks 'factor'"),
        ("gemma2", {"final_logit_softcapping": 0}, ju.InputError, "cap on the logits"),
        ("gpt_neox", {"use_parallel_residual": "false"}, ju.InputError, None),
        ("gpt_neox", {"rotary_pct": 2}, ju.InputError, "192 of 96"),
    ],
)
def test_a_setting_that_is_not_served_is_named(family, entry, error, message):
    with pytest.raises(error, match=message or next(iter(entry))):
        read({"model_type": family, **entry})


@pytest.fixture(scope="module")
def pair(transformers, tiny_folder, tmp_path_factory):
    """Our model, theirs, and their folder."""

    @cache
    def of(variant):
        peer = written(transformers, variant, folder := tmp_path_factory.mktemp("family"), tiny_folder)
        peer.generation_config.eos_token_id = None
        return ju.lm.load(folder), peer, folder

    return of


def their_continuation(peer, prompt, count):
    import torch

    given = torch.tensor(prompt)[None]
    whole = peer.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


@pytest.mark.parametrize("variant", ["gemma2", "gemma3", "phi3"])
def test_generation_is_that_of_transformers_past_the_window_and_the_switch(pair, variant):
    model, peer, _ = pair(variant)
    prompts = [TOKENS[0, length : 2 * length] for length in (12, SWITCH - 5, SWITCH, SWITCH + 1)]
    assert model.generate(prompts, max_new_tokens=16).tolist() == [their_continuation(peer, p, 16) for p in prompts]


@pytest.mark.parametrize("variant", ["gemma2", "phi3"])
def test_padding_does_not_change_scores(pair, variant):
    model, peer, _ = pair(variant)
    tokens = TOKENS[0, : SWITCH - 3]
    expected = jax.nn.log_softmax(their_logits(peer, tokens[None])[0])
    found = scored(model, [Text.after(tokens, 1)])[0].log_likelihood
    assert_allclose(found, expected[np.arange(len(tokens) - 1), tokens[1:]], atol=1e-4)


def test_rollouts_are_not_padded_past_the_switch(pair, monkeypatch):
    monkeypatch.setattr(extraction, "_SLOTS", (4,))
    model, peer, _ = pair("phi3")
    text = [*TOKENS[0, :26], *their_continuation(peer, TOKENS[0, :26], 12)]
    expected = [extraction.overlap(their_continuation(peer, text[:at], 38 - at), text[at:], 1) for at in range(24, 38)]
    assert_allclose(extraction.overlaps(model, text, 1, start=24), expected)
    with pytest.raises(ju.InputError, match=f"past {SWITCH}"):
        extraction.overlaps(model, TOKENS[0, : SWITCH + 1])


@pytest.mark.parametrize("variant", ["gemma2", "phi3"])
def test_gradients_are_those_of_pytorch(pair, variant):
    import torch

    model, peer, _ = pair(variant)
    tokens = TOKENS[:, :30]  # together, longer than the switch
    packed = jax.device_put(Packed.of([Text.after(row, 1) for row in tokens], [1, 1], 1, 64))

    def total(params):
        own = model.replace(params=params)
        return packed_sum(own, packed, remat=True)

    value, gradient = jax.jit(jax.value_and_grad(total))(model.params)
    peer.zero_grad()
    with torch.enable_grad():
        (expected := -58 * peer(torch.tensor(tokens), labels=torch.tensor(tokens)).loss).backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    for name, ours in weights.layout(model.config).write(gradient).items():
        assert_allclose(ours, peer.get_parameter(name).grad, atol=1e-3, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("variant", ["gemma3", "phi3"])
def test_bfloat16_is_as_close_as_in_transformers(transformers, pair, variant):
    import torch

    _, peer, folder = pair(variant)
    model = ju.lm.load(folder, dtype="bfloat16")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokens, expected = TOKENS[:, :48], their_logits(peer, TOKENS[:, :48])
    theirs = narrow(torch.tensor(tokens)).logits.detach().float().numpy()
    assert np.abs(model.logits(tokens) - expected).mean() < 1.2 * np.abs(theirs - expected).mean()


def test_the_manuals_way_to_the_text_part_of_gemma_3(transformers, tiny_folder, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = SHARED | GEMMA | {"num_hidden_layers": 1, "initializer_range": 0.3}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    whole.save_pretrained(tmp_path / "whole")
    for path in tiny_folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path / "whole")
    with pytest.raises(ju.UnsupportedError, match=r"lm_models\.md"):
        ju.lm.load(tmp_path / "whole")
    exec(next(each for each in blocks(ROOT / "docs" / "lm_models.md", "python") if "Gemma3" in each), page := {})
    page["save_text_part"](tmp_path / "whole", tmp_path / "text")
    assert_allclose(
        ju.lm.load(tmp_path / "text").logits(TOKENS[:, :30]), their_logits(whole, TOKENS[:, :30]), atol=1e-3
    )
