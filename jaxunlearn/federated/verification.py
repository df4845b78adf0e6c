"""The audit's check of a federated model that claims to be exact."""

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import Verification
from jaxunlearn.federated.methods.baselines import Retrain
from jaxunlearn.federated.methods.restart import Restart, default_method
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.training.verification import by_retraining


def verify(original: FederatedModel, unlearned: Model, change: Change, context: Context | None) -> Verification | None:
    """The default's short run or else the whole training, by the original's own settings and the request's seed."""
    record = original.record
    if context is None or record is None or None in (record.recipe, record.federation) or change.after.clients is None:
        return None
    methods: list[Restart | Retrain] = [default_method(change.classes), default_method(), Retrain()]
    for method in dict.fromkeys(methods):
        training = method.training(original)
        assert training is not None
        if (found := by_retraining(original, unlearned, change, training, context, vouched=True)).holds:
            break
    return found
