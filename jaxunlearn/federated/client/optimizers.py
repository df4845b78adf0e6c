"""A recipe's optimiser as a client runs it.

The masks and the batch counts are state, so one program serves every client and round. `optax.masked` takes whole
arrays only, and `optax.MultiSteps` would be compiled for each count.
"""

import dataclasses
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import optax

from jaxunlearn.core.models.model import PyTree
from jaxunlearn.federated.messages import Round
from jaxunlearn.training.short import Shortened

# A short run's schedule has this length for every client, and each goes through it in strides of its own.
_TICKS = 300


@dataclasses.dataclass(frozen=True)
class Masked:
    """Pruned weights take no part, not even in a clipped norm. The state is `(inner, kept)`."""

    inner: Any

    def update(self, gradient: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        inner, kept = state

        def masked(tree: PyTree) -> PyTree:
            # Unlike `where`, it does not broadcast an update of the wrong shape.
            return jax.tree.map(jax.lax.select, kept, tree, optax.tree.zeros_like(tree))

        gradient, takes_loss = masked(gradient), isinstance(self.inner, optax.GradientTransformationExtraArgs)
        extra = extra | {"grad": gradient} if extra and takes_loss else {}
        updates, inner = self.inner.update(gradient, inner, params, **extra)
        return masked(updates), (inner, kept)


@dataclasses.dataclass(frozen=True)
class Summed:
    """FedSGD: one step, on the sum of all the batches' gradients. The state is `(inner, sum, batches left)`.

    It passes on no loss, since that of one batch would mislead a line search.
    """

    inner: Any

    def update(self, gradient: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        inner, total, left = state
        total = optax.tree.add(total, gradient)
        updates, _ = self.inner.update(total, inner, params)
        return optax.tree.where(left == 1, updates, optax.tree.zeros_like(updates)), (inner, total, left - 1)


def hurried(optimizer: Any, task: Round, steps: int, params: PyTree) -> tuple[Any, PyTree]:
    """The short retrain's optimiser, and its state at the start of a round of that many local steps."""
    striding, stride = _striding(Shortened(optimizer, task.share, task.quick)), _TICKS / (task.rounds * steps)
    # The schedule is read half a tick on, and a step should read it at its own middle.
    tick = (task.round * steps + 0.5) * stride - 0.5
    return striding, (striding.init(params)._replace(count=np.float32(tick)), np.float32(stride))


@lru_cache(maxsize=32)
def _striding(short: Shortened) -> optax.GradientTransformationExtraArgs:
    """Its state is `(ShortState, stride)`, of which `init` gives the first."""
    inner: Any = short(_TICKS)

    def update(gradient: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        before, stride = state
        updates, after = inner.update(gradient, before, params, **extra)
        return updates, (after._replace(count=before.count + stride), stride)

    return optax.GradientTransformationExtraArgs(jax.jit(inner.init), update)


def at_step(state: PyTree, step: int) -> PyTree:
    """A fresh optimiser state whose schedules have come that far. Adam's own count stays with its fresh moments."""

    def is_schedule(node: Any) -> bool:
        return getattr(node, "_fields", None) == ("count",)

    return jax.tree.map(
        lambda node: node._replace(count=np.asarray(step, node.count.dtype)) if is_schedule(node) else node,
        state,
        is_leaf=is_schedule,
    )
