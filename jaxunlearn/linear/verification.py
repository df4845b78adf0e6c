"""The audit's check of a linear model that claims to be exact."""

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import Verification
from jaxunlearn.curvature.convex.optimality import verify_optimum
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.linear.fitting import untrained
from jaxunlearn.linear.model import LinearModel, class_factors, design_of, objective_of, settings_of, share_of, theta_of
from jaxunlearn.training.comparison import OTHER_FUNCTION, same_form, same_function


@in_float64
def verify(original: LinearModel, unlearned: Model, change: Change, context: Context | None) -> Verification:
    if original.issued is not None:
        return Verification(None, "The original is certified, so its objective holds secret noise and is not exact.")
    if not isinstance(unlearned, LinearModel):
        return Verification(False, "The model is not a linear model, as the original is.", other_settings=True)
    if settings_of(unlearned) != settings_of(original):
        return Verification(
            False, "The model has another loss, penalty or class weights than the original.", other_settings=True
        )
    blank = untrained(change.after, *settings_of(original))
    if unlearned.labels != blank.labels or not same_form(unlearned.params, blank.params):
        return Verification(False, "The model's classes or outputs are not those of the data after the request.")
    if unlearned.counts not in (None, blank.counts):
        return Verification(False, "The counts of classes that the model would save are not of the remaining rows.")
    model = blank.replace(params=unlearned.params)
    if not same_function(model, unlearned, change) or (model.intercept_l2 is None and np.any(model.intercept)):
        return Verification(False, OTHER_FUNCTION)

    # Laid out anew, since the rows that a method left on the device are not the audit's own.
    objective = objective_of(model, change.after, design_of(model, change.after, inherit=False))
    earlier = theta_of(original) if original.labels == model.labels else None
    forgotten = None
    if earlier is not None and len(change.forget) and not change.columns:
        design = design_of(model, change.forget, inherit=False)
        forgotten = share_of(model, change.forget, design, class_factors(model, change.before))
    found = verify_optimum(objective, theta_of(model), earlier, forgotten)
    # A user's trainer may call a solver that stops early, as scikit-learn's do.
    return found._replace(other_settings=bool(unlearned.guarantee and unlearned.guarantee.rests_on))
