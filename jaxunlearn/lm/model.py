"""A decoder with its tokenizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar, cast

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.core.limits import MOST_WIDTH
from jaxunlearn.core.models import pytree
from jaxunlearn.core.models.losses import cross_entropy
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.hub.chat import are_conversations, is_conversation
from jaxunlearn.lm.hub.generation_settings import GenerationSettings
from jaxunlearn.lm.hub.origin import Origin
from jaxunlearn.lm.hub.tokenizer import Tokenizer
from jaxunlearn.lm.inference.generation import continued
from jaxunlearn.lm.inference.sampling import Decoding, Sampler
from jaxunlearn.lm.inference.texts import require_texts, scored, unpacked, window_size
from jaxunlearn.lm.transformer.config import Config
from jaxunlearn.lm.transformer.decoder import Decoder
from jaxunlearn.lm.transformer.tokens import checked
from jaxunlearn.lm.tuning import Packer, packed_loss

_CHUNK_TOKENS = 1024


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LanguageModel(Model):
    """A causal language model, as `ju.lm.load` returns it.

    Attributes:
        params: What trains: every weight or, if the model has a LoRA adapter, that alone. The base is then in `state`.
        config: Its shape, with `.context` and `.vocabulary`.
        tokenizer: With `.encode(text)` and `.decode(ids)`.
    """

    config: Config
    tokenizer: Tokenizer
    # Its settings files as they were read, so that `save` keeps the entries that are not used here.
    documents: tuple[tuple[str, bytes], ...]
    generation: GenerationSettings = dataclasses.field(default_factory=GenerationSettings)
    origin: Origin | None = dataclasses.field(default=None, metadata=pytree.PROVENANCE)

    kind: ClassVar[str] = "lm"
    is_network: ClassVar[bool] = False
    is_language: ClassVar[bool] = True

    @property
    def dtype(self) -> np.dtype:
        """Of the weights. An adapter's own are always float32."""
        return (self.state["base"].value if self.state else self.params)["embedding"].dtype

    def decoder(self) -> Decoder:
        """The Flax module with these weights, and any adapter, in it. No array is copied."""
        return cast(Any, self.forward).module(self.params, self.state)

    def logits(self, x: Any) -> Any:
        """The float32 logits of the token after each of these ids, which are [tokens] or [rows, tokens]."""
        tokens = checked(self.config, x)
        if tokens.ndim == 1:
            return self.logits(tokens[None])[0]
        if batches.is_traced((tokens, self.params, self.state)):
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
        decoding: Decoding | None = None,
        plain: bool = False,
        chat_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """The continuation alone, in the form of the prompt. Text stops at an end-of-text token; ids do not.

        Args:
            prompt: A string or a list of strings; token ids, as [tokens], [rows, tokens] or lists of any lengths; or a
                conversation or a list of them, for each of which it gives the assistant's next reply as a string.
            temperature: 0 takes the likeliest token each time.
            decoding: Sample with this `DpDecoding` or `LogitMixing`, at temperature 1 unless another is given.
            plain: Ignore the checkpoint's generation settings, such as `top_p`. Otherwise each is applied or refused.
            chat_options: As in `ju.lm.dataset`.
        """
        sampler, settings = Sampler.of(temperature, decoding), self.generation
        require_count("max_new_tokens", max_new_tokens, most=MOST_WIDTH)
        if not plain:
            if refused := settings.refused + settings.refused_in_sampling * (sampler.temperature is not None):
                raise UnsupportedError(
                    f"The model's generation settings hold {listed(refused, len(refused))}, which transformers would "
                    "apply and which are not implemented. Pass plain=True to generate from the weights alone."
                )
            sampler = dataclasses.replace(
                sampler, top_k=settings.top_k, top_p=settings.top_p, repetition_penalty=settings.repetition_penalty
            )
        if is_conversation(prompt):
            return self._replies([prompt], max_new_tokens, sampler, seed, chat_options)[0]
        if are_conversations(prompt, chat_options):
            return self._replies(list(prompt), max_new_tokens, sampler, seed, chat_options)
        if isinstance(prompt, str):
            return self._continue_texts([prompt], max_new_tokens, sampler, seed)[0]
        if isinstance(prompt, np.ndarray) and prompt.dtype.kind in "OU":
            prompt = prompt.tolist()
        if isinstance(prompt, list | tuple):
            if all(isinstance(each, str) for each in prompt):
                return self._continue_texts(prompt, max_new_tokens, sampler, seed)
            if all(np.ndim(each) == 1 for each in prompt):
                return continued(self, prompt, max_new_tokens, sampler, seed)
        tokens = checked(self.config, prompt)
        new = continued(self, list(np.atleast_2d(tokens)), max_new_tokens, sampler, seed)
        return new[0] if tokens.ndim == 1 else new

    def _continue_texts(self, texts: Sequence[str], count: int, sampler: Sampler, seed: int) -> list[str]:
        # Without a token for that, the end of an earlier text is how a model knows that a new one starts.
        opening = end_tokens(self)[:1] if self.generation.bos_id is None else [self.generation.bos_id]
        prompts = [self.tokenizer.encode_joined(text)[0] or opening for text in texts]
        rows = continued(self, prompts, count, sampler, seed, end_tokens(self)).tolist()
        return [self.tokenizer.decode_after(ids, before_end(self, new)) for ids, new in zip(prompts, rows, strict=True)]

    def _replies(self, conversations: list[Any], count: int, sampler: Sampler, seed: int, options: Any) -> list[str]:
        opened = self.tokenizer.chat.rendered(conversations, range(len(conversations)), options, opened=True)
        prompts = [self.tokenizer.encode(each.text) for each in opened]
        ends = sorted(
            {each.replies[0].end_id for each in opened if each.replies[0].end_id is not None} | {*end_tokens(self)}
        )
        rows = continued(self, prompts, count, sampler, seed, ends).tolist()
        return [self.tokenizer.decode(takewhile(lambda token: token not in ends, new)) for new in rows]

    def alternatives(self, change: Change | None) -> str:
        return "ju.lm.SpanEdit(), ju.lm.GradDiff(), ju.lm.Npo() or ju.lm.SimNpo()"

    def targets(self, data: Dataset) -> np.ndarray:
        """A text is its own target, so these only stand in for labels."""
        return np.zeros(len(data), np.int32)

    def inputs(self, rows: Batch, ids: Any = None) -> Batch:
        """Of texts, the first tokens that fit the model."""
        return rows["tokens"][:, : window_size(self)] if batches.is_several(rows) else super().inputs(rows, ids)

    def packer(self, data: Dataset, batch_size: int) -> Packer:
        if self.loss is not cross_entropy:
            raise UnsupportedError("A language model trains on its tokens' cross-entropy only. Keep its own loss.")
        return Packer.of(unpacked(self, data.read()), batch_size, window_size(self))

    def packed_loss(self, batch: Batch) -> Any:
        return packed_loss(self, batch)

    def class_labels(self, data: Dataset) -> None:
        return None

    def check_inputs(self, batch: Batch) -> None:
        if batches.is_several(batch):
            require_texts(self, batch)
        elif checked(self.config, batch).ndim != 2:
            raise InputError(f"Rows of token ids need two axes, not shape {batch.shape}. See ju.lm.dataset.")

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        """What an audit sees of each text: its share of correct tokens as the output, and its mean loss per token."""
        scores = scored(self, unpacked(self, batch))
        accuracies = np.array([each.correct.mean() for each in scores]).reshape(-1, 1)
        return batches.pad((accuracies, np.array([-each.log_likelihood.mean() for each in scores])), size)


def require_language_model(model: Any) -> None:
    # A SISA ensemble of adapters has the members of the one model that they make.
    if not isinstance(getattr(model, "joined", model), LanguageModel):
        raise InputError(f"model must come from ju.lm.load, not be a {type(model).__name__}. Of a Result, pass .model.")


def before_end(model: LanguageModel, tokens: list[int]) -> list[int]:
    return tokens[: min((tokens.index(end) for end in end_tokens(model) if end in tokens), default=None)]


def end_tokens(model: LanguageModel) -> list[int]:
    return [end for end in dict.fromkeys((model.tokenizer.eos_id, *model.generation.ends)) if end is not None]
