"""A GPT-Neo with random weights, whose tokens are single characters, so that it needs no file and no extra."""

from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

import jaxunlearn as ju
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.lm.hub import config as configs
from jaxunlearn.lm.hub.chat import Chat
from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.transformer.decoder import abstract

_HEAD_SIZE = 32
# The CJK block has thousands of letters in a row.
_FIRST_LETTER = 0x4E00


class _Characters:
    """The two calls that a `Tokenizer` makes of its codec. A request spells tokens out to look for leaks."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str, **_: Any) -> Any:
        return SimpleNamespace(ids=[(ord(each) - _FIRST_LETTER) % self._vocabulary for each in text])

    def decode(self, ids: list[int], **_: Any) -> str:
        return "".join(chr(_FIRST_LETTER + each) for each in ids)


def random_model(*, width: int, layers: int, vocabulary: int, context: int) -> ju.lm.LanguageModel:
    settings = {
        "model_type": "gpt_neo",
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "hidden_size": width,
        "num_layers": layers,
        "num_heads": max(1, width // _HEAD_SIZE),
        "attention_types": [[["global"], layers]],
    }
    config, rng = configs.read(settings), np.random.default_rng(0)
    forward, shapes = abstract(config)

    def drawn(path: Any, leaf: Any) -> np.ndarray:
        centre = np.float32("scale" in jax.tree_util.keystr(path))
        return centre + 0.02 * rng.standard_normal(leaf.shape, np.float32)

    return ju.lm.LanguageModel(
        params=jax.device_put(jax.tree.map_with_path(drawn, shapes)),
        state={},
        loss=cross_entropy,
        forward=forward,
        config=config,
        tokenizer=Tokenizer((), None, (), Chat(None, {}, {}), _Characters(vocabulary)),
        documents=(),
    )
