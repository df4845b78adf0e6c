import io
import json
import os
import shutil
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError
from jaxunlearn.core.guarantee import EMPIRICAL
from jaxunlearn.core.history import History, stamped
from jaxunlearn.hub.download import located
from jaxunlearn.hub.weights import Deferred
from jaxunlearn.lm.files import load, save

EMBEDDING = "transformer.wte.weight"
TEXT = "the naïve cat<|endoftext|> sat 🙂\n"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a.params, b.params)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_round_trip_keeps_the_bits_and_the_guarantee(folder, tmp_path, dtype):
    edit(folder / "config.json", torch_dtype="float16", auto_map={"AutoConfig": "own.Config"})
    rewrite(folder, lambda values: {name: value.astype(np.float16) for name, value in values.items()})
    model = load(folder, dtype=dtype)
    nudged = jax.tree.map(lambda leaf: np.asarray(leaf) + np.array(1e-6, leaf.dtype), model.params)
    model = stamped(model.replace(params=nudged, history=History(guarantee=EMPIRICAL)))
    save(model, tmp_path / "new" / "out")
    again = load(tmp_path / "new" / "out", dtype=dtype)
    assert_same(again, model)
    assert (again.guarantee, again.tokenizer) == (EMPIRICAL, model.tokenizer)
    settings = json.loads((tmp_path / "new" / "out" / "config.json").read_text())
    assert settings["dtype"] == settings["torch_dtype"] == dtype
    assert "auto_map" not in settings


def test_bare_names_old_buffers_and_a_stored_tied_head_load(tiny, folder):
    def older(values):
        extras = {"h.0.attn.attention.bias": np.ones(3, np.uint8), "lm_head.weight": values[EMBEDDING].copy()}
        return {name.removeprefix("transformer."): value for name, value in values.items()} | extras

    rewrite(folder, older)
    assert_same(load(folder), tiny)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: {name: values[name] for name in values if name != EMBEDDING}, "lacks the weights.*wte"),
        (lambda values: values | {"score.weight": np.ones(2)}, "unexpected weights.*score"),
        (lambda values: values | {EMBEDDING: values[EMBEDDING][:5]}, r"shape \(5, 32\)"),
        (lambda values: values | {"lm_head.weight": values[EMBEDDING] + 1}, "tie_word_embeddings"),
    ],
)
def test_wrong_weights_are_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(StorageError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not implemented"),
        ({"activation_function": "mish"}, "'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        (
            {"model_type": "llama", "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 8}
            | {"rope_scaling": {"type": "proportional"}},
            "'proportional'",
        ),
    ],
)
def test_unsupported_models_are_named(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors", "jaxunlearn.json"])
def test_a_damaged_file_is_a_clear_error(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(StorageError, match="Restore"):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "jaxunlearn.json"])
def test_a_deeply_nested_or_huge_file_is_refused(folder, name):
    (folder / name).write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(StorageError, match="limit of 100 levels"):
        load(folder)
    os.truncate(folder / name, 2**27 + 1)
    with pytest.raises(StorageError, match="over the limit of 134,217,728"):
        load(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_positions": 64, "n_layer": 10**12},
        {"attention_types": [[["global", "local"], 10**12]]},
        {"model_type": "llama", "num_attention_heads": 4, "num_hidden_layers": 2, "head_dim": 10**6},
        {"vocab_size": 10**30},
        {"window_size": 10**30},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_sizes_in_the_config_are_limited(folder, changes):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match="over the limit"):
        load(folder)


def test_more_layers_than_arrays_are_refused_before_they_are_built(folder):
    edit(folder / "config.json", num_layers=100, attention_types=[[["global"], 100]])
    with pytest.raises(StorageError, match="100 layers, but the checkpoint has only 30 arrays"):
        load(folder)


def test_a_header_that_claims_more_weights_than_there_are_is_refused(folder):
    header = json.dumps({EMBEDDING: {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}).encode()
    for length in (len(header), 10**12):
        (folder / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header + bytes(64))
        with pytest.raises(StorageError, match="cannot be read"):
            load(folder)


def test_a_backslash_in_the_folders_name_is_only_a_character(tiny, tmp_path):
    save(tiny, target := tmp_path / "a\\b")
    assert all(path.parent == target for path in tmp_path.rglob("*") if path.is_file())
    assert_same(load(target), tiny)


def test_a_pickle_is_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StorageError, match="pickle"):
        load(folder)


def test_a_failed_download_and_a_missing_folder(tmp_path):
    with pytest.raises(StorageError, match=r"'some/model'.*no route"):
        load("some/model")
    with pytest.raises(StorageError, match=r"is not a folder\. Pass"):
        load(tmp_path / "absent")


def test_a_cached_model_draws_no_bar_and_a_long_download_does(tiny_folder, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def download(name, allow_patterns, tqdm_class):
        with tqdm_class(total=2, desc="Fetching", file=screen) as bar:
            bar.update()
            bar.set_description("Still fetching")
        return tiny_folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for seconds, screen, is_drawn in ((1e6, Terminal(), False), (0, io.StringIO(), False), (0, Terminal(), True)):
        monkeypatch.setattr("jaxunlearn.hub.download._QUIET_SECONDS", seconds)
        located("some/model", None, [], lambda _: [])
        assert bool(screen.getvalue()) == is_drawn


def test_a_name_fetches_only_what_is_read(tiny, tiny_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, allow_patterns, **_: asked.extend(allow_patterns) or tiny_folder,
    )
    assert_same(load("some/model"), tiny)
    assert "model.safetensors" in asked
    assert not any(name.endswith(".bin") or ("*" in name and not name.endswith(".jinja")) for name in asked)


def test_a_missing_extra_gives_the_command(tiny_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match=r"pip install.*\[lm\]"):
        load(tiny_folder)


def test_save_refuses_the_source_and_the_cache(folder, tmp_path, monkeypatch):
    model = load(folder)
    (tmp_path / "link").symlink_to(folder)
    for target in (folder, tmp_path / "link", folder / "config.json"):
        with pytest.raises(StorageError, match="new or empty folder"):
            save(model, target)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(StorageError, match="cache"):
        save(model, tmp_path / "hub" / "new")


def test_a_failed_save_leaves_nothing(tiny, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Deferred, "__array__", full)
        with pytest.raises(StorageError, match="No space"):
            save(tiny, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    save(tiny, tmp_path)
    assert_same(load(tmp_path), tiny)


def test_what_a_killed_save_left_is_erased_by_the_next(tiny, tmp_path):
    (draft := tmp_path / ".jaxunlearn-staging-killed" / "files").mkdir(parents=True)
    (draft / "model.safetensors").touch()
    save(tiny, tmp_path)
    assert_same(load(tmp_path), tiny)
    assert not draft.parent.exists()


def test_the_core_save_points_to_ours(tiny, tmp_path):
    with pytest.raises(StorageError, match=r"ju\.lm\.save"):
        ju.save(tiny, tmp_path / "out")


def test_other_weight_types_are_refused(tiny_folder):
    with pytest.raises(InputError, match="bfloat16"):
        load(tiny_folder, dtype="float16")


def test_text_survives_the_tokenizer_whatever_limit_was_stored(folder):
    limit = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=limit)
    tokenizer = load(folder).tokenizer
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert (tokenizer.prefix, tokenizer.eos_id, tokenizer.encode(" the")) == ((), 271, [258])


def test_a_template_gives_the_prefix(tiny, folder):
    end, text = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [271], "tokens": ["<|endoftext|>"]}}
    pair = [end, text, {"Sequence": {"id": "B", "type_id": 1}}]
    template = {"type": "TemplateProcessing", "single": [end, text, end], "pair": pair, "special_tokens": special}
    edit(folder / "tokenizer.json", post_processor=template)
    tokenizer = load(folder).tokenizer
    assert (tokenizer.prefix, tokenizer.encode(TEXT)) == ((271,), tiny.tokenizer.encode(TEXT))


def test_the_older_tokenizer_files_give_the_same_ids(tiny, folder):
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (folder / "merges.txt").write_bytes("\n".join(["#version: 0.2", *map(" ".join, bpe["merges"])]).encode())
    edit(folder / "tokenizer_config.json", add_bos_token=True)
    tokenizer = load(folder).tokenizer
    assert (tokenizer.prefix, tokenizer.encode(TEXT)) == ((271,), tiny.tokenizer.encode(TEXT))


def test_a_failure_is_saved_and_no_later_request_is_ok(tiny, tmp_path):
    failed = stamped(tiny.replace(history=History(guarantee=EMPIRICAL, failure="target_not_reached")))
    edited = failed.replace(params=jax.tree.map(lambda leaf: 1.01 * leaf, failed.params))
    data, validation = (ju.lm.dataset(tiny, [text]) for text in ("Ada lives", "The rain fell"))
    method = ju.lm.GradientAscent()
    # With no failure behind it, the request returns. The model never knew the text, so there is nothing to show gone.
    assert ju.unlearn(tiny, data, ju.Request.rows([0]), method, validation=validation).status == "unchecked"
    for name, model in (("failed", failed), ("edited", edited)):
        save(model, tmp_path / name)
        with pytest.raises(ju.ForgettingError, match="earlier request"):
            ju.unlearn(load(tmp_path / name), data, ju.Request.rows([0]), method, validation=validation)
    edit(tmp_path / "failed" / "jaxunlearn.json", failure="ok")
    with pytest.raises(StorageError, match="failure"):
        load(tmp_path / "failed")


def test_float8_weights_are_named(folder):
    header = json.dumps({EMBEDDING: {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(UnsupportedError, match=r"wte\.weight is stored as float8"):
        load(folder)


@pytest.fixture
def cached(tiny_folder, tmp_path, monkeypatch):
    """Two revisions of "some/model" in an offline cache, of which "first" has another window."""
    monkeypatch.undo()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "models--some--model"
    (root / "refs").mkdir(parents=True)
    for name, commit in (("first", "a" * 40), ("main", "b" * 40)):
        (root / "refs" / name).write_text(commit)
        shutil.copytree(tiny_folder, root / "snapshots" / commit)
    edit(root / "snapshots" / ("a" * 40) / "config.json", window_size=7)
    return root / "snapshots" / ("b" * 40)


def test_a_revision_is_chosen(cached):
    windows = [load("some/model", revision=each).config.windows[1] for each in (None, "first", "a" * 40)]
    assert windows == [16, 7, 7]
    with pytest.raises(InputError, match="no revision 'first'"):
        load(cached, revision="first")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_partly_cached_model_is_named_as_such(cached, name):
    (cached / name).unlink()
    with pytest.raises(StorageError, match=f"only partly in the Hugging Face cache, which lacks {name}"):
        load("some/model")


def test_a_broken_link_is_not_taken_for_an_absent_file(folder):
    (folder / "generation_config.json").symlink_to("../blobs/gone")
    with pytest.raises(StorageError, match=r"generation_config\.json.*links"):
        load(folder)
