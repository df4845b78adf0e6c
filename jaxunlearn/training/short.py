"""The schedule of a short retrain, and a start that keeps a little of the old weights. All of it is pure."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.training.loop import optimizer_step
from jaxunlearn.training.schedule import made

_WARM_UP = 0.15
# A schedule of an eighth of the length runs at four times the rate. Beyond that, SGD tends to diverge.
_EXPONENT, _MOST_BOOST = 2 / 3, 4.0
# Where in a recipe's schedule to look for its peak. Warm-ups are short, so the points are denser at the start.
_PLACES = np.linspace(0, 1, 24, endpoint=False) ** 2
# By name, since optax does not export the second, which `inject_hyperparams` uses.
_SCHEDULES = ("ScaleByScheduleState", "WrappedScheduleState")


def envelope(step: Any, steps: int) -> jax.Array:
    """The share of the peak rate at that step: a short rise, which fresh weights need, then a fall to nothing.

    >>> envelope(np.array([0, 1, 9]), 10).round(2).tolist()  # doctest: +ELLIPSIS
    [0.3..., 1.0, 0.0...]
    """
    progress = (step + 0.5) / steps
    return jnp.clip(jnp.minimum(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)), 0)


def shrunk(params: PyTree, fresh: PyTree, keep: float) -> PyTree:
    """keep · params + (1 − keep) · fresh, in the dtypes of `params` (Ash and Adams, 2020)."""
    return jax.tree.map(lambda old, new: (keep * old + (1 - keep) * new).astype(old.dtype), params, fresh)


class ShortState(NamedTuple):
    inner: PyTree
    count: jax.Array
    # The step at which the inner optimiser's own schedule is highest.
    peak: jax.Array


@dataclasses.dataclass(frozen=True)
class Shortened:
    """A recipe's optimiser, as a function of the step count, for a run of `share` of the recipe's length.

    An optax optimiser does not tell its rate, and may freeze layers, clip or decay. So it stays, with its own schedule
    held at the peak, and its updates are scaled. Nothing here depends on the rows or on a trained model.
    """

    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation]
    share: float

    def __call__(self, steps: int) -> optax.GradientTransformationExtraArgs:
        total, boost = round(steps / self.share), min(self.share**-_EXPONENT, _MOST_BOOST)
        inner = made(self.optimizer, total)

        def init(params: PyTree) -> ShortState:
            state = inner.init(params)
            return ShortState(state, jnp.zeros((), jnp.int32), _peak(inner, state, params, total))

        def update(gradient: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, ShortState]:
            held, value, loss = _at(state.inner, state.peak), extra.get("value"), extra.get("value_fn")
            updates, held = optimizer_step(inner, gradient, held, params, value, loss)  # type: ignore[arg-type]
            factor = boost * envelope(state.count, steps)
            updates = jax.tree.map(lambda each: (factor * each).astype(each.dtype), updates)
            return updates, ShortState(held, state.count + 1, state.peak)

        return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _peak(optimizer: optax.GradientTransformation, state: PyTree, params: PyTree, total: int) -> jax.Array:
    if not any(map(_is_schedule, jax.tree.leaves(state, is_leaf=_is_schedule))):
        return jnp.zeros((), jnp.int32)

    def squares(tree: PyTree) -> jax.Array:
        return optax.tree.norm(tree, squared=True)

    def size(count: jax.Array) -> jax.Array:
        ones = optax.tree.ones_like(params)
        return squares(optimizer_step(optimizer, ones, _at(state, count), ones, squares(ones), squares)[0])

    counts = jnp.asarray(_PLACES * total, jnp.int32)
    sizes = jax.lax.map(size, counts)
    # One that accumulates gradients takes no step at first. A tenth of the way is past most warm-ups.
    return jnp.where(sizes.max() > 0, counts[sizes.argmax()], total // 10).astype(jnp.int32)


def _at(state: PyTree, count: jax.Array) -> PyTree:
    """With its schedules at that step. Adam's own count, which corrects its bias, runs on."""

    def moved(node: Any) -> Any:
        return node._replace(count=count.astype(node.count.dtype)) if _is_schedule(node) else node

    return jax.tree.map(moved, state, is_leaf=_is_schedule)


def _is_schedule(node: Any) -> bool:
    return type(node).__name__ in _SCHEDULES
