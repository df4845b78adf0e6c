"""Each setting in a checkpoint's files is applied as transformers applies it, or refused by name."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest

import jaxunlearn as ju
from benchmarks.random_decoder import END, VOCABULARY
from jaxunlearn.hub.folder import contents
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.hub import tokenizer
from jaxunlearn.lm.hub.families import FAMILIES

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
SIZE = 320
PAIRS = [
    ("Ada was", " born in 1984 ."),
    ("Ada was ", "born there"),
    ("Ada was bo", "rn"),
    ("", "the naïve cat 🙂\n sat"),
    ("", "  two spaces"),
    ("IT'S (there", "\r\n\n in cafe\u0301 .the"),
    ("Q: when?\n", "Born <x> in [y]then"),
    ("the </s> end", f" is {END} near <pad>"),
]


def token(content, **flags):
    return {"content": content, **FLAGS, **flags}


def template(before=(), after=()):
    ids = {"<s>": 1, "</s>": 2, END: VOCABULARY - 1}
    text, lead, end = (
        [{"Sequence": {"id": "A", "type_id": 0}}],
        *([{"SpecialToken": {"id": each, "type_id": 0}} for each in part] for part in (before, after)),
    )
    special = {each: {"id": each, "ids": [ids[each]], "tokens": [each]} for each in (*before, *after)}
    pair = [*text, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": lead + text + end, "pair": pair, "special_tokens": special}


def sentence_piece():
    """As Llama 2 is published: a normaliser puts a space before each text."""
    merges = ["▁ b", "o r", "or n", "▁b orn", "▁ w", "a s", "▁w as", "▁ t", "h e", "▁t he", "i n", "▁ in", "▁ ▁"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehinorstw"]
    pieces += [merge.replace(" ", "") for merge in merges]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, "merges": merges}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **token(piece)} for number, piece in enumerate(pieces[:3])],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "pre_tokenizer": None,
        "post_processor": template(["<s>"]),
        "decoder": {"type": "Sequence", "decoders": [*back, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": model | {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }


SPEC, SETTINGS, MAP, ADDED = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
GENERATION, GENERIC = "generation_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}
QWEN, NEOX = {"tokenizer_class": "Qwen2Tokenizer"}, {"tokenizer_class": "GPTNeoXTokenizerFast"}
LOWER = {"normalizer": {"type": "Lowercase"}}
UNIGRAM = {"type": "Unigram", "unk_id": 0, "byte_fallback": True}
UNIGRAM["vocab"] = [[piece, -1.0] for piece in sentence_piece()["model"]["vocab"]]
# The family of tokenizer, and the entries to put in each of its files.
VARIANTS = {
    "bytes": ("bytes", {}),
    "bytes, a space first": ("bytes", {SETTINGS: {"add_prefix_space": True}}),
    "bytes, its class drops the normaliser": ("bytes", {SPEC: LOWER}),
    "bytes, as stored": ("bytes", {SPEC: LOWER, SETTINGS: GENERIC | {"add_prefix_space": True}}),
    "bytes, called Llama's": ("bytes", {SPEC: LOWER, SETTINGS: {"tokenizer_class": "LlamaTokenizerFast"}}),
    "bytes, class in the config": (
        "bytes",
        {SPEC: LOWER, SETTINGS: {"tokenizer_class": None}, "config.json": {"tokenizer_class": "GPT2Tokenizer"}},
    ),
    "bytes, no class": ("bytes", {SPEC: LOWER, SETTINGS: {"tokenizer_class": None}}),
    "bytes, a template": ("bytes", {SPEC: {"post_processor": template([END])}}),
    "bytes, add_bos_token is overruled": ("bytes", {SETTINGS: {"add_bos_token": True}}),
    "bytes, added by id": (
        "bytes",
        {
            SETTINGS: {"added_tokens_decoder": {"300": token("<x>", lstrip=True), "280": {"content": "[y]"}}},
            MAP: {"pad_token": "<pad>"},
        },
    ),
    "bytes, added by name": (
        "bytes",
        {SETTINGS: {"pad_token": "<pad>", "additional_special_tokens": ["<x>"], "image_token": "[y]"}},
    ),
    "bytes, extra tokens": ("bytes", {SETTINGS: {"extra_special_tokens": {"image_token": "<x>"}}}),
    "bytes, added in older files": (
        "bytes",
        {ADDED: {"[y]": 272}, MAP: {"pad_token": token("<pad>", lstrip=True), "additional_special_tokens": ["<x>"]}},
    ),
    "older": ("older", {}),
    "older, with both ends": ("older", {SETTINGS: {"add_bos_token": True, "add_eos_token": True}}),
    "older, like OPT": (
        "older",
        {SETTINGS: {"add_bos_token": True}, ADDED: {"</s>": 272}, MAP: {"bos_token": token("</s>", normalized=True)}},
    ),
    "pieces": ("pieces", {}),
    "pieces, legacy": ("pieces", {SETTINGS: {"legacy": True}}),
    "pieces, no space first": ("pieces", {SETTINGS: {"add_prefix_space": False}}),
    "pieces, as stored": ("pieces", {SETTINGS: GENERIC}),
    "pieces, with an end": ("pieces", {SPEC: {"post_processor": template(["<s>"], ["</s>"])}}),
    "pieces, flags overruled": ("pieces", {SETTINGS: {"add_bos_token": False, "add_eos_token": True}}),
    "pieces, other flags for a token": (
        "pieces",
        {SETTINGS: GENERIC | {"added_tokens_decoder": {"2": token("</s>", rstrip=True, lstrip=True)}}},
    ),
    "pieces, no cleaning for BPE": ("pieces", {SETTINGS: {"clean_up_tokenization_spaces": True}}),
    "qwen": ("bytes", {SPEC: LOWER, SETTINGS: QWEN}),
    "qwen, a space first": ("bytes", {SETTINGS: QWEN | {"add_prefix_space": True}}),
    "qwen, flags of its special tokens": (
        "bytes",
        {
            SETTINGS: QWEN
            | {
                "pad_token": "<pad>",
                "added_tokens_decoder": {"272": token("<pad>", lstrip=True), "273": token("<x>", rstrip=True)},
            }
        },
    ),
    "qwen, older": ("older", {SETTINGS: QWEN}),
    "neox drops a template": ("bytes", {SPEC: LOWER | {"post_processor": template([END])}, SETTINGS: NEOX}),
    "neox, older, with a beginning": ("older", {SETTINGS: NEOX | {"add_bos_token": True}}),
    "gemma": ("pieces", {SETTINGS: {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}}),
    "unigram": ("pieces", {SPEC: {"model": UNIGRAM}, SETTINGS: GENERIC | {"clean_up_tokenization_spaces": True}}),
}


def edit(folder, files):
    for name, entries in files.items():
        path = folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries))


@pytest.fixture(scope="module")
def weights(transformers, tmp_path_factory):
    import torch

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=SIZE, initializer_range=0.3, **sizes))
    peer.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def written(weights, tiny_folder, tmp_path):
    def write(family, files):
        folder = shutil.copytree(weights, tmp_path / "model")
        spec, settings = (json.loads((tiny_folder / name).read_text()) for name in (SPEC, SETTINGS))
        if family == "pieces":
            spec, settings = sentence_piece(), {"tokenizer_class": "LlamaTokenizer"}
        elif family == "older":
            (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, spec["model"]["merges"])]))
        edit(
            folder,
            {SETTINGS: settings} | ({"vocab.json": spec["model"]["vocab"]} if family == "older" else {SPEC: spec}),
        )
        edit(folder, files)
        return folder

    return write


def their_continuation(peer, ids):
    import torch

    given = torch.tensor([ids])
    new = peer.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=12, do_sample=False)
    return new[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def continuation(transformers, weights):
    """The variants have the same weights, and many the same ids."""
    return cache(partial(their_continuation, transformers.AutoModelForCausalLM.from_pretrained(weights)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_ids_and_greedy_continuations_are_those_of_transformers(transformers, written, continuation, variant):
    folder = written(*VARIANTS[variant])
    model, theirs = ju.lm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    end = json.loads((folder / GENERATION).read_text())["eos_token_id"]
    prompts, texts = zip(*PAIRS, strict=True)
    wholes = [prompt + text for prompt, text in PAIRS]
    expected = [theirs(whole).input_ids for whole in wholes]
    for data in (ju.lm.dataset(model, texts, prompts=prompts), ju.lm.dataset(model, wholes)):
        assert [text.tokens.tolist() for text in texts_of(model, data)] == expected
    assert [model.tokenizer.decode(ids) for ids in expected] == [theirs.decode(ids) for ids in expected]
    for ids, ours in zip(expected, model.generate(wholes, max_new_tokens=12), strict=True):
        new = [each for each in continuation(tuple(ids)) if each != end]
        before, after = theirs.decode(ids), theirs.decode(ids + new)
        # Bytes that are not UTF-8 can spoil those that end the prompt.
        assert ours == (after.removeprefix(before) if after.startswith(before) else theirs.decode(new))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_the_tokenizer_class_that_transformers_takes(transformers, written, family):
    folder, text = written("bytes", {SPEC: LOWER}), "The cafe\u0301 .the <pad> on 1984 <|padding|>"
    for named in (None, "LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast"):
        (folder / "config.json").write_text(json.dumps(config := {"model_type": family}))
        edit(folder, {SETTINGS: {"tokenizer_class": named}})
        ours = tokenizer.read(contents(folder, *tokenizer.FILES), config, ())
        assert ours.encode_joined(text)[0] == transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids, named


@pytest.mark.parametrize("penalty", [1.3, 0.7])
def test_a_repetition_penalty_is_that_of_transformers(transformers, written, continuation, penalty):
    folder = written("bytes", {GENERATION: {"repetition_penalty": penalty, "eos_token_id": None}})
    model, peer = ju.lm.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompts = [[7], list(range(1, 300, 2)), list(range(2, 300, 2))]
    expected = [their_continuation(peer, ids) for ids in prompts]
    assert model.generate(prompts, max_new_tokens=12).tolist() == expected
    plain = model.generate(prompts, max_new_tokens=12, plain=True).tolist()
    assert expected[1] != plain[1] == continuation(tuple(prompts[1]))


@pytest.mark.parametrize("variant", ["pieces", "pieces, as stored"])
def test_the_answer_is_scored_as_the_model_would_write_it(written, variant):
    model, pieces = ju.lm.load(written(*VARIANTS[variant])), sentence_piece()["model"]["vocab"]
    data = ju.lm.dataset(model, [" born", "born", "rn"], prompts=["he was", "he was ", "he was bo"])
    assert [tokens[mask].tolist() for tokens, mask in texts_of(model, data)] == [[pieces["▁born"]]] * 3
    with pytest.raises(ju.InputError, match="both as strings"):
        ju.lm.dataset(model, [" born"], prompts=[[5, 6]])


def test_a_utility_item_is_tokenised_as_one_string(written):
    model = ju.lm.load(written(*VARIANTS["pieces, as stored"]))
    born = sentence_piece()["model"]["vocab"]["▁born"]
    # The final norm's gain and the head make "▁born" the first choice after any prompt.
    params = model.params | {"embedding": model.params["embedding"].at[:, 0].set(1e4)}
    params["head"] = (0 * params["head"]).at[born, 0].set(1)
    assert ju.lm.completion_accuracy(model.replace(params=params), [ju.lm.Completion("he was", " born")]) == 1


@pytest.mark.parametrize(("variant", "first"), [("pieces", "<s>"), ("bytes, a template", END)])
def test_a_text_that_has_its_first_token_gets_no_second(transformers, written, variant, first):
    folder = written(*VARIANTS[variant])
    model, theirs = ju.lm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs(f"{first}he was born", add_special_tokens=False).input_ids
    prompts, texts = ["", first, f"{first}he was"], [f"{first}he was born", "he was born", " born"]
    found = texts_of(model, ju.lm.dataset(model, texts, prompts=prompts))
    assert [text.tokens.tolist() for text in found] == [expected] * 3
    assert [text.start for text in found[:2]] == [1, 1]
    new = model.generate(expected, max_new_tokens=12).tolist()
    assert model.tokenizer.decode(expected + new).endswith(model.generate(texts[0], max_new_tokens=12))


@pytest.mark.parametrize("name", [GENERATION, "config.json"])
def test_text_ends_at_any_of_the_checkpoints_end_tokens(transformers, written, name, tmp_path):
    folder = written("bytes", {})
    model = ju.lm.load(folder)
    ids = model.tokenizer.encode("Ada was")
    new = model.generate(ids, max_new_tokens=12).tolist()
    (folder / GENERATION).unlink()
    # The tokenizer's own end token does not stop transformers.
    edit(folder, {name: {"eos_token_id": [0, new[6]]}, SETTINGS: {"eos_token": model.tokenizer.decode([new[0]])}})
    theirs = their_continuation(transformers.AutoModelForCausalLM.from_pretrained(folder), ids)
    assert 1 < len(theirs) <= 7
    ju.lm.save(ju.lm.load(folder), tmp_path / "again")
    for each in (folder, tmp_path / "again"):
        assert ju.lm.load(each).generate("Ada was", max_new_tokens=12) == model.tokenizer.decode(theirs[:-1])


@pytest.mark.parametrize(("top_k", "top_p"), [(3, None), (None, 0.6), (4, 0.8)])
def test_sampling_is_cut_as_transformers_cuts_it(transformers, written, top_k, top_p):
    import torch

    model = ju.lm.load(written("bytes", {GENERATION: {"do_sample": True, "top_k": top_k, "top_p": top_p}}))
    scores = torch.tensor(model.logits([5, 6])[-1:]) / 0.5
    scores = transformers.TopKLogitsWarper(top_k or SIZE)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(-1)[0].numpy()
    prompts = np.tile([5, 6], (2000, 1))
    drawn, uncut = (model.generate(prompts, max_new_tokens=1, temperature=0.5, plain=each) for each in (False, True))
    assert set(drawn[:, 0]) == set(np.flatnonzero(expected)) < set(uncut[:, 0])
    np.testing.assert_allclose(np.bincount(drawn[:, 0], minlength=SIZE) / 2000, expected, atol=0.04)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        (SETTINGS, {"tokenizer_class": "CodeLlamaTokenizer"}),
        (SETTINGS, {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        (SETTINGS, {"split_special_tokens": True}),
        (SETTINGS, {"fast_tokenizer_files": ["tokenizer.4.0.json"]}),
        ("config.json", {"is_causal": False}),
        ("config.json", {"sliding_window": 8}),
        ("config.json", {"num_attention_heads": 2}),
        ("config.json", {"transformers_weights": "other.safetensors"}),
        ("adapter_config.json", {"adapter": "LORA"}),
    ],
)
def test_other_settings_are_refused_by_name(folder, name, entry):
    edit(folder, {name: entry})
    with pytest.raises(ju.UnsupportedError, match=next(iter(entry))):
        ju.lm.load(folder)


def test_a_tokenizer_that_draws_its_ids_is_refused(folder):
    model = json.loads((folder / SPEC).read_text())["model"]
    edit(folder, {SPEC: {"model": model | {"dropout": 0.1}}, SETTINGS: GENERIC})
    with pytest.raises(ju.UnsupportedError, match="dropout"):
        ju.lm.load(folder)


@pytest.mark.parametrize("name", [GENERATION, "config.json"])
@pytest.mark.parametrize(
    "entry", [{"min_new_tokens": 2}, {"num_beams": 4}, {"suppress_tokens": [5]}, {"forced_bos_token_id": 0}]
)
def test_other_generation_settings_are_refused_by_name(tiny, folder, tmp_path, name, entry):
    edit(folder, {name: {"no_repeat_ngram_size": 0, "min_p": 0.1} | entry})
    ju.lm.save(ju.lm.load(folder), tmp_path / "again")
    model = ju.lm.load(tmp_path / "again")
    with pytest.raises(ju.UnsupportedError, match=f"hold '{next(iter(entry))}', which"):
        model.generate("a")
    with pytest.raises(ju.UnsupportedError, match="min_p"):
        model.generate("a", temperature=1.0)
    assert model.generate("a", plain=True) == tiny.generate("a")


def test_every_generation_setting_of_transformers_is_accounted_for(transformers):
    from jaxunlearn.lm.hub.generation_settings import NAMES

    # These change the speed or the form of the result, or act only beside a setting that is refused.
    parts = "assistant cache compile output_ return_ lookbehind lookup matching speculation mtp batching prefill"
    parts += " low_memory early_stopping length_penalty diversity renormalize remove_invalid decoder_start version"
    others = transformers.GenerationConfig().to_dict().keys() - {*NAMES, "_from_model_config"}
    assert [name for name in others if not any(part in name for part in parts.split())] == []
