"""One round of an edit: the change, within a basis, that meets the goals and leaves the other tokens as they were."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.errors import SolverError
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.edit.goal import Goal, Hold
from jaxunlearn.lm.unlearning.edit.layers import edited_blocks
from jaxunlearn.lm.unlearning.micro_batches import MicroBatches, Weighted
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.step import Objective, Update, restricted
from jaxunlearn.training.loop import Descent, finished

_MEMORY, _LONGEST_STEP = 6, 1.5
# After a few steps, a round ends once its loss is this low, or has fallen by less than this share in three steps.
_FEWEST_STEPS, _ENOUGH, _STALLED = 5, 0.3, 0.15


def solved(
    working: LanguageModel,
    trainable: tuple[bool, ...],
    goal: Goal,
    pushed: Sequence[tuple[Text, float]],
    held: Sequence[tuple[Text, np.ndarray]],
    original: Outputs,
    remat: bool,
    go_on: Callable[[float], bool],
) -> LanguageModel:
    """Each of `pushed` has a weight, and each of `held` its labels. `go_on(loss)` is called after each step."""
    starts = np.cumsum([0, *(text.targets for text, _ in pushed)])[:-1]
    total = sum(weight * text.targets for text, weight in pushed)
    terms = [
        [
            Weighted(text, np.full(text.targets, weight / total), start + np.arange(text.targets))
            for (text, weight), start in zip(pushed, starts, strict=True)
        ],
        [Weighted(text, np.full(text.targets, 1 / total), labels) for text, labels in held],
    ]
    given = MicroBatches.of(terms, [None, original.features([text for text, _ in held])], original.shape)
    given = given.padded(np.array([batches.bucket(size, 16) for size in given.sizes.tolist()]))
    unedited = edited_blocks(working.config.layers)[0]
    streams = original.streams(given.tokens, unedited) if unedited else None
    update = jax.device_put(Update(given, (goal, Hold(goal.head)), np.ones(2, np.float32), working.params, streams))  # type: ignore[arg-type]
    descent = Descent(Objective(remat, None, trainable, logits=False), _optimizer(trainable), trainable)
    counted = working.replace(state=(working.state, np.zeros(2, np.float32)))
    carry, losses = descent.start(counted), list[float]()
    while True:
        carry = descent.run(counted, carry, [], range(1), key=jax.random.key(0), given=update)
        losses.append(float(carry.loss))
        if not np.isfinite(losses[-1]):
            raise SolverError("The edit's loss is no longer finite. Check the model's weights, or use float32.")
        is_best = len(losses) >= _FEWEST_STEPS and losses[-1] <= min(losses)
        if not go_on(losses[-1]) or (is_best and (losses[-1] < _ENOUGH or losses[-1] > (1 - _STALLED) * losses[-4])):
            return finished(working, carry._replace(state=carry.state[0]))  # type: ignore[return-value]


@cache
def _optimizer(trainable: tuple[bool, ...]) -> optax.GradientTransformation:
    """L-BFGS. The least loss is near 0, so Polyak's step bounds each of its steps, and nothing needs a rate."""
    lbfgs = optax.scale_by_lbfgs(_MEMORY)

    def update(gradient: Any, state: Any, params: Any, *, value: jax.Array, **_: Any) -> Any:
        direction, state = lbfgs.update(gradient, state, params)
        # Where the loss curves downwards, that direction may climb.
        descends = optax.tree.vdot(direction, gradient) > 0
        direction = optax.tree.where(descends, direction, gradient)
        polyak = _LONGEST_STEP * value / jnp.maximum(optax.tree.vdot(direction, gradient), 1e-30)
        length = jnp.where(descends & (state.count > 1), jnp.minimum(polyak, 1), polyak / _LONGEST_STEP)
        return optax.tree.scale(-length, direction), state

    bounded = optax.GradientTransformationExtraArgs(lbfgs.init, update)
    return restricted(bounded, trainable)
