"""The schedule of a short retrain, and a start that keeps a little of the old weights. All of it is pure."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.training.loop import optimizer_step
from jaxunlearn.training.quick import QUICK, QuickState
from jaxunlearn.training.schedule import made

# About what an epoch of the short retrain costs, in the recipe's own, since its batches are smaller.
EPOCH_COST = 1.3
_WARM_UP, _TUNED_STEPS = 0.15, 300
# A schedule of an eighth of the length runs at four times the rate. Beyond that, SGD tends to diverge.
_EXPONENT, _MOST_BOOST = 2 / 3, 4.0
# Where in a recipe's schedule to look for its peak. Warm-ups are short, so the points are denser at the start.
_PLACES = np.linspace(0, 1, 24, endpoint=False) ** 2
# By name, since optax does not export the second, which `inject_hyperparams` uses.
_SCHEDULES = ("ScaleByScheduleState", "WrappedScheduleState")


def envelope(step: Any, steps: int) -> Any:
    """The share of the peak rate at that step: a short rise, which fresh weights need, then a fall to nothing.

    >>> envelope(np.array([0, 1, 9]), 10).round(2).tolist()  # doctest: +ELLIPSIS
    [0.3..., 1.0, 0.0...]
    """
    progress, module = (step + 0.5) / steps, jnp if isinstance(step, jax.Array) else np
    return module.maximum(module.minimum(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)), 0)


def quick_rate(step: Any, steps: int) -> Any:
    """The factor on the updates of `quick.QUICK` at that step. A longer run takes smaller steps."""
    return envelope(step, steps) * min(1.0, (_TUNED_STEPS / steps) ** 0.4)


def shrunk(params: PyTree, fresh: PyTree, keep: float) -> PyTree:
    """keep · params + (1 − keep) · fresh, in the dtypes of `params` (Ash and Adams, 2020)."""
    return jax.tree.map(lambda old, new: (keep * old + (1 - keep) * new).astype(old.dtype), params, fresh)


class ShortState(NamedTuple):
    inner: PyTree
    count: jax.Array  # type: ignore[assignment]
    # The step at which the inner optimiser's own schedule is highest.
    peak: jax.Array


@dataclasses.dataclass(frozen=True)
class Shortened:
    """A recipe's optimiser, as a function of the step count, for a run of `share` of the recipe's length.

    Nothing here depends on the rows or on a trained model.

    Attributes:
        quick: Use the quick optimiser on the arrays that the recipe's moves. Otherwise the recipe's own stays, with its
            schedule held at the peak and its updates scaled, since only its author knows what pretrained weights bear.
        full: The recipe that was shortened.
    """

    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation]
    share: float
    quick: bool
    full: Any = dataclasses.field(default=None, compare=False, repr=False)

    def __call__(self, steps: int) -> optax.GradientTransformation:
        return _optimizer(dataclasses.replace(self, full=None), steps)


@lru_cache(maxsize=32)
def _optimizer(short: Shortened, steps: int) -> optax.GradientTransformation:
    total, boost = max(round(steps / short.share), 1), min(short.share**-_EXPONENT, _MOST_BOOST)
    own = made(short.optimizer, total)

    def init(params: PyTree) -> ShortState:
        state, zero = own.init(params), jnp.zeros((), jnp.int32)
        if not short.quick:
            return ShortState(state, zero, _peak(own, state, params, total))
        moves = jax.tree.map(jnp.any, _probed(own, _at(state, zero + total // 10 + 1), params))
        # One that accumulates gradients moves nothing at first.
        idle, quick = ~jnp.array(jax.tree.leaves(moves)).any(), cast(QuickState, QUICK.init(params))
        rates = jax.tree.map(lambda rate, moved: rate * (moved | idle), quick.rates, moves)
        return ShortState(quick._replace(rates=rates), zero, zero)

    def update(gradient: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, ShortState]:
        inner, held, loss = QUICK if short.quick else own, _at(state.inner, state.peak), extra.get("value_fn")
        updates, held = optimizer_step(inner, gradient, held, params, extra.get("value"), loss)  # type: ignore[arg-type]
        factor = quick_rate(state.count, steps) if short.quick else boost * envelope(state.count, steps)
        updates = jax.tree.map(lambda each: (factor * each).astype(each.dtype), updates)
        return updates, ShortState(held, state.count + 1, state.peak)

    return optax.GradientTransformationExtraArgs(init, update)


def _probed(optimizer: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """Its updates where all weights and gradients are 1."""
    ones = optax.tree.ones_like(params)
    return optimizer_step(optimizer, ones, state, ones, _squares(ones), _squares)[0]


def _squares(tree: PyTree) -> jax.Array:
    return optax.tree.norm(tree, squared=True)


def _peak(optimizer: optax.GradientTransformation, state: PyTree, params: PyTree, total: int) -> jax.Array:
    if not any(map(_is_schedule, jax.tree.leaves(state, is_leaf=_is_schedule))):
        return jnp.zeros((), jnp.int32)

    counts = jnp.asarray(_PLACES * total, jnp.int32)
    sizes = jax.lax.map(lambda count: _squares(_probed(optimizer, _at(state, count), params)), counts)
    # One that accumulates gradients takes no step at first. A tenth of the way is past most warm-ups.
    return jnp.where(sizes.max() > 0, counts[sizes.argmax()], total // 10).astype(jnp.int32)


def _at(state: PyTree, count: jax.Array) -> PyTree:
    """With its schedules at that step. Adam's own count, which corrects its bias, runs on."""

    def moved(node: Any) -> Any:
        return node._replace(count=count.astype(node.count.dtype)) if _is_schedule(node) else node

    return jax.tree.map(moved, state, is_leaf=_is_schedule)


def _is_schedule(node: Any) -> bool:
    return type(node).__name__ in _SCHEDULES
