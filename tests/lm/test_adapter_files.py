import json
import shutil

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from jaxunlearn.core.guarantee import BITWISE, EMPIRICAL
from jaxunlearn.core.history import History, inherited_guarantee, stamped
from jaxunlearn.lm.lora.adding import base_weights, factors_of, merged
from tests.lm import peers
from tests.lm.test_lora import KEY, TOKENS, shares_base, tuned

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FAMILIES = ["gpt2", "gpt-neo", "opt projected, norm last", "llama3", "qwen2", "qwen3", "mistral", "gemma2", "gemma3"]
FAMILIES += ["ministral", "phi3", "gpt-neox"]
OPTIONS = {
    "patterns": {
        "rank_pattern": {"q_proj": 5, r"layers\.1\..*proj": 1},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 9},
    },
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 6}, "lora_dropout": 0.3},
    "regex": {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]},
    "layers": {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
}


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def claiming(model, guarantee=EMPIRICAL, failure=None):
    return stamped(model.replace(history=History(guarantee=guarantee, failure=failure)))


def their_adapter(peft, transformers, folder, **options):
    """PEFT's model, of the base in folder/base, with a random adapter that is saved in folder/in."""
    import torch

    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for name, weight in model.named_parameters():
        weight.data += 0.1 * ("lora_" in name) * torch.randn_like(weight)
    model.save_pretrained(folder / "in")
    return model


@pytest.fixture(scope="module")
def peft(peer):
    return peer("peft")


@pytest.fixture(scope="module")
def adapted(shallow):
    return tuned(shallow)


@pytest.fixture
def folder(adapted, tmp_path):
    ju.lm.save(adapted, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to False")
@pytest.mark.parametrize("variant", FAMILIES)
def test_logits_match_peft_loaded_and_exported(peft, transformers, variant, tiny_folder, tmp_path):
    plain = peers.their_logits(peers.written(transformers, variant, tmp_path / "base", tiny_folder))
    expected = peers.their_logits(their_adapter(peft, transformers, tmp_path))
    assert abs(expected - plain).max() > 0.1
    model = ju.lm.load(tmp_path / "in")
    assert_allclose(model.logits(peers.TOKENS), expected, atol=1e-3, rtol=0)

    # A new adapter of the same shape shares the compiled program.
    new = tuned(ju.lm.load(tmp_path / "base"), rank=3, alpha=5)
    ju.lm.save(new, tmp_path / "out")
    ju.lm.save(new, tmp_path / "merged", merge=True)
    assert load_file(tmp_path / "out" / WEIGHTS).keys() == load_file(tmp_path / "in" / WEIGHTS).keys()
    auto, ours = transformers.AutoModelForCausalLM, new.logits(peers.TOKENS)
    for again in (
        peft.PeftModel.from_pretrained(auto.from_pretrained(tmp_path / "base"), tmp_path / "out"),
        auto.from_pretrained(tmp_path / "merged"),
    ):
        assert_allclose(ours, peers.their_logits(again), atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", OPTIONS)
def test_ranks_scales_and_targets_are_those_of_peft(peft, transformers, options, tiny_folder, tmp_path):
    peers.written(transformers, "smollm2", tmp_path / "base", tiny_folder)
    expected = peers.their_logits(their_adapter(peft, transformers, tmp_path, **OPTIONS[options]), TOKENS)
    model = ju.lm.load(tmp_path / "in")
    assert_allclose(merged(model).logits(TOKENS), expected, atol=1e-3, rtol=0)
    ju.lm.save(model, tmp_path / "out")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_allclose(peers.their_logits(again, TOKENS), expected, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_peft_writes_and_we_cannot_compute_is_refused(peft, transformers, options, named, tiny_folder, tmp_path):
    peers.written(transformers, "llama3", tmp_path / "base", tiny_folder)
    their_adapter(peft, transformers, tmp_path, **options)
    with pytest.raises(ju.UnsupportedError, match=named):
        ju.lm.load(tmp_path / "in")


@pytest.mark.parametrize(
    "entry",
    [
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1], [0, 1]]},
        {"trainable_token_indices": [0]},
        {"target_parameters": ["mlp.experts"]},
        {"alora_invocation_tokens": [1]},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"from_a_later_release": 2},
    ],
)
def test_other_options_are_refused_by_name(folder, entry):
    edit(folder / SETTINGS, **entry)
    with pytest.raises(ju.UnsupportedError, match=next(iter(entry))):
        ju.lm.load(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {"r": 0},
        {"r": 3},
        {"lora_alpha": "4"},
        {"target_modules": "("},
        {"target_modules": ["q_proj"]},
        {"rank_pattern": 1},
    ],
)
def test_settings_that_do_not_describe_the_weights_are_refused(folder, entry):
    edit(folder / SETTINGS, **entry)
    with pytest.raises(ju.StorageError, match=SETTINGS):
        ju.lm.load(folder)


def test_a_pickled_adapter_is_refused(folder):
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(ju.StorageError, match=r"adapter_model\.bin are a pickle"):
        ju.lm.load(folder)


def test_an_adapter_for_another_base_is_refused(folder, shallow, shallow_folder, tiny):
    other = jax.tree.map(np.array, shallow.params)
    other["blocks"][0]["up"]["weight"][3, 3] += 0.1
    with pytest.raises(ju.StorageError, match="another base: this one has other weights"):
        ju.lm.load(folder, base=shallow.replace(params=other))
    assert ju.lm.load(folder, dtype="bfloat16").dtype == "bfloat16"
    (folder / "jaxunlearn_base.json").unlink()  # as PEFT leaves it
    with pytest.raises(ju.StorageError, match=r"lacks .*h\.1.* another base"):
        ju.lm.load(folder, base=tiny)
    arrays = load_file(folder / WEIGHTS)
    save_file({name: value[:, :16].copy() for name, value in arrays.items()}, folder / WEIGHTS)
    with pytest.raises(ju.StorageError, match=r"shape \(2, 16\).* another base"):
        ju.lm.load(folder, base=shallow_folder)


def test_a_base_that_has_moved_is_given(folder, adapted, shallow, shallow_folder, tmp_path):
    edit(folder / SETTINGS, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(ju.StorageError, match="pass base="):
        ju.lm.load(folder)
    assert shares_base(ju.lm.load(folder, base=shallow), shallow)
    model = ju.lm.load(folder, base=shallow_folder)
    assert_array_equal(model.logits(TOKENS), adapted.logits(TOKENS))
    ju.lm.save(model, tmp_path / "again")
    assert json.loads((tmp_path / "again" / SETTINGS).read_text())["base_model_name_or_path"] == str(shallow_folder)
    with pytest.raises(ju.InputError, match="has no base"):
        ju.lm.load(shallow_folder, base=shallow)


def test_an_adapter_and_its_base_are_found_by_name(folder, adapted, shallow_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    edit(folder / SETTINGS, base_model_name_or_path="some/base", revision="first")
    for name, source, branch in (("adapter", folder, "main"), ("base", shallow_folder, "first")):
        shutil.copytree(source, (root := tmp_path / "hub" / f"models--some--{name}") / "snapshots" / ("a" * 40))
        for part in ("refs", f".no_exist/{'a' * 40}"):
            (root / part).mkdir(parents=True)
        (root / "refs" / branch).write_text("a" * 40)
        (root / ".no_exist" / ("a" * 40) / "jaxunlearn.json").touch()
    model = ju.lm.load("some/adapter")
    assert_array_equal(model.logits(TOKENS), adapted.logits(TOKENS))
    ju.lm.save(model, tmp_path / "again")
    settings = json.loads((tmp_path / "again" / SETTINGS).read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("some/base", "first")


def test_the_template_beside_an_adapter_is_used(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert {"chat_template.jinja", "tokenizer.json"} <= dict(ju.lm.load(folder).tokenizer.files).keys()


def test_a_template_in_the_settings_beside_an_adapter_comes_before_the_file_of_its_base(chat_folder, tmp_path):
    ju.lm.save(tuned(ju.lm.load(chat_folder)), tmp_path)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    edit(tmp_path / "tokenizer_config.json", chat_template="{% for m in messages %}>{{ m.content }}{% endfor %}")
    model = ju.lm.load(tmp_path)
    data = ju.lm.dataset(model, [[{"role": "assistant", "content": "a"}]])
    assert model.tokenizer.decode(data.read()["tokens"][0]) == ">a"


@pytest.mark.parametrize(("variant", "named"), [("gpt2", None), ("qwen2", "GPT2Tokenizer")])
def test_transformers_opens_the_same_tokenizer_beside_an_adapter(transformers, variant, named, tiny_folder, tmp_path):
    """There it has no config.json to choose the class by."""
    peers.written(transformers, variant, tmp_path / "base", tiny_folder)
    (tmp_path / "base" / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named} if named else {}))
    edit(tmp_path / "base" / "tokenizer.json", normalizer={"type": "Lowercase"})
    model = ju.lm.with_lora(ju.lm.load(tmp_path / "base"), rank=1, key=KEY)
    ju.lm.save(model, tmp_path / "out")
    text = "The cafe\u0301 is on the left"
    for folder in ("base", "out"):
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)(text).input_ids
        assert theirs == model.tokenizer.encode(text) == ju.lm.load(tmp_path / folder).tokenizer.encode(text)


def test_an_adapter_that_may_hide_what_its_base_knows_is_saved_merged(adapted, tmp_path):
    def is_alone(model, **options):
        ju.lm.save(model, folder := tmp_path / str(len(list(tmp_path.iterdir()))), **options)
        assert (folder / SETTINGS).exists() != (folder / "config.json").exists()
        loaded = ju.lm.load(folder)
        assert loaded.guarantee == model.guarantee
        assert_allclose(loaded.logits(TOKENS), model.logits(TOKENS), atol=1e-5)
        return (folder / SETTINGS).exists()

    hiding = claiming(adapted)
    assert is_alone(adapted)
    assert is_alone(claiming(adapted, BITWISE))
    assert is_alone(hiding, merge=False)
    assert not is_alone(hiding)
    assert not is_alone(hiding.replace(params=jax.tree.map(lambda leaf: leaf / 2, hiding.params)))
    assert not is_alone(claiming(adapted, None, "utility_lost"))


def test_an_adapter_whose_base_is_only_in_memory_is_saved_merged(shallow, tmp_path):
    model = tuned(shallow.replace(params=optax.tree.scale(1.1, shallow.params)))
    with pytest.raises(ju.InputError, match="no one could load"):
        ju.lm.save(model, tmp_path, merge=False)
    ju.lm.save(model, tmp_path)
    assert_allclose(ju.lm.load(tmp_path).logits(TOKENS), model.logits(TOKENS), atol=1e-5)


def test_merging_into_bfloat16_keeps_a_change_that_it_would_round_away(shallow_folder, tmp_path):
    model = claiming(tuned(ju.lm.load(shallow_folder, dtype="bfloat16"), spread=1e-3))
    ju.lm.save(model, tmp_path)
    loaded, (a, b, scale) = ju.lm.load(tmp_path), factors_of(model)["blocks", 0, "up"]
    before, after = (np.float64(base_weights(each)["blocks"][0]["up"]["weight"]) for each in (model, loaded))
    assert_allclose(after - before, scale * b @ a, atol=3e-8)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    assert loaded.guarantee == EMPIRICAL
    assert ju.lm.load(tmp_path, dtype="bfloat16").guarantee is None


@pytest.mark.parametrize("changed", ["model.safetensors", WEIGHTS, SETTINGS])
def test_a_saved_guarantee_lapses_when_the_weights_change(adapted, changed, tmp_path):
    ju.lm.save(claiming(adapted, BITWISE), tmp_path, merge=changed == "model.safetensors")
    assert ju.lm.load(tmp_path).guarantee == BITWISE
    if changed == SETTINGS:
        edit(tmp_path / SETTINGS, lora_alpha=1)
    else:
        arrays = load_file(tmp_path / changed)
        save_file(arrays | {max(arrays): np.nextafter(arrays[max(arrays)], np.float32(9))}, tmp_path / changed)
    loaded = ju.lm.load(tmp_path)
    assert (loaded.guarantee, inherited_guarantee(loaded)) == (None, EMPIRICAL)


def test_a_guarantee_that_the_first_release_wrote_holds(shallow_folder, tmp_path):
    folder = shutil.copytree(shallow_folder, tmp_path / "old")
    (folder / "jaxunlearn.json").write_text('{"guarantee": {"kind": "empirical"}, "failure": null}')
    assert ju.lm.load(folder).guarantee == EMPIRICAL


def test_a_new_adapter_keeps_a_guarantee_and_revives_none(shallow):
    model = claiming(shallow)
    lapsed = model.replace(params=optax.tree.scale(1.1, model.params))
    assert [ju.lm.with_lora(each, rank=1, key=KEY).guarantee for each in (model, lapsed)] == [EMPIRICAL, None]
