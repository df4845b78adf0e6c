"""The kinds of `optimizer`, for a model and for a method."""

from typing import Annotated, Any, Literal, TypeAlias

import optax
from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxunlearn.experiment.config.section import Section

Fraction: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


class ConstantSgd(Section):
    kind: Literal["sgd"]
    learning_rate: PositiveFloat = 0.1
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 5e-4

    def build(self, steps: int | None = None) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.sgd(self._rate(steps), self.momentum))

    def _rate(self, steps: Any) -> optax.ScalarOrSchedule:
        return self.learning_rate


class Sgd(ConstantSgd):
    """Momentum, with a rate that rises over the `warmup` share of the steps and then follows a cosine to zero."""

    warmup: Fraction = 0.1

    def _rate(self, steps: Any) -> optax.ScalarOrSchedule:
        return optax.warmup_cosine_decay_schedule(0.0, self.learning_rate, int(self.warmup * steps), steps)


class Adam(Section):
    """A constant rate. The weight decay is decoupled, as in AdamW."""

    kind: Literal["adam"]
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0

    def build(self, steps: int | None = None) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate, weight_decay=self.weight_decay)


OptimizerKind: TypeAlias = Annotated[Sgd | Adam, Field(discriminator="kind")]
# A method may stop when it likes, so there is no number of steps to spread a schedule over.
ConstantOptimizerKind: TypeAlias = Annotated[ConstantSgd | Adam, Field(discriminator="kind")]
