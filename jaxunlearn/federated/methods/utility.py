"""What a restarted model lacks of the old one's accuracy: on the server's validation rows, or else on the clients'."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import output_shape
from jaxunlearn.core.models.scoring import is_classifier
from jaxunlearn.federated.messages import Exchange, Query, Statistics, class_numbers
from jaxunlearn.federated.model import FederatedModel, record_of
from jaxunlearn.federated.server.rounds import Server
from jaxunlearn.training.judge import Check
from jaxunlearn.training.scores import Scores, score
from jaxunlearn.training.utility import CLASS_HARMED, UNMEASURED, covers, harms_a_class, utility_lost

_SURVEY_STREAM, _MOST_SURVEYED = 4, 64


class Utility(NamedTuple):
    """
    Attributes:
        doubt: Why the check, even if it passes, does not show that the model is as good as the old one.
        suffices: Nothing that was measured calls for more training.
    """

    check: Check
    doubt: str | None
    suffices: bool


@dataclasses.dataclass
class Yardstick:
    """The old model is scored as if it could not predict the forgotten classes, as a retrain cannot.

    Attributes:
        old: With the request in its record.
        remaining: The clients' rows, if they are simulated. Only their labels are read.
    """

    server: Server
    old: FederatedModel
    validation: Dataset | None
    remaining: Dataset | None
    max_drop: float
    max_loss_increase: float
    _reports: dict[str, Statistics] | None = None

    def __post_init__(self) -> None:
        if self.validation is not None and (labels := self.old.class_labels(self.validation)) is not None:
            class_numbers("classes", record_of(self.old).forgotten, len(labels))

    @property
    def can_measure(self) -> bool:
        """Clients report only on classes."""
        return self.validation is not None or self.remaining is None or is_classifier(self.old, self.remaining)

    def __call__(self, model: FederatedModel) -> Exchange[Utility]:
        if self.validation is not None:
            return self._validated(model, self.validation)
        if self.can_measure and self._reports is None:
            self._reports = yield from self._asked(self.old, self.server.shuffled(_SURVEY_STREAM)[:_MOST_SURVEYED])
        before = self._reports or {}
        now = (yield from self._asked(model, list(before))) if before else {}
        old, new = _as_scores([before[name] for name in now]), _as_scores(list(now.values()))
        if not np.array_equal(old.labels, new.labels):
            old = new = _as_scores([])
        return self._compared(old, new, UNMEASURED, classifies=True)

    def _validated(self, model: FederatedModel, rows: Dataset) -> Utility:
        forgotten, doubt = list(record_of(self.old).forgotten), None
        if classifies := (labels := model.class_labels(rows)) is not None:
            held = np.arange(len(labels)) if self.remaining is None else model.targets(self.remaining)
            held = held[~np.isin(held, forgotten)]
            rows = rows[np.isin(model.targets(rows), held)]
            doubt = None if len(rows) and covers(model.targets(rows), held) else UNMEASURED
        before, now = (score(each, rows, classifies=classifies) for each in (self.old, model))
        if forgotten and len(rows) and labels is not None and output_shape(model, rows)[1:] == labels.shape:
            logits = np.array(self.old.logits(rows), np.float64)
            logits[:, forgotten] = -np.inf
            before = before._replace(correct=logits.argmax(axis=1) == before.labels)
        return self._compared(before, now, doubt, classifies=classifies)

    def _compared(self, before: Scores, now: Scores, doubt: str | None, *, classifies: bool) -> Utility:
        if not len(now.losses):
            return Utility(Check("", math.nan, self.max_drop), UNMEASURED, suffices=True)
        lost = utility_lost(before, now, self.max_drop, self.max_loss_increase, classifies=classifies)
        harmed = harms_a_class(before, now, self.max_drop)
        return Utility(lost, CLASS_HARMED if harmed else doubt, suffices=not (lost.excess or harmed))

    def _asked(self, model: FederatedModel, clients: list[str]) -> Exchange[dict[str, Statistics]]:
        forgotten = record_of(self.old).forgotten
        reports = yield from self.server.query(model, clients, Query(activations=False, without=forgotten))
        return {each.client: _without(each, forgotten) for each in reports}


def _without(report: Statistics, classes: tuple[int, ...]) -> Statistics:
    kept = ~np.isin(np.arange(len(report.rows)), classes)
    return dataclasses.replace(report, rows=report.rows * kept, correct=report.correct * kept)


def _as_scores(reports: list[Statistics]) -> Scores:
    """Rows that give those counts, with each class's right answers first."""
    rows, correct = (np.atleast_1d(sum(getattr(each, name) for each in reports)) for name in ("rows", "correct"))
    # A client could claim more rows than there is memory for.
    scale = min(1.0, 1e6 / max(rows.sum(), 1))
    rows, correct = (np.round(scale * each).astype(int) for each in (rows, correct))
    labels = np.repeat(np.arange(len(rows)), rows)
    places = np.arange(len(labels)) - (np.cumsum(rows) - rows)[labels]
    return Scores(np.zeros(len(labels)), places < correct[labels], labels)
