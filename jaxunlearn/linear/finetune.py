"""The fine-tuning baseline of Warnecke et al. (2023)."""

import dataclasses
from typing import ClassVar

import numpy as np

from jaxunlearn.core import batches
from jaxunlearn.core.errors import require_count, require_number
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change
from jaxunlearn.linear import update
from jaxunlearn.linear.design import passing_parts
from jaxunlearn.linear.model import LinearModel
from jaxunlearn.linear.objective import in_float64


@dataclasses.dataclass(frozen=True)
class Finetune:
    """Stochastic gradient descent on the data after the request. A baseline: `Newton` is quicker and exact.

    Attributes:
        rate: The step size, for the objective divided by the number of rows.
    """

    rate: float = 0.1
    _: dataclasses.KW_ONLY
    epochs: int = 1
    batch_size: int = 32
    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        require_number("rate", self.rate)
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)

    def check(self, model: Model, change: Change) -> None:
        update.check(self, model, change)

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work, data = update.Update(model, change), change.after
        objective, theta = work.objective, work.objective.settle(work.start._theta)
        rng = np.random.default_rng(context.seed)
        for _ in range(self.epochs):
            order = rng.permutation(len(data))
            for span in batches.spans(len(data), self.batch_size):
                rows = data[order[span]]
                batch = dataclasses.replace(objective, parts=passing_parts(rows, work.start._encode, len(theta)))
                shared = (objective.pull(theta) + objective.tilt) / len(data)
                theta = theta - self.rate * (batch.loss(theta)[1] / len(rows) + shared)
        return work.outcome(work.start._with_theta(theta))
