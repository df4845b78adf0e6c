"""The method for a request, when the user names none. docs/results/deep.md has the measurements behind the choice."""

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Method
from jaxunlearn.deep.finetune import Finetune
from jaxunlearn.deep.neg_grad_plus import NegGradPlus


def default_method(change: Change | None) -> Method:
    deletes = change is None or len(change.forget) > len(change.replacement)
    return NegGradPlus() if deletes else Finetune()
