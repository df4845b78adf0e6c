"""A decoder with its tokenizer."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm import generation
from jaxunlearn.lm.hub.generation_settings import GenerationSettings
from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.tokens import checked

_CHUNK_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LanguageModel(Model):
    """A causal language model, as `ju.lm.load` returns it.

    Attributes:
        config: Its shape, with `.context` and `.vocabulary`.
        tokenizer: With `.encode(text)` and `.decode(ids)`.
    """

    config: Config
    tokenizer: Tokenizer
    # The settings files as they were read, so that `save` keeps the entries that we do not use.
    _documents: tuple[tuple[str, bytes], ...]
    _generation: GenerationSettings = dataclasses.field(default_factory=GenerationSettings)

    kind: ClassVar[str] = "lm"
    is_network: ClassVar[bool] = False

    def logits(self, x: Any) -> Any:
        """The float32 logits of the token after each of these ids, which are [tokens] or [rows, tokens]."""
        tokens = checked(self.config, x)
        if tokens.ndim == 1:
            return self.logits(tokens[None])[0]
        if batches.is_traced((tokens, self.params)):
            return self.apply(self.params, self.state, tokens)[0]
        size = min(max(_CHUNK_TOKENS // tokens.shape[1], 1), batches.bucket(len(tokens), least=1))
        chunks = [np.asarray(self.chunk_outputs(tokens[span], size)) for span in batches.spans(len(tokens), size)]
        return np.concatenate(chunks)[: len(tokens)]

    def generate(
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
        decoding: generation.Decoding | None = None,
        plain: bool = False,
    ) -> Any:
        """The continuation alone, in the form of the prompt. Text stops at an end-of-text token; ids do not.

        Args:
            prompt: A string or a list of strings; or token ids, as [tokens], [rows, tokens] or lists of any lengths.
            temperature: 0 takes the likeliest token each time.
            decoding: Sample with this `DpDecoding` or `LogitMixing`, at temperature 1 unless another is given.
            plain: Ignore the checkpoint's generation settings, such as `top_p`. Otherwise each is applied or refused.
        """
        model = generation.plain(self) if plain else self
        return generation.generate(model, prompt, max_new_tokens, generation.Sampler.of(temperature, decoding), seed)

    def alternatives(self, change: Change | None) -> str:
        return "ju.lm.GradDiff(), ju.lm.Npo(), ju.lm.SimNpo() or ju.lm.GradientAscent()"

    def targets(self, data: Dataset) -> np.ndarray:
        """A text is its own target, so these only stand in for labels."""
        return np.zeros(len(data), np.int32)

    def class_labels(self, data: Dataset) -> None:
        return None

    def check_inputs(self, batch: Batch) -> None:
        if isinstance(batch, Mapping):
            pkgutil.resolve_name("jaxunlearn.lm.texts:require_texts")(self, batch)
        elif checked(self.config, batch).ndim != 2:
            raise InputError(f"Rows of token ids need two axes, not shape {batch.shape}. See ju.lm.dataset.")

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        return pkgutil.resolve_name("jaxunlearn.lm.texts:chunk_scores")(self, batch, size)
