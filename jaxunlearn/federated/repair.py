"""Fine-tuning after the pruning, until accuracy is back."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.federated.gauge import Gauge, Reading
from jaxunlearn.federated.messages import Exchange, Round
from jaxunlearn.federated.model import FederatedModel
from jaxunlearn.federated.pruning import reset_outputs


class Candidate(NamedTuple):
    """
    Attributes:
        reset: The forgotten classes' output weights were reset.
        tuned: It has had a round of fine-tuning, the first of which also renews the running statistics.
    """

    model: FederatedModel
    reading: Reading
    reset: bool
    tuned: bool

    @property
    def figures(self) -> dict[str, float]:
        class_accuracy, accuracy, drop, *_ = self.reading
        return {"class_accuracy": class_accuracy, "accuracy": accuracy, "accuracy_drop": drop}


@dataclasses.dataclass
class Repair:
    """The settings are those of `ClassPruning`. Both aims leave room to spare, as other rows will read differently."""

    gauge: Gauge
    max_class_accuracy: float
    max_drop: float
    reset_output: bool | None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run(self, model: FederatedModel, rounds: int) -> Exchange[Candidate]:
        server, classes = self.gauge.server, self.gauge.classes
        if self.reset_output:
            model = reset_outputs(model, self.gauge.statistics.inputs, classes)
        best = yield from self._candidate(model, tuned=False)
        for turn, cycle in enumerate(_cycles(rounds, gently=best.reading.drop <= 2 * self.max_drop)):
            for number in cycle:
                # A seed for each cycle, or two that share a round's number would share its batches.
                task = Round(number, cycle.stop, server.seed + 1 + turn, server.federation.algorithm, classes)
                tuned = yield from server.round(model, task._replace(renew_statistics=not best.tuned))
                if tuned is None:
                    continue
                model = tuned
                best = min(best, (yield from self._candidate(model, tuned=True)), key=self._rank)
                if self._is_forgotten(best.reading) and best.reading.drop <= self.max_drop / 2:
                    return best
            if turn and best.tuned and self._is_forgotten(best.reading) and best.reading.drop <= self.max_drop:
                break
        if rounds and not best.tuned:
            raise SolverError(f"No client with rows of the other classes answered in any of the {rounds} rounds.")
        return best

    def _candidate(self, model: FederatedModel, *, tuned: bool) -> Exchange[Candidate]:
        """A reset here is not trained on, so that fine-tuning takes the paper's course whether or not it is allowed."""
        if model._hidden:
            model = reset_outputs(model, self.gauge.statistics.inputs, ())
        reading = alone = yield from self._read(model)
        if resets := self.reset_output is not False and not self._is_forgotten(reading):
            model = reset_outputs(model, self.gauge.statistics.inputs, self.gauge.classes)
            reading = yield from self._read(model)
        candidate = Candidate(model, reading, resets or bool(self.reset_output), tuned)
        entry = {"round": self.gauge.server.traffic["rounds"], **candidate.figures}
        self.history.append(entry | ({"class_accuracy_before_reset": alone.class_accuracy} if resets else {}))
        return candidate

    def _read(self, model: FederatedModel) -> Exchange[Reading]:
        reading = yield from self.gauge.read(model)
        could_pass = reading.class_accuracy <= self.max_class_accuracy and reading.drop <= self.max_drop
        return (yield from self.gauge.confirmed(model, reading)) if could_pass else reading

    def _is_forgotten(self, reading: Reading) -> bool:
        return reading.class_accuracy <= self.max_class_accuracy / 4

    def _rank(self, candidate: Candidate) -> tuple[Any, ...]:
        """Lowest is best: a tuned model, that misses the two limits by least, and then has lost least."""
        class_accuracy, drop = np.nan_to_num([candidate.reading.class_accuracy, candidate.reading.drop], nan=1.0)
        missed = max(class_accuracy - self.max_class_accuracy, 0) + max(drop - self.max_drop, 0)
        return not candidate.tuned, missed, not self._is_forgotten(candidate.reading), drop


def _cycles(rounds: int, *, gently: bool) -> Iterator[range]:
    """Each replays the end of the recipe's schedule, as the last rounds of a training of `range.stop` rounds.

    At a full rate, a round with a few biased clients costs more accuracy than light pruning does. So the first cycle
    replays only the last sixteenth, the next a quarter, and the others half.
    """
    plan = chain([(2, 16)] * gently, [(6, 4)], ((12 * 2**turn, 2) for turn in count()))
    for most, parts in plan:
        if not (length := min(most, rounds)):
            return
        yield range(length * (parts - 1), length * parts)
        rounds -= length
