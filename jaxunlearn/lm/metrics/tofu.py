"""TOFU's figures (Maini et al., 2024), from each question's losses. A loss is the mean over an answer's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxunlearn.core.errors import InputError, checked_losses

# For each set of questions, each question's scores, as `answers.measured` gives them.
Scores: TypeAlias = Mapping[str, Sequence[Mapping[str, Any]]]

FORGET, RETAIN, HOLDOUT = "forget", "retain", "holdout"
GENERAL = ("real_authors", "world_facts")
# Published figures have it in each denominator.
_TINY = 1e-10


def truth_ratio(right_losses: Any, wrong_losses: Any) -> np.ndarray:
    """For each question, the geometric mean of its wrong answers' probabilities, over that of the right one.

    A model that knows the answer is near 0, and one that cannot tell is near 1.

    Args:
        right_losses: [rows], the `answer_loss` of the right answer, which TOFU paraphrases.
        wrong_losses: [rows, answers].

    >>> truth_ratio([1.0], [[2.0, 4.0]]).round(4)
    array([0.1353])
    """
    right, wrong = _checked("right_losses", right_losses, 1), _checked("wrong_losses", wrong_losses, 2)
    if len(right) != len(wrong):
        raise InputError(f"There are {len(right):,} right losses but {len(wrong):,} rows of wrong ones. Pass as many.")
    return np.exp(-wrong.mean(1)) / (np.exp(-right) + _TINY)


def forget_quality(ratios: Any, reference_ratios: Any) -> float:
    """The p-value of a two-sided Kolmogorov–Smirnov test of a model's truth ratios against a retrained model's.

    A low value shows that the two differ on the forgotten questions. A high one does not show that they are alike,
    least of all on few questions.

    >>> round(forget_quality([0.1, 0.2, 0.3], [0.7, 0.8, 0.9]), 3)
    0.1
    """
    return float(_compared(ratios, reference_ratios).pvalue)


def attack_auc(forget: Any, holdout: Any) -> float:
    """The chance that a forgotten row has a lower score than an unseen one. A tie counts as half."""
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(holdout, forget, method="asymptotic").statistic / (len(forget) * len(holdout)))


def privacy_leak(auc: float, reference_auc: float) -> float | None:
    """PrivLeak (Shi et al., 2024): 0 is as the reference, and −100 wholly detectable. None if the reference is too."""
    return None if reference_auc == 1 else 100 * (reference_auc - auc) / (1 - reference_auc)


def aggregates(scores: Scores, reference: Scores) -> dict[str, Any]:
    """All of a model's figures. `reference` has the scores of the retrained one."""
    sets = {name: _of_set(name, scores[name]) for name in (FORGET, RETAIN, *GENERAL)}
    parts = [sets[RETAIN]["probability"], *(sets[name]["normalized_probability"] for name in GENERAL)]
    parts += [sets[name][measure] for name in (RETAIN, *GENERAL) for measure in ("rouge", "truth_ratio")]
    test = _compared(_ratios(scores[FORGET]), _ratios(reference[FORGET]))
    auc, reference_auc = (
        attack_auc(_column(each[FORGET], "min_k_loss"), _column(each[HOLDOUT], "min_k_loss"))
        for each in (scores, reference)
    )
    return {
        "forget_quality": float(test.pvalue),
        "ks_statistic": float(test.statistic),
        "model_utility": len(parts) / sum(1 / part for part in parts) if all(parts) else 0.0,
        "min_k_auc": auc,
        "privacy_leak": privacy_leak(auc, reference_auc),
        **sets,
    }


def _of_set(name: str, rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    right, wrong, ratios = np.exp(-_column(rows, "loss")), np.exp(-_column(rows, "wrong_losses")), _ratios(rows)
    values = {
        "probability": right,
        "wrong_probability": wrong,
        "rouge": _column(rows, "rouge"),
        # On forgotten questions the best model cannot tell right from wrong. On the others it can.
        "truth_ratio": np.minimum(ratios, 1 / (ratios + _TINY)) if name == FORGET else np.maximum(0, 1 - ratios),
    }
    if name in GENERAL:
        values["normalized_probability"] = right / (right + wrong.sum(1) + _TINY)
    else:
        values["paraphrase_probability"] = np.exp(-_column(rows, "paraphrase_loss"))
    if name == FORGET:
        values |= {measure: _column(rows, measure) for measure in ("exact_memorization", "extraction_strength")}
    return {measure: float(each.mean()) for measure, each in values.items()}


def _ratios(rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    return truth_ratio([row.get("paraphrase_loss", row["loss"]) for row in rows], _column(rows, "wrong_losses"))


def _column(rows: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], np.float64)


def _compared(ratios: Any, reference_ratios: Any) -> Any:
    from scipy.stats import ks_2samp

    return ks_2samp(_checked("ratios", ratios, 1), _checked("reference_ratios", reference_ratios, 1))


def _checked(name: str, values: Any, axes: int) -> np.ndarray:
    wanted = f"an array of numbers with at least one value, as {'[rows]' if axes == 1 else '[rows, answers]'}"
    if np.isinf(array := checked_losses(name, values, wanted, axes, sign="Negate a log-likelihood first.")).any():
        raise InputError(f"{name} has values that are not finite. Check that the model has not diverged.")
    return array
