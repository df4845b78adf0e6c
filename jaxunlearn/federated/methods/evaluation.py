"""How well a candidate has forgotten the classes, and how much of the others' accuracy it has."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import RequestError, SolverError, listed
from jaxunlearn.federated.client.statistics import client_statistics
from jaxunlearn.federated.messages import Exchange, Query, Statistics
from jaxunlearn.federated.model import FederatedModel, record_of
from jaxunlearn.federated.server.aggregation import add_statistics
from jaxunlearn.federated.server.pruning import require_held
from jaxunlearn.federated.server.rounds import Server

log = logging.getLogger(__name__)

# The cohort grows until it has this many rows of each forgotten class, and of the others together.
_CLASS_ROWS, _OTHER_ROWS = 256, 2048
# Past this many it stops looking for classes that nobody seems to hold.
_MOST_ROWS = 16_384
_ATTEMPTS = 5
_COHORT_STREAM = 2


class Metrics(NamedTuple):
    """
    Attributes:
        class_accuracy: That of the forgotten class that is predicted best. NaN if no holder of one answered.
        accuracy: On the other classes.
        drop: What that lacks of the original's, had the original been unable to predict the forgotten classes. That
            is the nearest figure to a retrained model's that can be had without one. It is over the rows or over the
            classes, whichever is worse.
        on_clients: Whether `class_accuracy` covers the clients' own rows.
    """

    class_accuracy: float
    accuracy: float
    drop: float
    on_clients: bool = False

    @property
    def figures(self) -> dict[str, float]:
        return {"class_accuracy": self.class_accuracy, "accuracy": self.accuracy, "accuracy_drop": self.drop}


@dataclasses.dataclass
class Evaluator:
    """Scores validation rows on the server if there are any. Otherwise it asks a fixed cohort of clients.

    Attributes:
        statistics: The cohort's, for the original model.
    """

    server: Server
    classes: tuple[int, ...]
    statistics: Statistics
    validation: Dataset | None
    _cohort: dict[str, Statistics]
    _validated: dict[str, Statistics]

    @classmethod
    def of(
        cls, server: Server, model: FederatedModel, classes: tuple[int, ...], validation: Dataset | None
    ) -> Exchange["Evaluator"]:
        cohort: dict[str, Statistics] = {}
        total = None
        for wave in _waves(server, cohort):
            for report in (yield from server.query(model, wave, Query(without=classes))):
                cohort[report.client] = dataclasses.replace(report, activations={})
                total = add_statistics(total, report) if total else report
            if total and _is_enough(total.rows, classes, record_of(model).forgotten):
                break
        if not total:
            raise SolverError(" ".join(["No client sent usable statistics.", *server.refused[-1:]]))
        require_held(total, classes)
        if total.rows.sum() == total.rows[list(classes)].sum():
            raise RequestError("The clients that answered hold no other class, which leaves nothing to train on.")
        others = np.setdiff1d(np.flatnonzero(total.rows), classes)
        if validation is not None and len(lacking := np.setdiff1d(others, model.targets(validation))):
            log.warning("The validation rows lack the classes %s, so the clients' own are used.", listed(lacking))
            validation = None
        validated = {} if validation is None else _scored(model, validation, classes)
        return cls(server, classes, total, validation, cohort, validated)

    def evaluate(self, model: FederatedModel, *, among_others: bool = False) -> Exchange[Metrics]:
        """With `among_others`, the other classes' rows are scored as the original's were."""
        without = self.classes if among_others else ()
        if self.validation is None:
            now = yield from self._asked(model, list(self._cohort), Query(False, without))
            return self._compared(self._cohort, now)._replace(on_clients=True)
        metrics = self._compared(self._validated, _scored(model, self.validation, without))
        return (yield from self.confirmed(model, metrics)) if math.isnan(metrics.class_accuracy) else metrics

    def confirmed(self, model: FederatedModel, metrics: Metrics) -> Exchange[Metrics]:
        """Also on the clients' own rows of the classes, which a model remembers longer than unseen ones."""
        if metrics.on_clients:
            return metrics
        theirs = (yield from self._of_holders(model)).max()
        worst = float(np.maximum(theirs, np.nan_to_num(metrics.class_accuracy)))
        return metrics._replace(class_accuracy=worst, on_clients=True)

    def _of_holders(self, model: FederatedModel) -> Exchange[np.ndarray]:
        holders = [name for name, report in self._cohort.items() if report.rows[list(self.classes)].any()]
        return self._by_class((yield from self._asked(model, holders, Query(False, only=self.classes))))

    def _asked(self, model: FederatedModel, clients: list[str], task: Query) -> Exchange[dict[str, Statistics]]:
        """Those that drop out are asked again only while a forgotten class has no rows."""
        answers: dict[str, Statistics] = {}
        for _ in range(_ATTEMPTS):
            silent = [name for name in clients if name not in answers]
            answers |= {report.client: report for report in (yield from self.server.query(model, silent, task))}
            if len(answers) == len(clients) or not np.isnan(self._by_class(answers)).any():
                break
        return answers

    def _by_class(self, reports: dict[str, Statistics]) -> np.ndarray:
        """The accuracy on each forgotten class; NaN for one with no rows."""
        rows, correct = _sums(reports.values(), list(self.classes))
        return correct / np.where(rows > 0, rows, np.nan)

    def _compared(self, before: dict[str, Statistics], now: dict[str, Statistics]) -> Metrics:
        """On the rows of those that answered both times."""
        worst, others = float(self._by_class(now).max()), np.setdiff1d(range(len(self.statistics.rows)), self.classes)
        rows, correct = _sums(now.values(), others)
        rows_before, correct_before = _sums((before[name] for name in now), others)
        if not (seen := (rows > 0) & (rows_before > 0)).any():
            return Metrics(worst, math.nan, math.nan)
        accuracy = float(correct.sum() / rows.sum())
        # A rare class could vanish among the rows. Each is let off one row, which in so few may be chance.
        by_class = correct_before[seen] / rows_before[seen] - (correct[seen] + 1) / rows[seen]
        drop = float(max(correct_before.sum() / rows_before.sum() - accuracy, by_class.mean()))
        return Metrics(worst, accuracy, drop)


def _sums(reports: Iterable[Statistics], classes: Any) -> np.ndarray:
    """The rows of each of those classes, and the right answers."""
    return sum((np.stack([each.rows, each.correct])[:, classes] for each in reports), np.zeros((2, len(classes))))


def _scored(model: FederatedModel, validation: Dataset, without: Sequence[int]) -> dict[str, Statistics]:
    return {"": client_statistics(model, validation, activations=False, without=without, max_rows=1024)}


def _waves(server: Server, answered: dict[str, Statistics]) -> Iterator[list[str]]:
    """A round's worth of clients at a time; then those that did not answer, a few times more."""
    order = server.shuffled(_COHORT_STREAM)
    for _ in range(_ATTEMPTS):
        if order := [name for name in order if name not in answered]:
            yield from (order[span] for span in batches.spans(len(order), server.per_round))


def _is_enough(rows: np.ndarray, classes: tuple[int, ...], earlier: tuple[int, ...]) -> bool:
    others = np.delete(rows, [*classes, *earlier])
    covered = others.sum() >= (_OTHER_ROWS if others.all() else _MOST_ROWS)
    return bool(covered and (rows[list(classes)] >= _CLASS_ROWS).all())
