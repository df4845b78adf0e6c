"""Tiny random text encoders give the tokens and the features that their own libraries give."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxunlearn as ju
from benchmarks.random_encoder import write_text_encoder
from tests.pretrained.tiny_text import edit, write_sentence_files

TEXTS = [
    "",
    " \n",
    "My card",
    " The Café is NOT good!\t",
    "中文 и ии 🙂 سلام",
    "a<pad>b [PAD] <mask> [SEP]</s>",
    "the lost film is bad, " * 400,
    "x" * 5000 + " my card",
    " " * 3000 + "my card",
]


def theirs(transformers, folder, limit):
    """The tokens of each text, and the last layer's features for them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    inputs = [tokenizer(text, truncation=True, max_length=limit, return_tensors="pt") for text in TEXTS]
    return [each["input_ids"][0].tolist() for each in inputs], [model(**each)[0][0].numpy() for each in inputs]


@pytest.mark.parametrize(("family", "limit"), [("bert", 26), ("distilbert", 26), ("roberta", 24), ("xlm-roberta", 24)])
def test_each_architecture_matches_transformers(transformers, tmp_path, family, limit):
    folder = write_text_encoder(tmp_path / "old", family, layers=2)
    tokens, hidden = theirs(transformers, folder, limit)
    encoder = ju.pretrained.load(folder)
    assert list(map(encoder.backbone.tokens, TEXTS)) == tokens
    np.testing.assert_allclose(features := encoder.embed(TEXTS), [each.mean(0) for each in hidden], atol=1e-5)
    # As transformers itself writes it, with a head and tokenizer.json.
    for kind in (transformers.AutoModelForMaskedLM, transformers.AutoModelForSequenceClassification):
        kind.from_pretrained(folder).save_pretrained(new := tmp_path / kind.__name__)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(new)
        np.testing.assert_array_equal(ju.pretrained.load(new).embed(TEXTS), features)


def test_the_users_pooling_and_limit_come_before_the_checkpoints(transformers, tmp_path):
    folder = write_sentence_files(write_text_encoder(tmp_path), ["Transformer", "Pooling"])
    edit(folder / "1_Pooling" / "config.json", pooling_mode_max_tokens=True)
    features = ju.pretrained.load(folder, pooling="cls", max_tokens=7).embed(TEXTS)
    np.testing.assert_allclose(features, [each[0] for each in theirs(transformers, folder, 7)[1]], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False, "additional_special_tokens": ["film is"]}),
        ("distilbert", {"tokenizer_class": "DistilBertTokenizerFast", "cls_token": "[MASK]", "model_max_length": 9}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {"add_prefix_space": False, "model_max_length": 1e30}),
    ],
)
def test_the_tokenizers_settings_are_followed(transformers, tmp_path, family, settings):
    edit(write_text_encoder(tmp_path, family) / "tokenizer_config.json", **settings)
    backbone, tokenizer = ju.pretrained.load(tmp_path).backbone, transformers.AutoTokenizer.from_pretrained(tmp_path)
    limit = min(tokenizer.model_max_length, 24 if "roberta" in family else 26)
    assert list(map(backbone.tokens, TEXTS)) == tokenizer(TEXTS, truncation=True, max_length=limit)["input_ids"]


def test_old_names_and_tables_of_ids_load(text_encoder, tmp_path):
    folder = write_sentence_files(write_text_encoder(tmp_path))
    old = {"bert.embeddings.position_ids": np.arange(26)[None], "cls.predictions.bias": np.zeros(3)}
    for name, value in load_file(folder / "model.safetensors").items():
        old["bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = value
    save_file(old, folder / "model.safetensors")
    np.testing.assert_array_equal(ju.pretrained.load(folder).embed(TEXTS), text_encoder.embed(TEXTS))


def test_the_settings_of_sentence_transformers_are_followed(peer, tmp_path):
    library = peer("sentence_transformers")
    folder = write_sentence_files(write_text_encoder(tmp_path / "old", "roberta"))
    edit(folder / "1_Pooling" / "config.json", pooling_mode_mean_tokens=False, pooling_mode_cls_token=True)
    edit(folder / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "Q: "}, default_prompt_name="query")
    library.SentenceTransformer(str(folder), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    for each in (folder, tmp_path / "new"):
        expected = library.SentenceTransformer(str(each), device="cpu").encode(TEXTS)
        np.testing.assert_allclose(ju.pretrained.load(each).embed(TEXTS), expected, atol=1e-5)
