"""Warnecke et al. (2023), the first-order update."""

import dataclasses
from typing import ClassVar

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import require_number
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.linear import update
from jaxunlearn.linear.model import LinearModel, with_theta


@dataclasses.dataclass(frozen=True)
class FirstOrder:
    """θ − rate · G, where G is the summed gradient of the replacement rows less that of the forget rows.

    It needs only the affected rows. Revoked columns go straight to their optimum.
    """

    rate: float
    needs: ClassVar[frozenset[str]] = frozenset()

    def __post_init__(self) -> None:
        require_number("rate", self.rate)

    def check(self, model: Model, change: Change) -> None:
        update.check(self, model, change)

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work = update.Update(model, change)
        theta, gradient_change, _ = work.gradient_change()
        return work.outcome(work.carried(with_theta(model, theta - self.rate * gradient_change)))
