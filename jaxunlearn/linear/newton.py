"""The default for linear models."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import require_choice, require_count, require_number
from jaxunlearn.core.guarantee import EMPIRICAL
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.curvature.convex.bounds import norm
from jaxunlearn.curvature.convex.losses import LOG_LINK
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.curvature.convex.solver import MAX_STEPS, PROMISED
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear import update
from jaxunlearn.linear.fitting import plain_start
from jaxunlearn.linear.model import is_balanced, theta_of, with_theta

# The share of the rows up to which a request is small, and of the weights up to which its first step is trusted.
_FEW, _SHORT = 0.01, 0.1
# How far that step may move an output whose exponential is taken.
_MOST_EXPONENT = 5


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
    serves_additions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, below=1)
        require_count("max_steps", self.max_steps)
        require_choice("matrix_free", self.matrix_free, (True, False))

    def check(self, model: Any, change: Change) -> None:
        update.check(self, model.head if model.kind == "pipeline" else model, change, learns_classes=True)

    @in_float64
    def apply(self, model: Any, change: Change, context: Context) -> Outcome:
        if model.kind == "pipeline":
            from jaxunlearn.linear.pipelines.refit import served  # which loads scikit-learn

            return served(model, change, context.seed, **vars(self))
        work = update.Update(model, change)
        minimum = minimise_any(
            work.objective,
            _start(work),
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            inverse=None if work.refits else work.start.inverse,
            matrix_free=self.matrix_free,
        )
        exact = minimum.guarantee(self.tolerance)
        # The newest whole inverse is kept before any blocks, since `SecondOrder("stored")` needs one.
        inverses = filter(None, (minimum.inverse, work.start.inverse))
        inverse = min(inverses, key=lambda each: each.blocks_at is not None, default=None)
        return work.outcome(
            with_theta(work.start, minimum.theta, inverse=inverse),
            exact or EMPIRICAL,
            "ok" if exact else "target_not_reached",
            error=minimum.error,
            refit=work.refits,
            **vars(minimum.work),
        )


@np.errstate(all="ignore")
def _start(work: update.Update) -> np.ndarray:
    """The weights, or for a small request a step from them that its own rows give, which saves a pass over the rest."""
    model, theta, inverse, change = work.model, theta_of(work.start), work.start.inverse, work.change
    if model.loss_name in LOG_LINK:
        plain, objective = plain_start(work.start, change.after), work.objective
        # The exponential of a new row's output, or of one that has lost a column, may be vast or overflow.
        if (change.columns or len(change.replacement)) and not objective(theta)[0] < objective(plain)[0]:
            return plain
    small = len(change.forget) + len(change.replacement) <= _FEW * len(change.before)
    # Balanced weights move with any request, and so may the columns that an unpenalised model can tell apart.
    local = not (change.columns or is_balanced(model)) and model.l2 > 0 and work.start.labels == model.labels
    if not small or not local or inverse is None:
        return theta
    step = inverse(work.gradient_change()[1], roughly=True)
    overshoots = model.loss_name in LOG_LINK and not work.objective.movement(step) <= _MOST_EXPONENT
    return theta - step if norm(step) <= _SHORT * norm(theta) and not overshoots else theta
