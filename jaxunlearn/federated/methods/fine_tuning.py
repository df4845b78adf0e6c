"""Fine-tuning after the pruning, until accuracy is back."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.federated.messages import Exchange, Round
from jaxunlearn.federated.methods.evaluation import Evaluator, Metrics
from jaxunlearn.federated.model import FederatedModel, record_of
from jaxunlearn.federated.server.pruning import reset_outputs, shrunk
from jaxunlearn.training.search import Budget

# Honest retrains of our small federations recover up to this share of a class, and a hidden class nearly all of itself.
MOST_RECOVERED = 0.5


class Candidate(NamedTuple):
    """
    Attributes:
        tuned: It has had a round of fine-tuning, the first of which also renews the running statistics.
        shrinks: How many times its weights were shrunk.
    """

    model: FederatedModel
    metrics: Metrics
    tuned: bool = False
    shrinks: int = 0


@dataclasses.dataclass
class FineTuning:
    """The settings are those of `ClassPruning`. It aims inside both limits, as other rows will score differently.

    Attributes:
        fresh: The untrained model to shrink towards; None if `shrink` is 0.
    """

    evaluator: Evaluator
    max_class_accuracy: float
    max_drop: float
    shrink: float
    fresh: FederatedModel | None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run(self, model: FederatedModel, rounds: int) -> Exchange[Candidate]:
        server = self.evaluator.server
        best = yield from self._candidate(model, tuned=False, shrinks=0)
        # A client may still hold the rows of an earlier request.
        left_out = record_of(model).forgotten
        budget, shrinks, turn, remains, stale = Budget(rounds), 0, 0, True, True
        gently = best.metrics.drop <= 2 * self.max_drop
        cycles = _whole_cycles(server.federation.rounds) if self.shrink else _cycles(gently=gently)
        while budget.left:
            if shrinking := remains and bool(self.shrink):
                assert self.fresh is not None
                model, shrinks = shrunk(model, self.fresh, self.shrink), shrinks + 1
                remains, stale = False, True
            most, parts = next(cycles)
            length, turn = min(most, budget.left), turn + 1
            for number in range(length * (parts - 1), length * parts):
                # A seed for each cycle, or two that share a round's number would share its batches.
                task = Round(number, length * parts, server.seed + turn, server.federation.algorithm, left_out, stale)
                budget.take(1)
                if (tuned := (yield from server.round(model, task))) is not None:
                    model, stale = tuned, False
                # Just after shrinking a model can look right, and yet relearn the classes far sooner than a retrain.
                if stale or (number + 1 < length if shrinking else tuned is None):
                    continue
                latest = yield from self._candidate(model, tuned=True, shrinks=shrinks)
                best = min(best, latest, key=self._rank)
                if self._is_done(best, self.max_drop / 2):
                    return best
                remains = latest.metrics.drop <= self.max_drop and not self._is_gone(latest)
                if self._is_stuck(latest):
                    break
            if turn > 1 and self._is_done(best, self.max_drop):
                break
        if rounds and not best.tuned:
            raise SolverError(f"No client with rows of the other classes answered in any of the {rounds} rounds.")
        return best

    def _candidate(self, model: FederatedModel, *, tuned: bool, shrinks: int) -> Exchange[Candidate]:
        if record_of(model).hidden:
            model = reset_outputs(model, self.evaluator.statistics.inputs, ())
        metrics = yield from self.evaluator.evaluate(model)
        if self._could_pass(metrics):
            metrics = yield from self.evaluator.confirmed(model, metrics)
        if self._could_pass(metrics):
            # The whole old layer finds the class even in many retrains, so it is too strict for weights mostly new.
            mostly_old = (1 - self.shrink) ** shrinks > 0.5
            metrics = metrics._replace(recovered=(yield from self.evaluator.recovered(model, whole_layer=mostly_old)))
        self.history.append({"round": self.evaluator.server.traffic["rounds"], **metrics.figures})
        return Candidate(model, metrics, tuned, shrinks)

    def _could_pass(self, metrics: Metrics) -> bool:
        return metrics.class_accuracy <= self.max_class_accuracy and metrics.drop <= self.max_drop

    def _is_stuck(self, candidate: Candidate) -> bool:
        """More rounds do not dislodge a class that is only hidden. Another shrinking can, if that is allowed."""
        return bool(self.shrink) and candidate.metrics.recovered > MOST_RECOVERED

    def _is_gone(self, candidate: Candidate) -> bool:
        return candidate.metrics.class_accuracy <= self.max_class_accuracy / 4 and not self._is_stuck(candidate)

    def _is_done(self, candidate: Candidate, drop: float) -> bool:
        return candidate.tuned and self._is_gone(candidate) and candidate.metrics.drop <= drop

    def _rank(self, candidate: Candidate) -> tuple[Any, ...]:
        """Lowest is best: a tuned model, that misses the two limits by least, and then has lost least."""
        class_accuracy, drop = np.nan_to_num([candidate.metrics.class_accuracy, candidate.metrics.drop], nan=1.0)
        missed = max(class_accuracy - self.max_class_accuracy, 0) + max(drop - self.max_drop, 0)
        return not candidate.tuned, missed, not self._is_gone(candidate), drop


def _cycles(*, gently: bool) -> Iterator[tuple[int, int]]:
    """Each takes so many rounds to replay the last of so many parts of the recipe's schedule.

    At a full rate, a round with a few biased clients costs more accuracy than light pruning does. So the first cycle
    replays only the last sixteenth, the next a quarter, and the others half.
    """
    return chain([(2, 16)] * gently, [(6, 4)], ((12 * 2**turn, 2) for turn in count()))


def _whole_cycles(trained: int) -> Iterator[tuple[int, int]]:
    """Shrunk weights need the whole schedule: in half the rounds of training, then in as many, and so on."""
    return ((max(3, trained // 2) * 2**turn, 1) for turn in count())
