"""The method for a request, when the user names none. docs/results/rows.md and deep.md have the measurements."""

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.methods.neg_grad_plus import NegGradPlus
from jaxunlearn.deep.methods.restart import Restart, in_place
from jaxunlearn.training.recipe import starts_trained


def default_method(model: Model, change: Change | None) -> Method:
    if change is None:
        return NegGradPlus()
    deletes_rows = len(change.forget) > len(change.replacement) and not change.classes
    return Restart() if deletes_rows and not change.after.partial and _can_start_again(model) else in_place(change)


def _can_start_again(model: Model) -> bool:
    if (recipe := model.trained_by) is not None:
        # Going back to trained weights would leave the rows in them, and undo earlier requests.
        return not starts_trained(recipe)
    # A restart would throw away pretraining, or what was done to the weights after their recipe.
    return model.reader is None and model.credit is None
