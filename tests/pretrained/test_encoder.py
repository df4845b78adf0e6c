import json
import pickle
import shutil
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from benchmarks.random_encoder import WIDTH, WORDS
from jaxunlearn.pretrained.encoder import Encoder
from tests.pretrained.tiny_text import edit, write_sentence_files

rng = np.random.default_rng(0)
TEXTS = [" ".join(rng.choice(WORDS[:9], count)) for count in rng.integers(0, 30, 600)]
QUERY = "encoder.layer.0.attention.self.query.weight"


@pytest.fixture
def folder(text_folder, tmp_path):
    return shutil.copytree(text_folder, tmp_path / "model")


@pytest.fixture(scope="module")
def features(text_encoder):
    return text_encoder.embed(TEXTS)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_a_rows_bits_do_not_depend_on_the_other_rows(text_encoder, features):
    assert (features.shape, features.dtype) == ((600, WIDTH), np.float32)
    assert len(np.unique(features, axis=0)) > 500
    for count in (1, 2, 7, 100, 600):
        chosen = np.random.default_rng(count).permutation(600)[:count]
        np.testing.assert_array_equal(text_encoder.embed([TEXTS[at] for at in chosen]), features[chosen])
    assert text_encoder.embed([]).shape == text_encoder.embed(ju.Dataset(TEXTS)[:0]).shape == (0, WIDTH)


def test_the_callers_settings_change_no_bits(text_encoder, features):
    with jax.default_matmul_precision("bfloat16"), jax.enable_x64(True), jax.set_mesh(jax.make_mesh((1,), ("a",))):
        np.testing.assert_array_equal(text_encoder.embed(TEXTS[:9]), features[:9])


ON_A_MESH = """
import json, sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 3)
import jaxunlearn as ju
from jaxunlearn.pretrained import embedding
encoder, texts, used = ju.pretrained.load(sys.argv[1]), json.load(sys.stdin), set()
alone, program = encoder.embed(texts), embedding._program(encoder.backbone.abstract[0])
embedding._program = lambda _: lambda *inputs: used.update((found := program(*inputs)).devices()) or found
np.testing.assert_array_equal(encoder.embed(texts, mesh=jax.make_mesh((3,), ("a",))), alone)
assert used == set(jax.devices()) and "torch" not in sys.modules
"""


def test_a_mesh_uses_every_device_and_changes_no_bits(text_folder):
    texts = json.dumps([text for text in TEXTS if text.count(" ") > 20])
    subprocess.run([sys.executable, "-c", ON_A_MESH, text_folder], input=texts, text=True, check=True)


def test_a_source_is_read_in_pieces_with_progress(text_encoder, features, monkeypatch, capsys):
    read, ahead, prepared = [], [], text_encoder.backbone.prepared

    class Source:
        def __len__(self):
            return len(TEXTS)

        def __getitem__(self, row):
            read.append(row)
            return TEXTS[row]

    monkeypatch.setattr(text_encoder.backbone, "CHUNK", 10)
    monkeypatch.setattr(
        text_encoder.backbone, "prepared", lambda row: ahead.append(len(read) - len(ahead)) or prepared(row)
    )
    np.testing.assert_array_equal(text_encoder.embed(Source(), progress=True), features)
    assert max(ahead) < 150
    assert "Embedding" in capsys.readouterr().err


def test_only_the_start_of_a_huge_text_is_tokenised(text_encoder, monkeypatch):
    lengths, encoded = [], text_encoder.backbone._encoded
    monkeypatch.setattr(text_encoder.backbone, "_encoded", lambda text: lengths.append(len(text)) or encoded(text))
    huge, short = text_encoder.embed(["my card " * 10**6, "my card " * 11])
    np.testing.assert_array_equal(huge, short)
    assert sum(lengths) < 5000


def test_an_export_and_a_pickle_need_no_folder(folder):
    encoder = ju.pretrained.load(folder, pooling="cls", max_tokens=np.int64(8))
    shutil.rmtree(folder)
    settings, arrays = encoder.export()
    for copy in (Encoder.restore(json.loads(json.dumps(settings)), arrays), pickle.loads(pickle.dumps(encoder))):
        np.testing.assert_array_equal(copy.embed(TEXTS[:9]), encoder.embed(TEXTS[:9]))
    with pytest.raises(ju.StorageError, match=r"lacks 'file\.0'"):
        Encoder.restore(settings, {})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a", None], "ids 1.*missing"),
        (["a", float("nan")], "ids 1.*missing"),
        (["\ud800"], "surrogate"),
        ([b"bytes"], r"Row 0 \(id 0\) is of type bytes, but this encoder takes texts"),
        (np.zeros((2, 3)), "takes texts"),
        ({"a": np.zeros(2)}, "one text or image a row"),
        ("one text", "list"),
    ],
)
def test_a_row_that_is_no_text_is_named(text_encoder, rows, message):
    with pytest.raises(ju.InputError, match=message):
        text_encoder.embed(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"pooling": "max"}, "'mean', 'cls'"), ({"max_tokens": 27}, "limit of 26"), ({"max_tokens": 2}, "at least 3")],
)
def test_bad_options_are_refused(text_folder, options, message):
    with pytest.raises(ju.InputError, match=message):
        ju.pretrained.load(text_folder, **options)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "mpnet"}, "'mpnet' is not implemented.*'distilbert'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"quantization_config": {"bits": 8}}, "quantised"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        ("config_sentence_transformers.json", {"truncate_dim": 4}, "truncate_dim"),
    ],
)
def test_what_is_not_implemented_is_named(folder, file, changes, message):
    edit(folder / file, **changes)
    with pytest.raises(ju.UnsupportedError, match=message):
        ju.pretrained.load(folder)


def test_a_dense_module_is_refused(folder):
    with pytest.raises(ju.UnsupportedError, match="Dense in 2_Dense"):
        ju.pretrained.load(write_sentence_files(folder, ["Transformer", "Pooling", "Dense"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: {name: values[name] for name in values if name != QUERY}, f"lacks the weights '{QUERY}'"),
        (lambda values: values | {QUERY.replace("0", "1"): values[QUERY].copy()}, r"unexpected weights.*layer\.1"),
        (lambda values: values | {f"bert.{QUERY}": values[QUERY].copy()}, "twice"),
        (lambda values: values | {QUERY: values[QUERY][:3]}, r"shape \(3, 16\)"),
    ],
)
def test_wrong_weights_are_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(ju.StorageError, match=message):
        ju.pretrained.load(folder)


def test_features_that_are_not_finite_are_refused(folder):
    rewrite(folder, lambda values: values | {QUERY: values[QUERY] * np.nan})
    with pytest.raises(ju.InputError, match="not finite"):
        ju.pretrained.load(folder).embed(["my card"])


def test_a_token_that_has_no_weights_is_refused(folder):
    edit(folder / "tokenizer_config.json", additional_special_tokens=[f"<{number}>" for number in range(300)])
    with pytest.raises(ju.InputError, match=r"Row 1 .*weights for only 300"):
        ju.pretrained.load(folder).embed(["<0>", "<299>"])


@pytest.mark.parametrize("name", ["config.json", "modules.json", "1_Pooling/config.json", "vocab.txt"])
def test_a_damaged_file_is_a_clear_error(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(ju.StorageError, match="Restore"):
        ju.pretrained.load(folder)


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(folder, features):
    for path in (*folder.rglob("*.json"), folder / "vocab.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    encoder = ju.pretrained.load(folder)
    np.testing.assert_array_equal(encoder.embed(TEXTS[:9]), features[:9])
    assert encoder.backbone.tokens("[PAD]") == [2, 0, 3]


def test_a_pickle_is_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ju.StorageError, match="pickle"):
        ju.pretrained.load(folder)


def test_a_failed_download_is_a_clear_error(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(ju.StorageError, match=r"'some/model'.*no route"):
        ju.pretrained.load("some/model")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(folder, monkeypatch):
    asked = []
    edit(folder / "config.json", model_type="t5")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, allow_patterns, **_: asked.extend(allow_patterns) or folder
    )
    with pytest.raises(ju.UnsupportedError, match="'t5'"):
        ju.pretrained.load("some/model")
    assert "model.safetensors" not in asked


def test_a_cache_that_may_lack_the_pooling_is_refused(text_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    snapshot = tmp_path / "models--some--model" / "snapshots" / ("a" * 40)
    shutil.copytree(text_folder, snapshot, ignore=shutil.ignore_patterns("modules.json"))
    with pytest.raises(ju.StorageError, match=r"only partly.*modules\.json"):
        ju.pretrained.load("some/model", revision=snapshot.name)


@pytest.mark.parametrize("status", [404, 503])
def test_only_a_404_shows_that_a_mirror_has_no_such_file(folder, monkeypatch, status):
    def download(*args, **kwargs):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection") from cause

    (folder / "modules.json").unlink()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with nullcontext() if status == 404 else pytest.raises(ju.StorageError, match="only partly"):
        ju.pretrained.load("some/model")
