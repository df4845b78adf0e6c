"""The audit's check of a federated model that claims to be exact."""

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import Verification
from jaxunlearn.federated.methods.baselines import Retrain
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.training.verification import by_retraining


def verify(original: FederatedModel, unlearned: Model, change: Change, context: Context | None) -> Verification | None:
    """The original's own recipe and rounds, with the seed of the request."""
    record = original.record
    if context is None or record is None or None in (record.recipe, record.federation) or change.after.clients is None:
        return None
    return by_retraining(original, unlearned, change, Retrain().training(original), context, vouched=True)
