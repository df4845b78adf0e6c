"""The one `tokenizer.json` that a checkpoint's tokenizer files stand for, by the rules of transformers 5."""

from collections.abc import Mapping
from typing import Any

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.limits import parsed

_GPT2, _LLAMA = "GPT2Tokenizer", "LlamaTokenizer"
_GEMMA, _NEOX, _QWEN = "GemmaTokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"
_BERT, _ROBERTA, _XLM_R = "BertTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer"
# These classes take tokenizer.json as it is. The others take only its vocabulary, and some its post-processor.
_GENERIC = ("TokenizersBackend", "PreTrainedTokenizer")
_FOR_DECODERS, _FOR_ENCODERS = (_GPT2, _LLAMA, _GEMMA, _NEOX, _QWEN), (_BERT, _ROBERTA, _XLM_R)
_USUAL = {"llama": _GENERIC[0], "bert": _BERT, "distilbert": _BERT, "roberta": _ROBERTA, "xlm-roberta": _XLM_R}
_USUAL |= {"gemma2": _GEMMA, "gemma3_text": _GEMMA, "gpt_neox": _NEOX, "qwen3": _QWEN}
# For these families, transformers overrules the class that the files name.
_IMPOSED = {"qwen2": _QWEN, **dict.fromkeys(("ministral", "mistral", "phi3"), _GENERIC[0])}
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ANGLED = dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
_DEFAULTS = {
    _GPT2: dict.fromkeys(_ROLES[:3], "<|endoftext|>"),
    _LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    _GEMMA: {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    _NEOX: dict.fromkeys(_ROLES[:3], "<|endoftext|>") | {"pad_token": "<|padding|>"},
    _QWEN: dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    _BERT: dict(zip(_ROLES[2:], ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"), strict=True)),
    _ROBERTA: _ANGLED,
    _XLM_R: _ANGLED,
}
# The tokens that a class puts around a text, whatever tokenizer.json says.
_AROUND = {_BERT: ("cls_token", "sep_token"), _ROBERTA: ("cls_token", "sep_token"), _XLM_R: ("bos_token", "eos_token")}
# What a class reads if there is no tokenizer.json.
_OLDER = {kind: {"vocab.json", "merges.txt"} for kind in (_GPT2, _NEOX, _QWEN, _ROBERTA)} | {_BERT: {"vocab.txt"}}
# Qwen's rule for cutting a text into words, before any merge.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_REFUSED = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "split_special_tokens")


def resolved(files: Mapping[str, bytes], config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tokenizer's specification, and its settings. `config` is the model's."""
    settings = parsed(files.get("tokenizer_config.json", "{}"))
    stored = parsed(files["tokenizer.json"]) if "tokenizer.json" in files else None
    if stored is not None:  # its post-processor decides
        settings = {name: settings[name] for name in settings if name not in ("add_bos_token", "add_eos_token")}
    if "added_tokens_decoder" not in settings:
        mapped = parsed(files.get("special_tokens_map.json", "{}"))
        settings |= {name: _special(value) if name in _ROLES else value for name, value in mapped.items()}
    for name in _REFUSED:
        if settings.get(name):
            raise UnsupportedError(
                f"The tokenizer sets {name}, which is not implemented. If tokenizer.json alone gives the right ids, "
                "remove that entry from tokenizer_config.json, in a copy of the model's folder."
            )
    kind = _class(settings, config, files)
    settings = _DEFAULTS.get(kind, {}) | settings
    spec: Any = _BUILDERS[kind](stored, files, settings) if kind in _BUILDERS else stored
    if spec["model"].get("dropout"):
        raise UnsupportedError("tokenizer.json sets dropout, so a text has no fixed ids. Set it to null there.")
    # Qwen's class adds its special tokens once more, which resets their flags.
    again = [{"content": content(token), "special": True} for token in _named(settings) if kind == _QWEN]
    added = _added(spec, _listed(stored, files, settings), settings, again)
    # A stored limit would cut or pad texts in silence, and transformers applies it only when asked to.
    rest = {"added_tokens": added, "truncation": None, "padding": None}
    if kind not in _AROUND:
        after = None if stored is None or kind == _NEOX else stored.get("post_processor")
        return spec | rest | {"post_processor": after}, settings
    ids = {token["content"]: token["id"] for token in added}
    first, last = ([text, ids[text]] for text in (content(settings[role]) for role in _AROUND[kind]))
    return spec | rest | {"post_processor": {"type": "BertProcessing", "cls": first, "sep": last}}, settings


def standing_alone(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """The files for a folder with no `config.json`, from which transformers could otherwise take the class."""
    settings = parsed(files.get("tokenizer_config.json", "{}"))
    kind, named = _class(settings, config, files), (settings.get("tokenizer_class") or "").removesuffix("Fast")
    if named == kind or {named, kind} <= set(_GENERIC):
        return dict(files)
    name = "PreTrainedTokenizerFast" if kind in _GENERIC else kind
    return {**files, "tokenizer_config.json": settings | {"tokenizer_class": name}}


def content(token: Any) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _special(token: Any) -> Any:
    return {**token, "special": True} if isinstance(token, Mapping) else token


def _class(settings: Mapping[str, Any], config: Mapping[str, Any], files: Mapping[str, bytes]) -> str:
    usual = _USUAL.get(config["model_type"], _GPT2)
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual
    kind = _IMPOSED.get(config["model_type"]) or named.removesuffix("Fast").replace("DistilBert", "Bert")
    if kind not in (*(_FOR_ENCODERS if usual in _FOR_ENCODERS else _FOR_DECODERS), *_GENERIC):
        raise UnsupportedError(
            f"The tokenizer_class {named!r} is not implemented. If tokenizer.json alone gives the right ids, set it "
            "to 'PreTrainedTokenizerFast' in tokenizer_config.json, in a copy of the model's folder."
        )
    if "tokenizer.json" not in files and not _OLDER.get(kind, {"tokenizer.json"}) <= files.keys():
        raise UnsupportedError(
            f"The tokenizer_class {named!r} needs tokenizer.json. Add it to the folder, as "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder) in transformers does."
        )
    return _GENERIC[0] if kind == _LLAMA and b'"ByteLevel"' in files["tokenizer.json"] else kind


def _pieces(stored: Any, files: Mapping[str, bytes]) -> dict[str, Any]:
    if stored is None:  # OPT is published with only GPT-2's two older files
        text = files["merges.txt"].decode("utf-8-sig")
        lines = [line for line in text.splitlines() if line and not line.startswith("#version")]
        return {"type": "BPE", "vocab": parsed(files["vocab.json"]), "merges": [line.split(" ") for line in lines]}
    if "merges" not in stored["model"]:
        raise UnsupportedError(
            f"tokenizer.json holds a {stored['model'].get('type')} model, but its tokenizer_class takes BPE. Set that "
            "to 'PreTrainedTokenizerFast' in tokenizer_config.json, in a copy of the model's folder."
        )
    return {"type": "BPE", "vocab": stored["model"]["vocab"], "merges": stored["model"]["merges"]}


def _gpt2(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    level = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    level["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    pieces = _pieces(stored, files)
    return {"version": "1.0", "normalizer": None, "pre_tokenizer": level, "decoder": level, "model": pieces}


def _neox(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    return _gpt2(stored, files, settings) | {"normalizer": {"type": "NFC"}}


def _qwen(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    spec = _neox(stored, files, settings)
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, spec["pre_tokenizer"] | {"use_regex": False}]
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _gemma(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    spec = _llama(stored, files, {"add_prefix_space": False})
    spec["model"]["unk_token"] = content(settings["unk_token"])
    return spec | {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}, "pre_tokenizer": None}


def _llama(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced
    return {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _pieces(stored, files) | {"fuse_unk": True, "byte_fallback": True},
    }


def _bert(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    if stored is None:
        lines = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
        vocabulary = {line.rstrip(): number for number, line in enumerate(lines)}
    else:
        vocabulary = stored["model"]["vocab"]
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    model: dict[str, Any] = {"type": "WordPiece", "vocab": vocabulary, "unk_token": content(settings["unk_token"])}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    if model["unk_token"] not in vocabulary:
        raise ValueError(f"the vocabulary lacks {model['unk_token']!r}")
    return {"version": "1.0", "normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}


def _xlm_r(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    normalizer = stored.get("normalizer") or {}
    compiled = [each for each in normalizer.get("normalizers", [normalizer]) if each.get("type") == "Precompiled"]
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}]
    return {
        "version": "1.0",
        "normalizer": next(iter(compiled), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "Unigram", "vocab": stored["model"]["vocab"], "unk_id": 3, "byte_fallback": False},
    }


_BUILDERS = {_GPT2: _gpt2, _NEOX: _neox, _QWEN: _qwen, _GEMMA: _gemma, _LLAMA: _llama}
_BUILDERS |= {_BERT: _bert, _ROBERTA: _gpt2, _XLM_R: _xlm_r}


def _named(settings: Mapping[str, Any]) -> list[Any]:
    """The tokens that the settings call special."""
    extra = settings.get("extra_special_tokens") or []
    own = [settings[name] for name in settings if name.endswith("_token") and name not in _ROLES]
    own += extra.values() if isinstance(extra, Mapping) else []
    rest = extra if extra and not isinstance(extra, Mapping) else settings.get("additional_special_tokens") or []
    return [each for each in (*map(settings.get, _ROLES), *own, *rest) if each and isinstance(each, str | Mapping)]


def _listed(stored: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> list[Any]:
    """The added tokens that the files give with an id, in the order of those."""
    if "added_tokens_decoder" in settings:
        found = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        special = set(map(content, _named(settings)))
        older = parsed(files.get("added_tokens.json", "{}"))
        found = {number: {"content": token, "special": token in special} for token, number in older.items()}
        found |= {token["id"]: token for token in (stored or {}).get("added_tokens", ())}
    return [found[number] for number in sorted(found)]


def _added(
    spec: Mapping[str, Any], listed: list[Any], settings: Mapping[str, Any], again: list[Any]
) -> list[dict[str, Any]]:
    """A token that is not in the vocabulary takes the next free id, whichever the files gave it."""
    tokens = {token["content"]: token for token in (*spec.get("added_tokens", ()), *listed)}
    for token in _named(settings):
        tokens.setdefault(content(token), token if isinstance(token, Mapping) else {"special": True})
    tokens |= {token["content"]: token for token in again}
    ids = spec["model"]["vocab"]
    ids = dict(ids) if isinstance(ids, Mapping) else {piece: number for number, (piece, _) in enumerate(ids)}
    found = []
    for text, token in tokens.items():
        flags = {name: token.get(name, False) for name in ("single_word", "lstrip", "rstrip", "special")}
        flags["normalized"] = token.get("normalized", not flags["special"])
        found.append({"id": ids.setdefault(text, len(ids)), "content": text, **flags})
    return found
