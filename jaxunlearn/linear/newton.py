"""The default for linear models."""

import dataclasses
from typing import ClassVar

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import require_choice, require_count, require_number
from jaxunlearn.core.guarantee import EMPIRICAL
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.linear import update
from jaxunlearn.linear.model import LinearModel, theta_of, with_theta
from jaxunlearn.linear.objective import in_float64
from jaxunlearn.linear.solver import MAX_STEPS, PROMISED, minimise


@dataclasses.dataclass(frozen=True, kw_only=True)
class Newton:
    """Iterate to the retrained optimum, in a few passes over the rows when the model has its inverse Hessian.

    It always goes on to rounding error, and the guarantee's tolerance is the distance that it could then prove.

    Attributes:
        tolerance: The largest such distance, relative to the weights, that counts as exact. A solve that cannot prove
            it is "empirical", with the status "target_not_reached", on which `unlearn` raises.
        max_steps: The most steps to take.
        matrix_free: Never build a Hessian. One of over 1 GiB is never built in any case.
    """

    tolerance: float = PROMISED
    max_steps: int = MAX_STEPS
    matrix_free: bool = False
    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, below=1)
        require_count("max_steps", self.max_steps)
        require_choice("matrix_free", self.matrix_free, (True, False))

    def check(self, model: Model, change: Change) -> None:
        update.check(self, model, change, learns_classes=True)

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work = update.Update(model, change)
        minimum = minimise(
            work.objective,
            theta_of(work.start),
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            inverse=work.start.inverse,
            matrix_free=self.matrix_free,
        )
        exact = minimum.guarantee(self.tolerance)
        return work.outcome(
            with_theta(work.start, minimum.theta, inverse=minimum.inverse),
            exact or EMPIRICAL,
            "ok" if exact else "target_not_reached",
            error=minimum.error,
            **vars(minimum.work),
        )
