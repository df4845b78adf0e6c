"""The audit's check of a pipeline that claims to be exact: every step is fitted again, with nothing cached."""

import scipy.sparse

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import Verification
from jaxunlearn.curvature.convex.optimality import verify_optimum
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.linear.model import settings_of, theta_of
from jaxunlearn.linear.pipelines.comparison import first_difference
from jaxunlearn.linear.pipelines.flows import Plain, as_matrix
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.linear.pipelines.last_step import Problem, retuned
from jaxunlearn.linear.pipelines.model import PipelineModel, transformed
from jaxunlearn.linear.pipelines.refit import fitted_steps
from jaxunlearn.linear.pipelines.settings import is_tuned, transformers
from jaxunlearn.linear.pipelines.slots import Slots
from jaxunlearn.linear.update import Update


@in_float64
def verify(original: PipelineModel, unlearned: Model, change: Change, context: Context | None) -> Verification:
    if not isinstance(unlearned, PipelineModel):
        return Verification(False, "The model is not a pipeline, as the original is.", other_settings=True)
    # A user's trainer stops where scikit-learn's solver does, and draws its own random numbers.
    trained = bool(unlearned.guarantee and unlearned.guarantee.rests_on)
    data, reading, own = change.after, original.fitted.reading, unlearned.fitted
    if own.reading != reading or unlearned.revoked != data.revoked:
        return Verification(False, "The model reads its rows in another way than a refit.", other_settings=trained)

    for sums in (False, True):
        # Any seed gives an honest refit, so the model's own word for it can do no harm.
        job = Job(data, reading, Slots.of(data), own.seed or 0)
        estimator, x = fitted_steps(original.fitted.estimator, job, sums=sums)
        # A mean that is tiny beside its column's values is mostly rounding error, unless it comes from exact sums.
        if not (differing := first_difference(own.estimator, estimator, whole=True)):
            break
    else:
        account = f"The {differing} is not what a refit on the data after the request gives."
        return Verification(False, account, other_settings=trained)
    head = Update(original.head, change).start
    head = retuned(head, estimator) if is_tuned(estimator) else head
    if settings_of(own.head) != settings_of(head):
        return Verification(False, "The last step has another loss or penalty than a refit.", other_settings=True)
    theta = theta_of(unlearned.head)
    if (own.head.labels, own.head.counts, unlearned.head.coef.shape[-1]) != (head.labels, head.counts, x.width):
        return Verification(False, "The last step's classes or features are not those of the data after the request.")

    # The model's steps agree with the refit's to rounding error, but the test of the gradient is finer than that.
    rows = as_matrix(transformed(reading.rows(data), transformers(own.estimator)))
    ours, theirs = (scipy.sparse.csr_array(each) for each in (rows, as_matrix(x.value)))
    agree = abs(ours - theirs).max() <= 1e-9 * abs(theirs).max()
    found = verify_optimum(Problem.of(head, Plain(job, rows if agree else x.value)).objective, theta, None, None)
    if not found.holds:
        return found._replace(other_settings=trained)
    return Verification(
        True, f"Every step was fitted again on the {len(data):,} remaining rows, and learnt the same. {found.account}"
    )
