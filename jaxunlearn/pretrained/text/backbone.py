"""Text encoders: from a checkpoint's files to its network, and from a text to its tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError, require_count
from jaxunlearn.hub import tokenizer as tokenizers
from jaxunlearn.hub.folder import CONFIG, decoded
from jaxunlearn.hub.weights import require_layers
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.pretrained.text import architectures, sentence
from jaxunlearn.pretrained.text.architectures import ARCHITECTURES
from jaxunlearn.pretrained.text.network import PADDING, Bert

_VOCABULARIES = ({"tokenizer.json"}, {"vocab.txt"}, {"vocab.json", "merges.txt"})
# A cut may change the tokens of the word that it falls in. WordPiece gives a word at most 100.
_SPARE_TOKENS = 128
# The tokens in a batch. On a CPU they are few, since a single text pays for all of them.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 128, 8192


class TextBackbone(Backbone):
    """
    Attributes:
        root: What the names in `weight_map` begin with, in a checkpoint that has a head.
        max_tokens: Where a text is cut.
    """

    FILES = (*tokenizers.SETTINGS, *sorted(set.union(*_VOCABULARIES)), *sentence.FILES)
    KNOWN = tuple(ARCHITECTURES)
    CHUNK = 256

    def __init__(self, files: Mapping[str, bytes], pooling: str | None, max_tokens: int | None) -> None:
        super().__init__(files, pooling, max_tokens)
        self.shape, self.sentence = architectures.read(self.config), sentence.read(files, pooling)
        self.root, self.weight_map = self._architecture = ARCHITECTURES[self.config["model_type"]]
        self.width = self.shape.width
        if not _has_vocabulary(files):
            raise StorageError(
                "The model has no tokenizer.json, vocab.txt, or vocab.json with merges.txt. Add its tokenizer to the "
                "folder, as AutoTokenizer.from_pretrained(name).save_pretrained(folder) in transformers does."
            )
        opened = tokenizers.opened(files, self.config, lower=self.sentence.lower)
        self._codec, self._prefix, self._suffix = opened.codec, opened.prefix, opened.suffix
        if opened.settings.get("truncation_side", "right") != "right":
            raise UnsupportedError(
                "The tokenizer sets truncation_side, but only cutting a text's end is implemented. To do that, set it "
                "to 'right' in tokenizer_config.json, in a copy of the model's folder."
            )
        self.max_tokens = max_tokens or self._own_limit(opened.settings)
        least = len(self._prefix) + len(self._suffix) + 1
        require_count("max_tokens", self.max_tokens, least=least, most=self.shape.context)

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.KNOWN

    @classmethod
    def needed(cls, files: Mapping[str, bytes]) -> Sequence[str]:
        architectures.read(decoded(CONFIG, files[CONFIG]))
        vocabulary = [] if _has_vocabulary(files) else ["tokenizer.json"]
        return [*vocabulary, "tokenizer_config.json", *sentence.needed(files)]

    def network(self) -> Bert:
        return Bert(self.shape, self.sentence.pooling, self.sentence.normalized)

    def own(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        require_layers(self.shape.layers, arrays)
        return self._architecture.own(arrays)

    def prepared(self, row: Any) -> np.ndarray:
        """The text's tokens, with `PADDING` up to the next of a few lengths."""
        ids = self.tokens(row)
        padded = np.full(min(_padded_length(len(ids)), self.max_tokens), PADDING, np.int32)
        padded[: len(ids)] = ids
        return padded

    def batch_size(self, shape: tuple[int, ...], platform: str) -> int:
        return max((_CPU_TOKENS if platform == "cpu" else _ACCELERATOR_TOKENS) // shape[0], 1)

    def tokens(self, text: Any) -> list[int]:
        """At most `max_tokens` ids, special tokens included. Of a long text, only the start is read."""
        if not isinstance(text, str):
            raise InputError(f"is of type {type(text).__name__}, but this encoder takes texts. Pass a str a row.")
        room = self.max_tokens - len(self._prefix) - len(self._suffix)
        length = 6 * (room + _SPARE_TOKENS)
        while len(ids := self._encoded(text[:length])) < room + _SPARE_TOKENS and length < len(text):
            length *= 2
        ids = [*self._prefix, *ids[:room], *self._suffix]
        if (last := max(ids, default=0)) >= self.shape.vocabulary:
            raise InputError(
                f"has the token id {last:,}, but the model has weights for only {self.shape.vocabulary:,}. "
                "Use the tokenizer that was saved with it."
            )
        return ids

    def _encoded(self, text: str) -> list[int]:
        return self._codec.encode(self.sentence.prompt + text, add_special_tokens=False).ids

    def _own_limit(self, settings: Mapping[str, Any]) -> int:
        stated = self.sentence.max_tokens or settings.get("model_max_length") or settings.get("max_len")
        if not isinstance(stated, int | float | None):
            raise StorageError(f"The model's length limit is {stated!r}, which is not a number. Pass max_tokens.")
        return int(min(self.shape.context, stated or self.shape.context))


def _padded_length(tokens: int) -> int:
    """8, 10, 12, 14, 16, 20, 24 and so on. Coarser steps compile less, but their padding costs more."""
    return max(8, tokens + -tokens % (batches.bucket(tokens) // 8))


def _has_vocabulary(files: Mapping[str, bytes]) -> bool:
    return any(names <= files.keys() for names in _VOCABULARIES)
