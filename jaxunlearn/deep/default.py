"""The method for a request, when the user names none. docs/results/rows.md and deep.md have the measurements."""

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Method
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.neg_grad_plus import NegGradPlus
from jaxunlearn.deep.restart import Restart, in_place


def default_method(model: Model, change: Change | None) -> Method:
    if change is None:
        return NegGradPlus()
    deletes_rows = len(change.forget) > len(change.replacement) and not change.classes
    # The rows may be in the weights that it was loaded with, where only an edit of those can reach them.
    is_pretrained = model.reader is not None and model.trained_by is None
    return Restart() if deletes_rows and not (change.after.partial or is_pretrained) else in_place(change)
