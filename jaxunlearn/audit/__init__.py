"""Evidence about whether a model has forgotten. The yardstick is always a model retrained without the rows."""

from jaxunlearn.audit.attack import AttackResult, loss_attack
from jaxunlearn.audit.losses import per_sample_loss

__all__ = ["AttackResult", "loss_attack", "per_sample_loss"]
