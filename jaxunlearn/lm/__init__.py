"""Language models in Flax: forget a text, show that it cannot be extracted, and keep the model useful."""

from jaxunlearn.lm.data.passages import read_texts
from jaxunlearn.lm.data.rows import dataset
from jaxunlearn.lm.files import load, save
from jaxunlearn.lm.inference.sampling import DpDecoding, LogitMixing
from jaxunlearn.lm.lora.adding import with_lora
from jaxunlearn.lm.metrics.answers import answer_loss, extraction_strength, rouge_recall
from jaxunlearn.lm.metrics.membership import log_perplexity, min_k, min_k_plus_plus, zlib_ratio
from jaxunlearn.lm.metrics.memorization import extraction_likelihood, memorization_accuracy, perplexity
from jaxunlearn.lm.metrics.readers import read_choices, read_completions, read_dialogues
from jaxunlearn.lm.metrics.tasks import Choice, Completion, Dialogue, choice_accuracy, completion_accuracy, dialogue_f1
from jaxunlearn.lm.metrics.tofu import forget_quality, truth_ratio
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.edit.method import SpanEdit
from jaxunlearn.lm.unlearning.methods import (
    CeU,
    Dpo,
    GradDiff,
    GradientAscent,
    JensUn,
    Npo,
    Pdu,
    Rmu,
    SatImp,
    SimNpo,
    Undial,
    Wga,
)

__all__ = [
    "CeU",
    "Choice",
    "Completion",
    "Dialogue",
    "DpDecoding",
    "Dpo",
    "GradDiff",
    "GradientAscent",
    "JensUn",
    "LanguageModel",
    "LogitMixing",
    "Npo",
    "Pdu",
    "Rmu",
    "SatImp",
    "SimNpo",
    "SpanEdit",
    "Undial",
    "Wga",
    "answer_loss",
    "choice_accuracy",
    "completion_accuracy",
    "dataset",
    "dialogue_f1",
    "extraction_likelihood",
    "extraction_strength",
    "forget_quality",
    "load",
    "log_perplexity",
    "memorization_accuracy",
    "min_k",
    "min_k_plus_plus",
    "perplexity",
    "read_choices",
    "read_completions",
    "read_dialogues",
    "read_texts",
    "rouge_recall",
    "save",
    "truth_ratio",
    "with_lora",
    "zlib_ratio",
]
