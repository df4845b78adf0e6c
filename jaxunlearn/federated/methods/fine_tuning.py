"""Fine-tuning after the pruning, until accuracy is back."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.federated.messages import Exchange, Round
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics
from jaxunlearn.federated.model import FederatedModel, record_of
from jaxunlearn.federated.server.pruning import reset_outputs

_FIRST_CYCLE = 3


class Candidate(NamedTuple):
    """
    Attributes:
        tuned: It has had a round of fine-tuning, the first of which also renews the running statistics.
    """

    model: FederatedModel
    metrics: Metrics
    tuned: bool


@dataclasses.dataclass
class FineTuning:
    """The settings are those of `ClassPruning`. It aims inside both limits, as other rows will score differently."""

    evaluator: Evaluator
    max_class_accuracy: float
    max_drop: float
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run(self, model: FederatedModel, rounds: int) -> Exchange[Candidate]:
        server, stale = self.evaluator.server, True
        best = yield from self._candidate(model, tuned=False)
        # A client may still hold the rows of an earlier request.
        left_out = record_of(model).forgotten
        for cycle, number, length in _cycles(rounds):
            # A seed for each cycle, or two that share a round's number would share its batches.
            task = Round(number, length, server.seed + cycle, server.federation.algorithm, left_out, stale)
            if (tuned := (yield from server.round(model, task))) is not None:
                model, stale = tuned, False
                best = min(best, (yield from self._candidate(model, tuned=True)), key=self._rank)
            if self._is_done(best, self.max_drop if number + 1 == length else self.max_drop / 2):
                break
        if rounds and not best.tuned:
            raise SolverError(f"No client with rows of the other classes answered in any of the {rounds} rounds.")
        return best

    def _candidate(self, model: FederatedModel, *, tuned: bool) -> Exchange[Candidate]:
        if record_of(model).hidden:
            model = reset_outputs(model, self.evaluator.statistics.inputs, ())
        metrics = yield from self.evaluator.evaluate(model)
        if metrics.class_accuracy <= self.max_class_accuracy and metrics.drop <= self.max_drop:
            metrics = yield from self.evaluator.confirmed(model, metrics)
        self.history.append({"round": self.evaluator.server.traffic["rounds"], **metrics.figures})
        return Candidate(model, metrics, tuned)

    def _is_gone(self, candidate: Candidate) -> bool:
        return candidate.metrics.class_accuracy <= self.max_class_accuracy / 4

    def _is_done(self, candidate: Candidate, drop: float) -> bool:
        return candidate.tuned and self._is_gone(candidate) and candidate.metrics.drop <= drop

    def _rank(self, candidate: Candidate) -> tuple[Any, ...]:
        """Lowest is best: a tuned model, that misses the two limits by least, and then has lost least."""
        class_accuracy, drop = np.nan_to_num([candidate.metrics.class_accuracy, candidate.metrics.drop], nan=1.0)
        missed = max(class_accuracy - self.max_class_accuracy, 0) + max(drop - self.max_drop, 0)
        return not candidate.tuned, missed, not self._is_gone(candidate), drop


def _cycles(rounds: int) -> Iterator[tuple[int, int, int]]:
    """For each round, its cycle, its number in that, and the cycle's length, which doubles.

    The paper fine-tunes by ordinary training, so each cycle replays the recipe's whole schedule.

    >>> list(_cycles(5))
    [(1, 0, 3), (1, 1, 3), (1, 2, 3), (2, 0, 2), (2, 1, 2)]
    """
    cycle = 0
    while rounds:
        length = min(_FIRST_CYCLE * 2**cycle, rounds)
        cycle, rounds = cycle + 1, rounds - length
        yield from ((cycle, number, length) for number in range(length))
