"""The forward pass of an ensemble."""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.model import Forward, PyTree

Aggregate: TypeAlias = Literal["probability", "vote", "mean"]

# The log-odds of a unanimous vote. An infinity would make the probabilities NaN.
_CERTAIN = 100.0


def is_active(empty: Any) -> Any:
    """For each shard, whether it has rows. The others were never trained, and have no say."""
    return empty < 0.5


@dataclasses.dataclass(frozen=True)
class Combined:
    """A classifier's outputs are log-probabilities, so that they serve wherever logits do.

    If each member gives one logit, so does the ensemble: the log-odds.
    """

    member: Forward
    aggregate: Aggregate

    def __call__(self, params: PyTree, state: PyTree, x: Batch, key: Any, train: bool) -> tuple[Any, PyTree]:
        if train:
            raise UnsupportedError("Training an ensemble as one would mix its shards. Use ju.sisa.fit or ju.unlearn.")

        def outputs_of(shard: Any) -> Any:
            own_params, own_state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[shard], (params, state["members"]))
            outputs = self.member(own_params, own_state, x, None, False)[0]
            return jax.tree.map(lambda part: part.astype(jnp.promote_types(part.dtype, jnp.float32)), outputs)

        like = jax.eval_shape(outputs_of, 0)
        one_logit = self.aggregate != "mean" and like.shape[1:] in ((), (1,))

        def by_class(outputs: Any) -> Any:
            return jnp.stack([jnp.zeros_like(outputs.ravel()), outputs.ravel()], axis=1) if one_logit else outputs

        def add(total: Any, shard: Any) -> Any:
            outputs = by_class(outputs_of(shard))
            if self.aggregate == "probability":
                return jnp.logaddexp(total, jax.nn.log_softmax(outputs))
            if self.aggregate == "vote":
                return total + jax.nn.one_hot(outputs.argmax(axis=-1), outputs.shape[-1], dtype=total.dtype)
            return jax.tree.map(jnp.add, total, outputs)

        def turn(shard: Any, total: Any) -> Any:
            return jax.lax.cond(active[shard], add, lambda total, _: total, total, shard)

        active = jnp.asarray(is_active(state["empty"]))
        nothing = -jnp.inf if self.aggregate == "probability" else 0
        start = jax.tree.map(lambda part: jnp.full(part.shape, nothing, part.dtype), jax.eval_shape(by_class, like))
        # One shard at a time, so that memory does not grow with their number.
        total, count = jax.lax.fori_loop(0, len(active), turn, start), active.sum()
        if self.aggregate == "mean":
            return jax.tree.map(lambda part: part / count.astype(part.dtype), total), state
        logs = (jnp.log(total) if self.aggregate == "vote" else total) - jnp.log(count.astype(total.dtype))
        if not one_logit:
            return logs, state
        odds = (logs[:, 1] - logs[:, 0]).reshape(like.shape)
        return (jnp.clip(odds, -_CERTAIN, _CERTAIN) if self.aggregate == "vote" else odds), state
