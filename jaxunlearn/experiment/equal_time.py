"""The baseline of an approximate method: a short retrain, which is exact, given the time that the method took."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxunlearn.audit.scoring.rows import flat_labels
from jaxunlearn.audit.scoring.scores import classes_of, row_scores
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.unlearn import Result
from jaxunlearn.experiment.timing import Timing, measure
from jaxunlearn.training.recipe import Recipe
from jaxunlearn.training.retrain import Retrain
from jaxunlearn.training.short import EPOCH_COST

Baseline: TypeAlias = dict[str, Any]

# Epochs are whole and clocks are noisy, so this much more still counts as the same time.
_LEEWAY = 1.2
_FIGURES = ("seconds", "accuracy", "loss", "lead", "lead_error")


@dataclasses.dataclass
class EqualTime:
    """Methods that take about as long share one short retrain.

    Attributes:
        serve: Runs a method on the request.
        full: Of the whole recipe, by `serve`.
        classes: Those that the request forgets, whose holdout rows are left out.
    """

    recipe: Recipe
    serve: Callable[[Retrain], Result]
    full: Timing
    holdout: Dataset
    classes: Sequence[Any]
    _runs: dict[int, Timing | None] = dataclasses.field(default_factory=dict)

    def against(self, method: Timing) -> Baseline | None:
        """None if the method is exact itself, or quicker than one epoch, or if no holdout row can judge it."""
        rows = self.holdout[~np.isin(flat_labels(self.holdout.y), self.classes)] if self.classes else self.holdout
        if method.value.guarantee.kind == "exact" or self.recipe.is_shortened or not len(rows):
            return None
        allowed = _LEEWAY * method.typical

        def fitting(epoch: float) -> int:
            return min(round(method.typical / epoch), math.floor(allowed / epoch), self.recipe.epochs - 1)

        if self.full.typical <= method.typical:
            epochs = self.recipe.epochs
        elif not (epochs := fitting(EPOCH_COST * self.full.typical / self.recipe.epochs)):
            return None
        # What a short epoch really costs, with its share of the call's overhead, shows only once it has run.
        while (short := self._run(epochs)) is not None and short.typical > allowed and epochs > 1:
            epochs = max(fitting(short.typical / epochs), 1)
        if short is None:
            return {"epochs": epochs, **dict.fromkeys(_FIGURES), "wins": False}
        figures = {"seconds": short.typical} | _compared(short.value.model, method.value.model, rows)
        # An infinite lead, over a wrecked model, has no error.
        wins = short.typical <= allowed and figures["lead"] + np.nan_to_num(figures["lead_error"]) >= 0
        finite = {key: figures[key] if math.isfinite(figures[key]) else None for key in _FIGURES}
        return {"epochs": epochs, **finite, "wins": bool(wins)}

    def _run(self, epochs: int) -> Timing | None:
        """None if it diverges, as it may at its higher rate."""
        if epochs == self.recipe.epochs:
            return self.full
        if epochs not in self._runs:
            method = Retrain(self.recipe.shortened(epochs / self.recipe.epochs))
            try:
                timings = measure({"": lambda _: self.serve(method)}, repeats=min(len(self.full.samples), 1))
            except SolverError:
                timings = {}
            self._runs[epochs] = timings.get("")
        return self._runs[epochs]


def _compared(short: Model, method: Model, rows: Dataset) -> dict[str, float]:
    """Row by row, since the two models find the same rows hard. The lead is in accuracy, or else in loss."""
    ours, theirs = (row_scores(model, rows, classes_of(model, rows)) for model in (short, method))
    with np.errstate(invalid="ignore"):
        leads = theirs.losses - ours.losses if ours.correct is None else ours.correct.astype(float) - theirs.correct
        return {
            "accuracy": math.nan if ours.correct is None else float(ours.correct.mean()),
            "loss": float(ours.losses.mean()),
            "lead": float(leads.mean()),
            "lead_error": float(leads.std() / math.sqrt(len(leads))),
        }


def quality(baseline: Baseline) -> str:
    """For a table's cell."""
    if baseline["accuracy"] is not None:
        return f"{baseline['accuracy']:.4f}"
    return "diverged" if baseline["loss"] is None else f"{baseline['loss']:.4g}"


def wins(baselines: Mapping[str, Baseline | None]) -> str:
    """Says which of the methods with those names the short retrain beat; empty if none."""
    beaten = [f"{name}{_margin(each)}" for name, each in baselines.items() if each and each["wins"]]
    opening = "The short retrain wins. In the same time it is exact, and as good on holdout rows as"
    return f"{opening} {'; '.join(beaten)}. Use ju.Retrain(recipe.shortened(share)) instead." if beaten else ""


def _margin(baseline: Baseline) -> str:
    lead, error = baseline["lead"], baseline["lead_error"]
    if lead is None or error is None:
        return ""
    if baseline["accuracy"] is None:
        return f" (loss {-lead:+z.3g}, standard error {error:.3g})"
    return f" ({100 * lead:+z.1f} points, standard error {100 * error:.1f})"
