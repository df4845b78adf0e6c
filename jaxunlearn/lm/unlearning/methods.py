"""The methods that make a language model forget. Each is an objective, under the search or a fixed schedule.

In each, ℓ is a text's log-likelihood, summed over its n scored tokens, ℓ₀ is the original model's, and p is one
token's probability. The defaults suit the search, and `published` gives the papers'.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.tree_util import Partial

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, require_count, require_number
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.lora.adding import suppressing
from jaxunlearn.lm.lora.memory import returning_freed_memory
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning import misdirection
from jaxunlearn.lm.unlearning.losses import OfActivations, OfLikelihood, OfLogits
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.plan import Plan, Visit, by_slope, by_token
from jaxunlearn.lm.unlearning.refusals import REFUSALS, refusing
from jaxunlearn.lm.unlearning.request import require_texts_request
from jaxunlearn.lm.unlearning.schedule import scheduled
from jaxunlearn.lm.unlearning.search import Search
from jaxunlearn.lm.unlearning.settings import RetainLoss, Settings
from jaxunlearn.objectives.language import dpo, npo, simnpo
from jaxunlearn.objectives.tokens import ceu, jensun, pdu, satimp, undial, wga

_TOFU = {"epochs": 10, "retain": "loss", "retain_weight": 1.0, "focus": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextMethod(Settings):
    _PUBLISHED: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def published(cls, **changes: Any) -> Self:
        """The method as it is run on TOFU, with ten fixed epochs and its published settings, apart from `changes`."""
        return cls(**{**_TOFU, **cls._PUBLISHED, **changes})

    @property
    def needs(self) -> frozenset[str]:
        unguided = self.max_perplexity_increase is None and (self.stop == "never" or self.thresholds is not None)
        return frozenset(() if unguided or self.epochs else {"validation"})

    def check(self, model: Model, change: Change) -> None:
        require_texts_request(self, model, change)

    def apply(self, model: LanguageModel, change: Change, context: Context) -> Outcome:
        model = suppressing(model)
        with returning_freed_memory():
            if self.epochs:
                return scheduled(self, self._plan, model, change, context)
            return Search(self, self._plan, model, change, context).outcome()

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        """The forget term. The trainer adds the retain term."""
        return Plan()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradDiff(TextMethod):
    """Gradient difference (Liu et al., 2022): Σℓ / Σn, beside a retain term.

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

    _PUBLISHED: ClassVar = {"retain": None}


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

    _PUBLISHED: ClassVar = {"beta": 0.1}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        loss = partial(npo, beta=self.beta)
        return Plan(weigh=lambda visit: by_slope(visit, loss, visit.likelihoods(visit.original)))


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

    _PUBLISHED: ClassVar = {"beta": 4.5, "margin": 0.0, "retain_weight": 8.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)
        require_number("margin", self.margin, zero=True)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        loss = partial(simnpo, beta=self.beta, margin=self.margin)
        return Plan(weigh=lambda visit: by_slope(visit, loss, visit.counts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dpo(TextMethod):
    """DPO that prefers a refusal to each answer (Maini et al., 2024): (2/β) · mean softplus(β (ℓ − ℓ₀ − r + r₀)).

    r and r₀ are the log-likelihoods of the refusal. The method suits texts with a prompt, and conversations.

    Attributes:
        beta: As in `Npo`.
        refusals: One is drawn for a text each time that it is pushed. The default is 16 ways to say "I don't know".
    """

    beta: float = 0.005
    refusals: Sequence[str] = dataclasses.field(default=REFUSALS, repr=False)
    retain_weight: float = 200.0

    _PUBLISHED: ClassVar = {"beta": 0.1}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)
        if not isinstance(self.refusals, list | tuple) or not self.refusals or not all(map(_has_words, self.refusals)):
            raise InputError(f"refusals must be a list of strings that are not blank, not {self.refusals!r:.80}.")
        object.__setattr__(self, "refusals", tuple(self.refusals))

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        rng, slopes = np.random.default_rng([seed, 2]), jax.grad(partial(dpo, beta=self.beta), (0, 2))

        def weigh(answers: Visit) -> list[Weighted]:
            drawn = rng.integers(len(self.refusals), size=len(answers.texts)).tolist()
            texts = [refusing(model, text, self.refusals[at]) for text, at in zip(answers.texts, drawn, strict=True)]
            refusals = answers._replace(texts=texts, masks=[np.ones(text.targets, bool) for text in texts])
            models = answers.current, answers.original
            down, up = slopes(*map(answers.likelihoods, models), *map(refusals.likelihoods, models))
            return answers.weighted(down) + refusals.weighted(up)

        return Plan(weigh=weigh, companions=lambda text: [refusing(model, text, each) for each in self.refusals])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wga(TextMethod):
    """Weighted gradient ascent (Wang et al., 2025): mean p^β · log p, with no gradient through p^β."""

    beta: float = 1.0
    retain_weight: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        return Plan(OfLikelihood(Partial(wga, beta=float(self.beta))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SatImp(TextMethod):
    """SatImp (Yang et al., 2025): mean p^β₁ (1 − p)^β₂ · log p, with no gradient through the first two factors.

    Attributes:
        beta1, beta2: The published 5 and 1 hardly push a token that is certain, or one that is still the first choice
            at p = 0.3, so a memorised text would stay.
    """

    beta1: float = 1.0
    beta2: float = 0.1

    _PUBLISHED: ClassVar = {"beta1": 5.0, "beta2": 1.0, "retain_weight": 10.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta1", "beta2"):
            require_number(name, getattr(self, name), zero=True)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        return Plan(OfLikelihood(Partial(satimp, beta1=float(self.beta1), beta2=float(self.beta2))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Undial(TextMethod):
    """UNDIAL (Dong et al., 2025): distil from the original model, with β taken off the logit of each forget token.

    Attributes:
        beta: The published 10 leaves a token first if its logit led by more, as a memorised one often does.
    """

    beta: float = 30.0
    retain_weight: float = 5.0

    _PUBLISHED: ClassVar = {"beta": 10.0, "retain": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        return Plan(OfLogits(Partial(undial, beta=float(self.beta)), ("original", "tokens")))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CeU(TextMethod):
    """CE-U (Yang, 2025): the cross-entropy against the model's own distribution without the forget token.

    Attributes:
        skip: How many tokens at the start of each answer are not pushed. It is 1 in the published method.
    """

    skip: int = 0
    retain_weight: float = 5.0

    _PUBLISHED: ClassVar = {"skip": 1, "retain": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("skip", self.skip, least=0)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        if short := sum(text.longest <= self.skip for text in forget):
            raise InputError(f"skip={self.skip} leaves nothing to push in {short:,} of the texts. Lower it.")

        def weigh(visit: Visit) -> list[Weighted]:
            late = [_places_in_answers(text) >= self.skip for text in visit.texts]
            visit = visit._replace(masks=list(map(np.logical_and, visit.masks, late)))
            return by_token(visit) if visit.counts.any() else []

        return Plan(OfLogits(Partial(ceu), ("tokens",)), weigh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pdu(TextMethod):
    """Primal-dual unlearning (Entesari et al., 2025): mean (max logit − mean logit)², with a limit on the retain term.

    `retain_weight` is where the multiplier λ starts. After each step, λ ← max(0, λ + η (R − ε)), for the retain term R.

    Attributes:
        epsilon, dual_rate: ε and η. The default ε is for KL; with `retain="loss"`, set it above the model's loss.
        dual_warmup: The epochs for which λ stays as it is. Each step of the search counts as one.
    """

    epsilon: float = 0.05
    dual_rate: float = 200.0
    dual_warmup: int = 0
    retain_weight: float = 200.0

    _RETAIN: ClassVar = ("kl", "js", "loss")
    _PUBLISHED: ClassVar = {"epsilon": 0.3, "dual_rate": 5.0, "dual_warmup": 5, "retain_weight": 100.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epsilon", "dual_rate"):
            require_number(name, getattr(self, name), zero=True)
        require_count("dual_warmup", self.dual_warmup, least=0)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        def reweigh(weight: float, retain: float, epochs: int) -> float:
            return max(weight + self.dual_rate * (retain - self.epsilon), 0.0) if epochs >= self.dual_warmup else weight

        return Plan(OfLogits(Partial(pdu)), reweigh=reweigh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class JensUn(TextMethod):
    """JensUn (Singh et al., 2025): the Jensen-Shannon divergence from `target`, and from the original on retain texts.

    Attributes:
        target: Its tokens, repeated along each answer, are what the model should predict while it reads that answer.
    """

    target: str = "No idea"
    retain: RetainLoss | None = "js"

    _PUBLISHED: ClassVar = {"retain": "js"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _has_words(self.target):
            raise InputError(f"target must be a string that is not blank, not {self.target!r:.80}.")

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        labels = partial(np.take, model.tokenizer.encode(self.target), mode="wrap")

        def weigh(visit: Visit) -> list[Weighted]:
            return [each._replace(labels=labels(_places_in_answers(each.text))) for each in by_token(visit)]

        return Plan(OfLikelihood(Partial(jensun)), weigh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rmu(TextMethod):
    """Representation misdirection (Li et al., 2024): send one layer's activations on the forget texts to c · u.

    u is a random unit vector. On retain texts, the activations are held to the original's. Later blocks never run.
    The default learning rate is the paper's 5e-5, or 1e-3 for an adapter.

    Attributes:
        layer: The block whose output is steered, counted from 0. By default the last of the first quarter.
        coefficient: c. By default five times the median norm of those activations in the original model.
        blocks: How many blocks train, up to that one: their MLPs' last matrices, or all of an adapter that is in them.
    """

    layer: int | None = None
    coefficient: float | None = None
    blocks: int = 3
    retain: RetainLoss | None = "activations"
    # The target is far away, so a weight near 1 lets the retain texts' activations follow it.
    retain_weight: float = 100.0

    _RETAIN: ClassVar = ("activations", None)
    _PUBLISHED: ClassVar = {"retain": "activations", "retain_weight": 100.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("blocks", self.blocks)
        if self.layer is not None:
            require_count("layer", self.layer, least=0)
        if self.coefficient is not None:
            require_number("coefficient", self.coefficient)

    def check(self, model: Any, change: Change) -> None:
        super().check(model, change)
        misdirection.trainable(model, misdirection.layer_of(model, self.layer), self.blocks)

    def _plan(self, model: LanguageModel, forget: Sequence[Text], seed: int) -> Plan:
        layer = misdirection.layer_of(model, self.layer)
        coefficient = self.coefficient or misdirection.coefficient_of(self, model, forget, layer)
        direction = np.random.default_rng([seed, 2]).random(model.config.width, np.float32)
        return Plan(
            OfActivations(np.float32(coefficient) * direction / np.linalg.norm(direction)),
            lambda visit: visit.weighted(1 / (len(visit.texts) * visit.counts)),
            depth=layer + 1,
            trainable=misdirection.trainable(model, layer, self.blocks),
            rates=(5e-5, 1e-3),
            diagnostics={"layer": layer, "coefficient": coefficient},
        )


def _has_words(text: Any) -> bool:
    return isinstance(text, str) and bool(text.strip())


def _places_in_answers(text: Text) -> np.ndarray:
    """For each target, how many others its answer has before it."""
    return np.concatenate([np.arange(each.targets) for each in text.stretches()])
