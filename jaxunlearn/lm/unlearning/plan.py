"""What a method tells the trainer: its loss on the forget tokens, and how it weighs them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.losses import LIKELIHOOD, Loss
from jaxunlearn.lm.unlearning.micro_batches import Weighted
from jaxunlearn.lm.unlearning.outputs import Outputs


class Visit(NamedTuple):
    """The forget texts of one update. `masks` say which targets of each are pushed, and none is all false."""

    texts: Sequence[Text]
    masks: Sequence[np.ndarray]
    current: Outputs
    original: Outputs

    @property
    def counts(self) -> np.ndarray:
        return np.array([mask.sum() for mask in self.masks])

    def likelihoods(self, outputs: Outputs) -> np.ndarray:
        """Each text's, summed over the targets that are pushed."""
        return np.array(
            [own[mask].sum() for own, mask in zip(outputs.likelihoods(self.texts), self.masks, strict=True)]
        )

    def weighted(self, factors: Any) -> list[Weighted]:
        """With one weight for all the pushed targets of each text."""
        rows = zip(self.texts, np.broadcast_to(factors, len(self.texts)), self.masks, strict=True)
        return [Weighted(text, factor * mask) for text, factor, mask in rows]


def by_token(visit: Visit) -> list[Weighted]:
    return visit.weighted(1 / visit.counts.sum())


def by_slope(visit: Visit, objective: Callable[..., jax.Array], *others: Any) -> list[Weighted]:
    """For `objective(log_likelihood, *others)`, over whole texts: its slope in each token's log-likelihood."""
    return visit.weighted(jax.grad(objective)(visit.likelihoods(visit.current), *others))


@dataclasses.dataclass(frozen=True)
class Plan:
    """
    Attributes:
        companions: For a forget text, the other texts of which `weigh` may add one to an update.
        depth, trainable: As in `Objective`.
        reweigh: The next retain weight, from the last one, the retain term's value and the epochs that were done.
        rates: The default learning rates for whole weights and for an adapter, if not the usual ones.
        diagnostics: What the method chose for itself.
    """

    loss: Loss = LIKELIHOOD
    weigh: Callable[[Visit], list[Weighted]] = by_token
    companions: Callable[[Text], Sequence[Text]] = lambda _: ()
    depth: int | None = None
    trainable: tuple[bool, ...] | None = None
    reweigh: Callable[[float, float, int], float] | None = None
    rates: tuple[float, float] | None = None
    diagnostics: Mapping[str, Any] = dataclasses.field(default_factory=dict)


# From the model, the forget texts and the seed.
Planner: TypeAlias = Callable[[LanguageModel, Sequence[Text], int], Plan]
