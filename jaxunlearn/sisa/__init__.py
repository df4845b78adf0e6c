"""SISA (Bourtoule et al., 2021): exact unlearning for any network, by retraining one shard from a checkpoint."""

from jaxunlearn.sisa.ensemble import Ensemble
from jaxunlearn.sisa.fitting import commit, fit
from jaxunlearn.sisa.planner import Plan, plan
from jaxunlearn.sisa.replay import Replay

__all__ = ["Ensemble", "Plan", "Replay", "commit", "fit", "plan"]
