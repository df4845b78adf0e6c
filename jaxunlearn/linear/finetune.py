"""The fine-tuning baseline of Warnecke et al. (2023)."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, require_count, require_number
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model, PyTree
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.linear import update
from jaxunlearn.linear.model import LinearModel, class_factors, theta_of, total_weight, weighed_rows, with_theta
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Descent, require_optimizer

_SGD = optax.sgd(1.0)
_LEARNING_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class Finetune:
    """Stochastic gradient descent on the data after the request. A baseline: `Newton` is quicker and exact.

    Attributes:
        learning_rate: The step size, for the objective divided by the rows' total weight.
        optimizer: An optax transformation, with its own rate, to use in place of plain gradient descent.
        max_steps: Stop after this many batches, even if the epochs are not over.
    """

    learning_rate: float = _LEARNING_RATE
    _: dataclasses.KW_ONLY
    epochs: int = 1
    batch_size: int = 32
    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None
    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        require_number("learning_rate", self.learning_rate)
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps)
        if self.optimizer is not None:
            require_optimizer(self.optimizer)
        if self.optimizer is not None and self.learning_rate != _LEARNING_RATE:
            raise InputError("An optimizer has its own rate. Set that, and leave learning_rate out.")

    def check(self, model: Model, change: Change) -> None:
        update.check(self, model, change)

    @in_float64
    def apply(self, model: LinearModel, change: Change, context: Context) -> Outcome:
        work, data = update.Update(model, change), change.after
        objective = work.objective
        plain = Model.from_fn(_outputs, objective.settle(theta_of(work.start)), loss=model.loss)
        targets, factors = work.start.targets(data), class_factors(work.start, data)
        # A class whose rows all have no weight has no output, and its index of −1 would cost 0 · ∞.
        targets = targets if work.start.labels is None else np.maximum(targets, 0)
        weighed = weighed_rows(work.start, targets, np.ones(len(data)), None if factors is None else factors[targets])
        feed = Feed(data, weighed, self.batch_size, (context.seed,))
        steps = range(self.epochs * feed.steps_per_epoch)[: self.max_steps]
        # The feed scales the rows' weights to a mean of 1, so the other terms are divided by their true sum.
        total = total_weight(data)
        given = objective.penalty / total, objective.noise / total
        descent = Descent(_mean_objective, self.optimizer or _SGD)
        rates = np.full(len(steps), self.learning_rate) if self.optimizer is None else None
        carry = descent.run(plain, descent.start(plain), [feed], steps, key=context.key, rates=rates, given=given)
        # An optimiser may move even a weight with no gradient, and revoked columns are at their optimum already.
        return work.outcome(with_theta(work.start, np.where(objective.live, carry.params, objective.rest)))


def _outputs(theta: jax.Array, x: jax.Array) -> jax.Array:
    return x @ theta[:, : x.shape[1]].T + theta[:, x.shape[1] :].sum(axis=1)


def _mean_objective(model: Model, rows: tuple[Rows, ...], key: jax.Array, given: Any) -> tuple[jax.Array, PyTree]:
    (batch,), (penalty, noise), theta = rows, given, model.params
    targets, factors = batch.y
    losses = jnp.where(batch.weights > 0, factors * model.loss(_outputs(theta, batch.x), targets), 0)
    return batch.mean(losses) + ((penalty * theta / 2 + noise) * theta).sum(), model.state
