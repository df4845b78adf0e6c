"""Text to token ids and back, with either generation of the `tokenizers` package."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.core.limits import parsed

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Equal to any other that was read from the same files, so that their models share compiled programs.

    Attributes:
        prefix: The ids that go before a text, such as a beginning-of-text token.
        eos_id: The id that ends a text, if there is one.
    """

    prefix: tuple[int, ...]
    eos_id: int | None
    _files: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)
    _codec: Any = dataclasses.field(repr=False, compare=False)

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, without `prefix`."""
        if not isinstance(text, str):
            raise InputError(f"encode takes one string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"A text has a lone surrogate at character {error.start}. Decode it as UTF-8.") from None
        return list(self._codec.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, special tokens included."""
        numbers = [int(each) for each in ids]
        if min(numbers, default=0) < 0:
            raise InputError(f"Token ids are never negative, but one is {min(numbers)}. Leave out the padding.")
        return self._codec.decode(numbers, skip_special_tokens=False)


def read(files: Mapping[str, bytes], eos_id: int | None) -> Tokenizer:
    """From the contents of those of `FILES` that exist. `eos_id` is the model's, for a tokenizer that names none."""
    library = require_extra("tokenizers", "lm")
    if "tokenizer.json" not in files and not {"vocab.json", "merges.txt"} <= files.keys():
        raise StorageError(
            "The model has neither tokenizer.json nor vocab.json with merges.txt. Add its tokenizer to the folder, "
            "as AutoTokenizer.from_pretrained(name).save_pretrained(folder) in transformers does."
        )
    try:
        settings = parsed(files.get("special_tokens_map.json", "{}"))
        settings |= parsed(files.get("tokenizer_config.json", "{}"))
        spec = parsed(files["tokenizer.json"]) if "tokenizer.json" in files else _byte_level(files, settings)
        # A stored limit would cut or pad texts in silence.
        codec = library.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        codec = codec.compile() if hasattr(codec, "compile") else codec
    except Exception as error:  # tokenizers raises nothing narrower
        raise StorageError(f"The tokenizer's files cannot be read: {error}. Restore them.") from error

    def special(role: str) -> int | None:
        token = _content(settings.get(role))
        ids = codec.encode(token, add_special_tokens=False).ids if token else []
        return ids[0] if len(ids) == 1 else None

    bare, marked = (list(codec.encode("a", add_special_tokens=flag).ids) for flag in (False, True))
    prefix = marked[: marked.index(bare[0])] if bare else []
    if not prefix and settings.get("add_bos_token") and (first := special("bos_token")) is not None:
        prefix = [first]
    last = special("eos_token")
    return Tokenizer(tuple(prefix), eos_id if last is None else last, tuple(sorted(files.items())), codec)


def _content(token: Any) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _byte_level(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `tokenizer.json` that GPT-2's two older files stand for. OPT is published with only those."""
    vocabulary, added = parsed(files["vocab.json"]), parsed(files.get("added_tokens.json", "{}"))
    lines = [line for line in files["merges.txt"].decode().splitlines() if line and not line.startswith("#version")]
    roles = ("bos_token", "eos_token", "unk_token", "pad_token")
    special = {_content(settings.get(role, "<|endoftext|>")) for role in roles}
    added |= {token: vocabulary[token] for token in special if token in vocabulary}
    added |= {token["content"]: int(number) for number, token in settings.get("added_tokens_decoder", {}).items()}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    level["add_prefix_space"] = settings.get("add_prefix_space", False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": added[token], "content": token, **flags} for token in sorted(added, key=added.get)],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": None,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [line.split(" ") for line in lines]},
    }
