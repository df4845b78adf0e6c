"""The settings that every method for language models takes."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import optax

from jaxunlearn.core.errors import InputError, require_choice, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.lm.inference.texts import BATCH_TOKENS
from jaxunlearn.training.loop import require_optimizer

RetainLoss: TypeAlias = Literal["kl", "loss"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """
    Attributes:
        learning_rate: Of Adam, with the betas (0.9, 0.98) of Jang et al. and no weight decay.
        optimizer: Any optax transformation, in place of that Adam and its rate. It starts afresh for each chunk.
        steps: The most updates, for each chunk. An update covers every text that is being pushed.
        max_steps: The most updates for the whole request, over all its chunks.
        stop: "text" rests each text while it is forgotten, and ends when all are. "mean" pushes all until their mean
            MA and EL are under the thresholds, as the paper does, which seldom forgets each. "never" takes every step.
        n: The length of the n-grams that the extraction likelihood EL_n compares.
        thresholds: (MA, EL_n), in place of the means over the validation texts.
        max_perplexity_increase: The share by which the validation perplexity may rise; None for no limit.
        chunk: Forget this many texts at a time, one chunk after another.
        retain: What holds the model on retain texts: "kl" from the original, their "loss", or None. If the data has
            no retain texts, the original model writes some.
        retain_weight, retain_tokens: The factor on that term, and about how many tokens each update gives it.
        focus: Push only the tokens that are still the model's first choice, or in a span that it gives away.
        batch_tokens: The size of a micro-batch, which holds at least one window. It changes the memory that is
            needed, not the result.
        remat: Recompute each block in the backward pass, for less memory and a third more time.
    """

    learning_rate: float = 5e-5
    optimizer: optax.GradientTransformation | None = None
    steps: int = 200
    max_steps: int | None = None
    stop: Literal["text", "mean", "never"] = "text"
    n: int = 10
    thresholds: tuple[float, float | None] | None = None
    max_perplexity_increase: float | None = 0.1
    chunk: int | None = None
    retain: RetainLoss | None = "kl"
    retain_weight: float = 1.0
    retain_tokens: int = 800
    focus: bool = False
    batch_tokens: int = BATCH_TOKENS
    remat: bool = False

    def __post_init__(self) -> None:
        for name in ("learning_rate", "retain_weight"):
            require_number(name, getattr(self, name))
        if self.optimizer is not None:
            require_optimizer(self.optimizer)
            if self.learning_rate != Settings.learning_rate:
                raise InputError("An optimizer has its own rate. Set it there, and leave out learning_rate.")
        require_count("steps", self.steps, most=MOST_REPEATS)
        optional = [name for name in ("max_steps", "chunk") if getattr(self, name) is not None]
        for name in ("n", "retain_tokens", "batch_tokens", *optional):
            require_count(name, getattr(self, name))
        for name in ("focus", "remat"):
            require_choice(name, getattr(self, name), (True, False))
        require_choice("stop", self.stop, ("text", "mean", "never"))
        require_choice("retain", self.retain, (*get_args(RetainLoss), None))
        if self.max_perplexity_increase is not None:
            require_number("max_perplexity_increase", self.max_perplexity_increase, zero=True)
        if isinstance(self.thresholds, Mapping):  # as an earlier result's diagnostics have them
            object.__setattr__(self, "thresholds", tuple(map(self.thresholds.get, ("memorization", "extraction"))))
        if self.thresholds is not None:
            if not isinstance(self.thresholds, tuple | list) or len(self.thresholds) != 2:
                raise InputError(f"thresholds must be a pair, (MA, EL), not {self.thresholds!r}.")
            memorization, extraction = self.thresholds
            # A run whose texts were too short for EL has no threshold for it.
            for value in (memorization, 0.0 if extraction is None else extraction):
                require_number("Each of thresholds", value, zero=True, below=1)
            object.__setattr__(self, "thresholds", tuple(self.thresholds))
