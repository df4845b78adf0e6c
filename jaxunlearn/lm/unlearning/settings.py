"""The settings that every method for language models takes."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, TypeAlias

import optax

from jaxunlearn.core.errors import InputError, require_choice, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.training.loop import require_optimizer

RetainLoss: TypeAlias = Literal["kl", "js", "loss", "activations"]
_SEARCH = ("steps", "max_steps", "stop", "thresholds", "chunk", "retain_tokens")
_SCHEDULE = ("batch_size", "warmup_epochs", "weight_decay")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """
    Attributes:
        learning_rate: By default 5e-5, or 1e-5 with `epochs`, and ten times that for an adapter. The search uses Adam,
            with the betas (0.9, 0.98) of Jang et al. and no weight decay. With stop="text" it adapts the rate, but
            never exceeds one that is given.
        optimizer: Any optax transformation, in place of ours and its rates. It starts afresh for each chunk.
        epochs: Do not search, but go over the forget texts this many times, as the papers do. Whether the texts are
            forgotten is then not measured, and the status is never "ok".
        batch_size: With `epochs`, the forget texts in an update. Each comes with a retain text, drawn at random.
        warmup_epochs, weight_decay: With `epochs`, the optimiser is AdamW, with the gradient's norm clipped to 1. Its
            rate rises linearly for these epochs, and then falls linearly to zero.
        steps: The most updates, for each chunk. An update covers every text that is being pushed.
        max_steps: The most updates for the whole request, over all its chunks.
        stop: "text" rests each text while it is forgotten, and ends when all are. "mean" pushes all until their mean
            MA and EL are under the thresholds, as the paper does, which seldom forgets each. "never" takes every step.
        n: The length of the n-grams that the extraction likelihood EL_n compares.
        thresholds: (MA, EL_n), in place of the means over the validation texts.
        max_perplexity_increase: The share by which the perplexity on unseen text may rise, over all requests; None for
            no limit.
        chunk: Forget this many texts at a time, one chunk after another.
        retain: What holds the model on retain texts: its "kl" or "js" divergence from the original, their "loss", or
            None. `Rmu` takes "activations". If the data has no retain texts, the original model writes some.
        retain_weight, retain_tokens: The factor on that term, and about how many tokens a step of the search gives it.
        focus: Push only the tokens that are still the model's first choice, or that the search finds in a
            span that the model gives away.
        batch_tokens: The size of a micro-batch, which holds at least one window. It changes the memory that is
            needed, not the result.
        remat: Recompute each block in the backward pass, for less memory and a third more time.
    """

    learning_rate: float | None = None
    optimizer: optax.GradientTransformation | None = None
    epochs: int | None = None
    batch_size: int = 32
    warmup_epochs: int = 1
    weight_decay: float = 0.01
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
    batch_tokens: int | None = None
    remat: bool | None = None

    _RETAIN: ClassVar[tuple[RetainLoss | None, ...]] = ("kl", "js", "loss", None)

    def __post_init__(self) -> None:
        require_number("retain_weight", self.retain_weight)
        if self.learning_rate is not None:
            require_number("learning_rate", self.learning_rate)
        if self.optimizer is not None:
            require_optimizer(self.optimizer)
            if self.learning_rate is not None:
                raise InputError("An optimizer has its own rate. Set it there, and leave out learning_rate.")
        require_count("steps", self.steps, most=MOST_REPEATS)
        optional = [name for name in ("max_steps", "chunk", "batch_tokens") if getattr(self, name) is not None]
        for name in ("n", "retain_tokens", *optional):
            require_count(name, getattr(self, name))
        require_choice("focus", self.focus, (True, False))
        require_choice("remat", self.remat, (True, False, None))
        require_choice("stop", self.stop, ("text", "mean", "never"))
        require_choice("retain", self.retain, self._RETAIN)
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
        self._check_schedule()

    def _check_schedule(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("warmup_epochs", self.warmup_epochs, least=0)
        require_number("weight_decay", self.weight_decay, zero=True)
        if self.epochs is None:
            self._refuse(_SCHEDULE, "is for a fixed number of epochs. Pass epochs too, or leave it out.")
            return
        require_count("epochs", self.epochs, most=MOST_REPEATS)
        if self.warmup_epochs > self.epochs:
            raise InputError(f"warmup_epochs is {self.warmup_epochs}, but epochs is only {self.epochs}. Lower it.")
        self._refuse(_SEARCH, "is for the search, which epochs replaces. Leave out one of the two.")
        if self.optimizer is not None:
            self._refuse(("warmup_epochs", "weight_decay"), "is for our AdamW. Set it in your optimizer.")

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{name}={getattr(self, name)!r} {reason}")
