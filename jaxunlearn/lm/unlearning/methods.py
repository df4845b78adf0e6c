"""The losses that make a language model forget. They share their settings, their loop and their stopping rule.

In each, ℓ is a text's log-likelihood, summed over its n scored tokens, and ℓ₀ is the original model's.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice, require_count, require_number
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.texts import BATCH_TOKENS
from jaxunlearn.lm.unlearning.step import Anchor


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextMethod:
    """
    Attributes:
        learning_rate: Of Adam, with the betas (0.9, 0.98) of Jang et al. and no weight decay.
        steps: The most updates, for each chunk. An update covers every text that is being pushed.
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
    steps: int = 200
    stop: Literal["text", "mean", "never"] = "text"
    n: int = 10
    thresholds: tuple[float, float | None] | None = None
    max_perplexity_increase: float | None = 0.1
    chunk: int | None = None
    retain: Anchor | None = "kl"
    retain_weight: float = 1.0
    retain_tokens: int = 800
    focus: bool = False
    batch_tokens: int = BATCH_TOKENS
    remat: bool = False

    def __post_init__(self) -> None:
        for name in ("learning_rate", "retain_weight"):
            require_number(name, getattr(self, name))
        require_count("steps", self.steps, most=MOST_REPEATS)
        for name in ("n", "retain_tokens", "batch_tokens", *(["chunk"] if self.chunk is not None else [])):
            require_count(name, getattr(self, name))
        for name in ("focus", "remat"):
            require_choice(name, getattr(self, name), (True, False))
        require_choice("stop", self.stop, ("text", "mean", "never"))
        require_choice("retain", self.retain, (*get_args(Anchor), None))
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

    @property
    def needs(self) -> frozenset[str]:
        unguided = self.max_perplexity_increase is None and (self.stop == "never" or self.thresholds is not None)
        return frozenset(() if unguided else {"validation"})

    def check(self, model: Model, change: Change) -> None:
        name = f"ju.lm.{type(self).__name__}"
        if not isinstance(model, LanguageModel):
            raise UnsupportedError(f"{name} serves a model from ju.lm.load. Use {model.alternatives(change)}.")
        if len(change.replacement) or change.columns:
            raise UnsupportedError(f"{name} forgets whole texts. Name them with ju.Request.rows or subjects.")

    def apply(self, model: LanguageModel, change: Change, context: Context) -> Outcome:
        from jaxunlearn.lm.unlearning.run import Run

        return Run(self, model, change, context).outcome()

    def _loss(self, likelihood: Any, original: Any, tokens: Any) -> jax.Array:
        """Over the texts that are being pushed; by default the mean log-likelihood of their tokens."""
        return likelihood.sum() / tokens.sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradDiff(TextMethod):
    """Gradient difference (Liu et al., 2022): Σℓ / Σn, beside a retain term. This is the default method.

    It focuses, since a token that is no longer predicted needs no more pushing, and pushing it is what costs utility.
    """

    retain_weight: float = 5.0
    focus: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientAscent(TextMethod):
    """Knowledge unlearning (Jang et al., 2023): Σℓ / Σn, with nothing to hold the rest of the model.

    The paper's recipe is `stop="mean", max_perplexity_increase=None`.
    """

    retain: Anchor | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Npo(TextMethod):
    """Negative preference optimisation (Zhang et al., 2024): (2/β) · mean softplus(β (ℓ − ℓ₀)).

    Unlike gradient ascent it is bounded below, so a text stops pulling once it is some 1/β nats less likely.

    Attributes:
        beta: The paper's 0.1 suits short answers. A memorised passage must lose hundreds of nats, hence this default.
    """

    beta: float = 0.005
    # The loss is a sum over a text's tokens, and the retain term is a mean.
    retain_weight: float = 200.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)

    def _loss(self, likelihood: Any, original: Any, tokens: Any) -> jax.Array:
        return 2 / self.beta * jnp.mean(jax.nn.softplus(self.beta * (likelihood - original)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimNpo(TextMethod):
    """NPO with no reference (Fan et al., 2024): (2/β) · mean softplus(β (ℓ/n + margin)).

    Attributes:
        beta, margin: A text stops pulling once its loss per token is some 1/β above `margin`. The published 4.5 and 0
            would stop well before a memorised text reached the loss of unseen ones.
    """

    beta: float = 1.0
    margin: float = 3.0
    retain_weight: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)
        require_number("margin", self.margin, zero=True)

    def _loss(self, likelihood: Any, original: Any, tokens: Any) -> jax.Array:
        return 2 / self.beta * jnp.mean(jax.nn.softplus(self.beta * (likelihood / tokens + self.margin)))
