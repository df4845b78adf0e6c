"""Text to token ids and back, with either generation of the `tokenizers` package."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.extras import require_extra
from jaxunlearn.hub.tokenizer import SETTINGS, opened, special_ids
from jaxunlearn.lm.hub.chat import NAMED, TEMPLATE, Chat

FILES = ("tokenizer.json", *SETTINGS, "vocab.json", "merges.txt", "tokenizer.model", TEMPLATE, f"{NAMED}/*.jinja")
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Equal to any other that was read from the same files, so that their models share compiled programs.

    Attributes:
        prefix: The ids that go before a text, such as a beginning-of-text token.
        eos_id: The id that ends a text, if there is one.
    """

    prefix: tuple[int, ...]
    eos_id: int | None
    files: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)
    chat: Chat = dataclasses.field(repr=False, compare=False)
    _codec: Any = dataclasses.field(repr=False, compare=False)
    _suffix: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    _cleans_spaces: bool = dataclasses.field(default=False, repr=False)

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, without `prefix`."""
        if not isinstance(text, str):
            raise InputError(f"encode takes one string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"A text has a lone surrogate at character {error.start}. Decode it as UTF-8.") from None
        return list(self._codec.encode(text, add_special_tokens=False).ids)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters from which each id of `encode` comes, as a start and an end."""
        return list(self._codec.encode(text, add_special_tokens=False).offsets)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids, special tokens included."""
        numbers = [int(each) for each in ids]
        if min(numbers, default=0) < 0:
            raise InputError(f"Token ids are never negative, but one is {min(numbers)}. Leave out the padding.")
        text = self._codec.decode(numbers, skip_special_tokens=False)
        for spaced in _SPACED if self._cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Whether each id means the same to both, whatever their other settings."""
        return self == other or self._codec.get_vocab() == other._codec.get_vocab()  # noqa: SLF001

    def decode_after(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, it would lose its first space in a SentencePiece vocabulary."""
        before, whole = self.decode(prompt), self.decode(prompt + new)
        return whole[len(before) :] if whole.startswith(before) else self.decode(new)

    def encode_joined(self, prompt: str, text: str = "", *, closed: bool = True) -> tuple[list[int], int]:
        """The ids of the two as one string, with the special tokens around them, and how many come before the text's.

        A token that holds the prompt's end and the text's beginning is the text's.

        Args:
            closed: Whether a tokenizer that ends each text with a special token should do so.
        """
        lead, whole = self.encode(prompt), self.encode(prompt + text)
        shared = next((at for at, (a, b) in enumerate(zip(lead, whole, strict=False)) if a != b), len(lead))
        prefix = () if tuple(whole[: len(self.prefix)]) == self.prefix else self.prefix
        suffix = self._suffix if closed and tuple(whole[-len(self._suffix) :]) != self._suffix else ()
        return [*prefix, *whole, *suffix], max(len(prefix) + min(shared, len(whole)), len(self.prefix))


def read(files: Mapping[str, bytes], config: Mapping[str, Any], ends: tuple[int, ...]) -> Tokenizer:
    """From the contents of those of `FILES` that exist. `config` is the model's, and `ends` stop its generation."""
    require_extra("tokenizers", "lm")
    if not is_whole(files):
        raise StorageError(
            "The model has neither tokenizer.json nor vocab.json with merges.txt. Add its tokenizer to the folder, "
            "as AutoTokenizer.from_pretrained(name).save_pretrained(folder) in transformers does."
        )
    codec, prefix, suffix, spec, settings = opened(files, config)
    own = [token for token in special_ids(spec, settings, "eos_token") if token in ends]
    cleans = settings.get("clean_up_tokenization_spaces") and (
        "merges" not in spec["model"]
        or settings.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
    )
    chat = Chat.of(files, spec, settings)
    return Tokenizer(prefix, (*own, *ends, None)[0], tuple(sorted(files.items())), chat, codec, suffix, bool(cleans))


def is_whole(names: Collection[str]) -> bool:
    return "tokenizer.json" in names or {"vocab.json", "merges.txt"} <= set(names)
