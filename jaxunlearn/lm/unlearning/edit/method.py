"""The default method for language models."""

import dataclasses
from typing import Any, Self

import jax

from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice, require_count, require_number
from jaxunlearn.core.history import drift_of
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.lora.adding import suppressing
from jaxunlearn.lm.lora.memory import returning_freed_memory
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.sharding import shardings
from jaxunlearn.lm.unlearning.budget import Allowance
from jaxunlearn.lm.unlearning.edit.basis import Bases
from jaxunlearn.lm.unlearning.edit.layers import Edited
from jaxunlearn.lm.unlearning.edit.rounds import Rounds
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.progress import Progress
from jaxunlearn.lm.unlearning.request import Texts, require_reference, require_texts_request
from jaxunlearn.lm.unlearning.spans.verdict import concluded, require_untaught
from jaxunlearn.lm.unlearning.spans.watch import Watch, reading_shape
from jaxunlearn.training.loop import progress_bar
from jaxunlearn.training.search import Budget


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpanEdit:
    """Takes each span that the model knows too well to where a model that never saw it would be. This is the default.

    It edits a few matrices, in directions that other text hardly uses. It then tries to draw the spans out, and edits
    again wherever that works.

    Attributes:
        reference: A model with the same tokenizer that never saw the texts. Without one, its losses are estimated.
        earlier: Texts of earlier requests, from `ju.lm.dataset`. They are checked too, and removed again if need be.
        steps: The most updates, over all rounds.
        max_perplexity_increase: The share by which the perplexity on unseen text may rise, over all requests; None for
            no limit.
        batch_tokens, remat: As for the other methods, they change the memory that is needed.
    """

    reference: LanguageModel | None = dataclasses.field(default=None, repr=False)
    earlier: Dataset | None = dataclasses.field(default=None, repr=False)
    steps: int = 100
    max_perplexity_increase: float | None = 0.1
    batch_tokens: int | None = None
    remat: bool | None = None

    def __post_init__(self) -> None:
        if self.reference is not None and not isinstance(self.reference, LanguageModel):
            raise InputError(f"reference must come from ju.lm.load, not be a {type(self.reference).__name__}.")
        if self.earlier is not None:
            require_dataset("earlier", self.earlier)
        require_count("steps", self.steps, most=MOST_REPEATS)
        if self.max_perplexity_increase is not None:
            require_number("max_perplexity_increase", self.max_perplexity_increase, zero=True)
        if self.batch_tokens is not None:
            require_count("batch_tokens", self.batch_tokens)
        require_choice("remat", self.remat, (True, False, None))

    def __getstate__(self) -> dict[str, Any]:
        if self.reference is not None or self.earlier is not None:
            raise UnsupportedError("A SpanEdit with reference or earlier is never pickled. Pickle result.method.")
        return vars(self)

    @property
    def as_recorded(self) -> Self:
        """For the result, which must not keep forgotten text or a second model alive."""
        return dataclasses.replace(self, reference=None, earlier=None)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(() if self.max_perplexity_increase is None else {"validation"})

    def check(self, model: Model, change: Change) -> None:
        require_texts_request(self, model, change)
        if self.reference is not None:
            require_reference(model, self.reference)

    def apply(self, model: LanguageModel, change: Change, context: Context) -> Outcome:
        with returning_freed_memory():
            return self._applied(model, change, context)

    def _applied(self, model: LanguageModel, change: Change, context: Context) -> Outcome:
        earlier = [] if self.earlier is None else texts_of(model, self.earlier)
        texts = Texts.of(model, change, context, earlier)
        watched = [*texts.forget, *earlier]
        placed: Any = (suppressing(model), self.reference)
        placed, reference = placed if context.mesh is None else jax.device_put(placed, shardings(placed, context.mesh))
        edited = Edited.of(placed)
        shape, remat = reading_shape(self, model, watched)
        original = Outputs(edited.model, shape)
        allowance = Allowance(original, texts.validation, self.max_perplexity_increase, drift_of(model))
        bases, given = Bases(original), (original, watched, texts.retain, allowance.steering)
        watch = Watch(*given, seed=context.seed, reference=reference, read_general=bases.avoid)
        require_untaught(watch, change)
        steps = Budget(self.steps)
        with progress_bar(None, "Unlearning", context.progress) as bar:
            new, findings = Rounds(watch, steps, remat, Progress(bar)).run(edited, bases)
        del bases  # its keys may take hundreds of megabytes
        outcome = concluded(new if steps.spent else model, watch, findings, allowance, change, {"steps": steps.spent})
        return dataclasses.replace(outcome, model=edited.returned(outcome.model)) if steps.spent else outcome
