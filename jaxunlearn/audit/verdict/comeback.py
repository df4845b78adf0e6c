"""Whether forgotten rows come back when a network trains on the retain rows only, as it may well do in use."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxunlearn.audit.attacks.relearn import trained_on
from jaxunlearn.audit.reporting.figures import Comeback, Figure, Part
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Groups, Roles, evenly
from jaxunlearn.audit.scoring.scores import RowScores, classes_of, row_scores
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import Evidence, aucs, row_errors
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, SourceError, UnsupportedError
from jaxunlearn.core.models.model import Model

_STEPS, _RATE, _BATCH = 100, 1e-3, 64
_MOST_REFERENCES = 4
_MOST_ROWS = 1_000
_MARGINS = {"rows": 0.01, "classes": 0.05}
_TITLES: dict[Part, str] = {
    "rows": "the AUC of the loss attack",
    "classes": "the accuracy on the rows of the forgotten classes",
}


class Relearned(NamedTuple):
    figures: dict[str, Comeback]
    evidence: list[Evidence]


@dataclasses.dataclass
class Relearner:
    """Trains the original and the references on once, and then any number of unlearned models."""

    original: Model
    references: Sequence[Model]
    retain: Dataset
    rows: Groups[Dataset]
    roles: Roles
    settings: Settings
    _known: list[list[dict[str, RowScores]]] = dataclasses.field(default_factory=list)

    def __call__(self, unlearned: Model) -> Relearned | str:
        """What came back, or why that was not tried."""
        if not self.settings.internals:
            return "It was not asked for."
        if not (self.original.is_network and unlearned.is_network):
            return "It applies to a single network."
        if len(self.references) < 2 or self.retain.partial or not len(self.retain):
            return "It needs the retain rows, and two references that were kept as models."
        if not (groups := self._groups()):
            return f"It needs {FEWEST_ROWS} deleted rows, and as many like holdout rows."
        try:
            known = self.original, *self.references[:_MOST_REFERENCES]
            self._known = self._known or [self._scores(model, groups) for model in known]
            moments = list(zip(self._scores(unlearned, groups), *self._known, strict=True))
        except SourceError:
            raise  # the check applies, so a verdict without it could be a false pass
        except (UnsupportedError, InputError) as error:
            return str(error)
        found = Relearned({}, [])
        for part, title in _TITLES.items():
            if part in groups:
                (before, _), (after, errors) = (_measured(part, moment) for moment in moments)
                found.figures[part] = Comeback(title, _STEPS, Figure.of(before), Figure.of(after))
                title += f" after {_STEPS} steps on retain rows"
                # A subset of its own, so it can fail a model but is no positive control for the model as it stands.
                name, subset = f"{part}_relearned", f"the {part} after relearning"
                found.evidence.append(Evidence(name, title, part, after, errors, _MARGINS[part], subset=subset))
        return found

    def _groups(self) -> dict[str, Dataset]:
        roles, groups = self.roles, dict[str, Dataset]()
        if min(roles.single.sum(), roles.compared.sum()) >= FEWEST_ROWS:
            groups |= {"rows": self.rows.forget[roles.single], "unseen": self.rows.holdout[roles.compared]}
        if roles.in_class.sum() >= FEWEST_ROWS:
            groups["classes"] = self.rows.forget[roles.in_class]
        return {name: rows[evenly(len(rows), _MOST_ROWS)] for name, rows in groups.items()}

    def _scores(self, model: Model, groups: dict[str, Dataset]) -> list[dict[str, RowScores]]:
        """Before and after."""
        classes = classes_of(model, self.rows.forget)
        with trained_on(model, self.retain, _RATE, _BATCH, self.settings.seed) as after:
            both = model, after(_STEPS)
            return [{name: row_scores(each, rows, classes) for name, rows in groups.items()} for each in both]


def _measured(part: Part, models: Sequence[dict[str, RowScores]]) -> tuple[np.ndarray, list[float]]:
    if part == "rows":
        values, sides = aucs(*(-np.stack([model[name].losses for model in models]) for name in ("rows", "unseen")))
        return values, row_errors(*sides)
    correct = np.stack([model["classes"].correct for model in models]).astype(float)
    return correct.mean(axis=1), row_errors(correct)
