"""The methods that make a language model forget. Each is an objective, with shared settings and one search.

In each, ℓ is a text's log-likelihood, summed over its n scored tokens, and ℓ₀ is the original model's.
"""

import dataclasses
from typing import Any

import jax

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError, require_number
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.search import Search
from jaxunlearn.lm.unlearning.settings import RetainLoss, Settings
from jaxunlearn.objectives.language import grad_diff, npo, simnpo


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextMethod(Settings):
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
        return Search(self, self._loss, model, change, context).outcome()

    def _loss(self, likelihood: Any, original: Any, tokens: Any) -> jax.Array:
        """Over the texts that are being pushed. The step adds the retain term."""
        return grad_diff(likelihood, tokens)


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

    retain: RetainLoss | None = None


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
        return npo(likelihood, original, beta=self.beta)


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
        return simnpo(likelihood, tokens, beta=self.beta, margin=self.margin)
