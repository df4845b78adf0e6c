"""The kinds of `model.optimizer`."""

from typing import Annotated, Literal, TypeAlias

import optax
from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxunlearn.experiment.config.section import Section

Fraction: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


class Sgd(Section):
    """Momentum, with a rate that rises over the `warmup` share of the steps and then follows a cosine to zero."""

    kind: Literal["sgd"]
    learning_rate: PositiveFloat = 0.1
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    warmup: Fraction = 0.1

    def build(self, steps: int) -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0.0, self.learning_rate, int(self.warmup * steps), steps)
        return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.sgd(schedule, self.momentum))


class Adam(Section):
    """A constant rate. The weight decay is decoupled, as in AdamW."""

    kind: Literal["adam"]
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0

    def build(self, steps: int) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate, weight_decay=self.weight_decay)


OptimizerKind: TypeAlias = Annotated[Sgd | Adam, Field(discriminator="kind")]
