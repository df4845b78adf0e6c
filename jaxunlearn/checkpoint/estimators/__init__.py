"""scikit-learn estimators as arrays for a checkpoint, and back, through skops. Nothing is ever unpickled."""

from jaxunlearn.checkpoint.estimators.archive import export_estimator, restore_estimator, saved_version
from jaxunlearn.checkpoint.estimators.state import held_by, state_digest

__all__ = ["export_estimator", "held_by", "restore_estimator", "saved_version", "state_digest"]
