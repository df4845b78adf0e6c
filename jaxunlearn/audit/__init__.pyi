from .attacks.canary import Exposure as Exposure, exposure as exposure
from .attacks.epsilon import epsilon_bound as epsilon_bound
from .attacks.forgetting import forgetting_score as forgetting_score
from .attacks.inversion import invert as invert
from .attacks.membership import lira as lira, rmia as rmia
from .attacks.probe import linear_probe as linear_probe
from .attacks.relearn import (
    anamnesis_index as anamnesis_index,
    relearn_target as relearn_target,
    relearn_time as relearn_time,
)
from .attacks.roc import separation as separation
from .attacks.starting_kit import AttackResult as AttackResult, loss_attack as loss_attack
from .evaluation import evaluate as evaluate
from .from_scores import evaluate_scores as evaluate_scores
from .reference_models.references import references as references
from .reference_models.shadows import shadows as shadows
from .reporting.provenance import model_hash as model_hash
from .reporting.record import Record as Record
from .reporting.report import Report as Report, save_comparison as save_comparison
from .scoring.scores import logit_confidence as logit_confidence, per_sample_loss as per_sample_loss
