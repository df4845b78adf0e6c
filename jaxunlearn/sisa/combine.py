"""The shards' models as one: their stacked leaves, and its forward pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Forward, Model, PyTree
from jaxunlearn.sisa.joint.features import features
from jaxunlearn.sisa.routing import Route
from jaxunlearn.training.placement import host_stack, retyped

Aggregate: TypeAlias = Literal["probability", "vote", "mean"]
Combination: TypeAlias = Aggregate | Literal["joint", "profiles"]

TRAINED_AS_ONE = "Training an ensemble as one would mix its shards. Use ju.sisa.fit or ju.unlearn."
# The log-odds of a unanimous vote. An infinity would make the probabilities NaN.
_CERTAIN = 100.0


def is_active(empty: Any) -> Any:
    """For each shard, whether it has rows. The others were never trained, and have no say."""
    return empty < 0.5


@dataclasses.dataclass(frozen=True)
class Combined:
    """A classifier's outputs are log-probabilities, so that they serve wherever logits do.

    If each member gives one logit, so does the ensemble: the log-odds. With a route, a row is answered by its own shard
    alone, unless that is empty. "joint" goes through the head in the state. "profiles" routes on the host.
    """

    member: Forward
    aggregate: Combination
    route: Route | None = None

    def __call__(self, params: PyTree, state: PyTree, x: Batch, key: Any, train: bool) -> tuple[Any, PyTree]:
        if train:
            raise UnsupportedError(TRAINED_AS_ONE)
        if self.aggregate == "profiles":
            raise UnsupportedError("These shards are chosen outside any compiled program. Use ensemble.member(shard).")

        def weights_of(shard: Any) -> tuple[PyTree, PyTree]:
            return frozen.map_others(lambda leaf: jnp.asarray(leaf)[shard], (params, state["members"]))

        def outputs_of(shard: Any) -> Any:
            outputs = self.member(*weights_of(shard), x, None, False)[0]
            return jax.tree.map(lambda part: part.astype(jnp.promote_types(part.dtype, jnp.float32)), outputs)

        like = jax.eval_shape(outputs_of, 0)
        one_logit = self.aggregate != "mean" and like.shape[1:] in ((), (1,))

        def by_class(outputs: Any) -> Any:
            return jnp.stack([jnp.zeros_like(outputs.ravel()), outputs.ravel()], axis=1) if one_logit else outputs

        def add(total: Any, shard: Any) -> Any:
            if self.aggregate == "joint":
                return total + state["head"].share(shard, features(self.member, *weights_of(shard), x))
            outputs = by_class(outputs_of(shard))
            if self.aggregate == "probability":
                return jnp.logaddexp(total, jax.nn.log_softmax(outputs))
            if self.aggregate == "vote":
                return total + jax.nn.one_hot(outputs.argmax(axis=-1), outputs.shape[-1], dtype=total.dtype)
            return jax.tree.map(jnp.add, total, outputs)

        def turn(shard: Any, total: Any) -> Any:
            if own is None:
                return jax.lax.cond(active[shard], add, lambda total, _: total, total, shard)
            asked = active[shard] & ((own == shard) | ~active[own])
            added = jax.lax.cond(asked.any(), add, lambda total, _: total, total, shard)
            return jax.tree.map(lambda new, old: jnp.where(_by_row(asked, new), new, old), added, total)

        active = jnp.asarray(is_active(state["empty"]))
        own = None if self.route is None else jnp.asarray(self.route(x))
        nothing = -jnp.inf if self.aggregate == "probability" else 0
        start = jax.tree.map(lambda part: jnp.full(part.shape, nothing, part.dtype), jax.eval_shape(by_class, like))
        # One shard at a time, so that memory does not grow with their number.
        total = jax.lax.fori_loop(0, len(active), turn, start)
        count = active.sum() if own is None else jnp.where(active[own], 1, active.sum())
        if self.aggregate == "mean":
            return jax.tree.map(lambda part: part / _by_row(count, part).astype(part.dtype), total), state
        if self.aggregate == "joint":
            logs = jax.nn.log_softmax(total + state["head"].bias)
        else:
            logs = jnp.log(total) if self.aggregate == "vote" else total
            logs = logs - jnp.log(_by_row(count, total).astype(total.dtype))
        if not one_logit:
            return logs, state
        odds = (logs[:, 1] - logs[:, 0]).reshape(like.shape)
        return (jnp.clip(odds, -_CERTAIN, _CERTAIN) if self.aggregate == "vote" else odds), state


def stack_of(members: Sequence[Model]) -> Model:
    """Their leaves, with a leading shard axis. A frozen base gets none."""
    params, state = frozen.map_others(_stack, *((member.params, member.state) for member in members))
    return Model(params=params, state=state, loss=members[0].loss, forward=members[0].forward)


def _stack(*leaves: Any) -> Any:
    whole = host_stack(*leaves)
    # Outside a float64 scope, JAX would narrow a 64-bit array in silence.
    return whole if whole.dtype.itemsize == 8 else retyped(jnp.asarray(whole), leaves[0])


def _by_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
