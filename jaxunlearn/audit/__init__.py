"""Evidence about whether a model has forgotten. The yardstick is always a model retrained without the rows."""

from typing import TYPE_CHECKING

from jaxunlearn.core.lazy import lazy_names

if TYPE_CHECKING:
    from jaxunlearn.audit.canary import Exposure, exposure
    from jaxunlearn.audit.evaluation import evaluate
    from jaxunlearn.audit.forgetting import forgetting_score
    from jaxunlearn.audit.inversion import invert
    from jaxunlearn.audit.losses import per_sample_loss
    from jaxunlearn.audit.membership import lira, rmia
    from jaxunlearn.audit.plain import evaluate_scores
    from jaxunlearn.audit.probe import linear_probe
    from jaxunlearn.audit.relearn import anamnesis_index, relearn_target, relearn_time
    from jaxunlearn.audit.report import Report, save_comparison
    from jaxunlearn.audit.retrained import references
    from jaxunlearn.audit.roc import separation
    from jaxunlearn.audit.scores import logit_confidence
    from jaxunlearn.audit.shadow import shadows
    from jaxunlearn.audit.starting_kit import AttackResult, loss_attack

__all__ = [
    "AttackResult",
    "Exposure",
    "Report",
    "anamnesis_index",
    "evaluate",
    "evaluate_scores",
    "exposure",
    "forgetting_score",
    "invert",
    "linear_probe",
    "lira",
    "logit_confidence",
    "loss_attack",
    "per_sample_loss",
    "references",
    "relearn_target",
    "relearn_time",
    "rmia",
    "save_comparison",
    "separation",
    "shadows",
]

__getattr__ = lazy_names(
    __name__,
    {
        "canary": ["Exposure", "exposure"],
        "evaluation": ["evaluate"],
        "forgetting": ["forgetting_score"],
        "inversion": ["invert"],
        "losses": ["per_sample_loss"],
        "membership": ["lira", "rmia"],
        "plain": ["evaluate_scores"],
        "probe": ["linear_probe"],
        "relearn": ["anamnesis_index", "relearn_target", "relearn_time"],
        "report": ["Report", "save_comparison"],
        "retrained": ["references"],
        "roc": ["separation"],
        "scores": ["logit_confidence"],
        "shadow": ["shadows"],
        "starting_kit": ["AttackResult", "loss_attack"],
    },
)


def __dir__() -> list[str]:
    return __all__
