"""One update of a language model, in micro-batches. Every method takes this step.

A loss is a sum of terms, and a term is a weighted sum over tokens. A loss over whole texts comes as its slope in each
token's log-likelihood, so it needs no text to fit in one micro-batch, or in one window.
"""

import dataclasses
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxunlearn.core.data import batches
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.lm.inference.likelihood import logit_columns, with_gradient
from jaxunlearn.lm.lora.adding import has_adapter
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.transformer.decoder import Decoder, Stream
from jaxunlearn.lm.transformer.trimmed import trim
from jaxunlearn.lm.unlearning.losses import Loss
from jaxunlearn.lm.unlearning.micro_batches import MicroBatches, Targets


class Update(NamedTuple):
    """
    Attributes:
        losses, factors: For each term.
        original: The original model's `params`, of which only the output layer is read.
        streams: Of each micro-batch, after blocks in and before which nothing trains. Those then never run.
    """

    batches: MicroBatches
    losses: tuple[Loss, ...]
    factors: Any
    original: PyTree
    streams: Stream | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """Each micro-batch is differentiated at once, so only its activations are ever held.

    The model comes with a pair as its state: its own, and a place for each term's value before its factor.

    Attributes:
        depth: The losses read the activations after this many blocks, and the rest never run. None is for logits.
        trainable: As in `Descent`.
        logits: Without these, the losses read the output layer's input.
    """

    remat: bool
    depth: int | None = None
    trainable: tuple[bool, ...] | None = None
    logits: bool = True

    def __call__(self, model: Any, rows: Any, key: jax.Array, update: Update) -> tuple[jax.Array, PyTree]:
        leaves, structure = jax.tree.flatten(model.params)
        flags, model = self.trainable or (True,) * len(leaves), model.replace(state=model.state[0])
        fixed, tokens = jax.lax.stop_gradient(leaves), update.batches.tokens
        has_logits = self.logits and self.depth is None

        def read(at: Any, free: list[jax.Array]) -> tuple[jax.Array, jax.Array | None]:
            each = iter(free)
            params = jax.tree.unflatten(
                structure, [next(each) if flag else leaf for leaf, flag in zip(fixed, flags, strict=True)]
            )
            own = model.replace(params=params)
            batch, after = batches.take((tokens[:-1], update.streams), at)
            found = features(own, batch, self.depth, remat=self.remat, after=after, frozen=has_adapter(model))
            return found, own.decoder().table if has_logits and {"embedding", "head"} & set(params) else None

        def add(at: Any, total: Any) -> Any:
            (found, table), pull = jax.vjp(partial(read, at), list(compress(fixed, flags)))
            slopes, values = optax.tree.zeros_like((found, table), jnp.float32), []
            for loss, factor, targets in zip(update.losses, update.factors, update.batches.terms, strict=True):
                term = partial(_add_chunk, networks, found, loss, factor, targets)
                value, slopes = jax.lax.fori_loop(targets.edges[at], targets.edges[at + 1], term, (0.0, slopes))
                values.append(value)
            return optax.tree.add(total, (jnp.stack(values), *pull(optax.tree.cast_like(slopes, (found, table)))))

        both = jax.tree.unflatten(structure, fixed), update.original
        networks = [model.replace(params=params).decoder() for params in both] if has_logits else None
        zeros = partial(optax.tree.zeros_like, (update.factors, list(compress(fixed, flags))), jnp.float32)
        if len(tokens.ids) > 1:
            values, gradient = jax.lax.fori_loop(0, tokens.count, add, zeros())
        else:
            # Outside a loop XLA drops the zeros, which are as large as the weights. The branch makes the optimiser wait
            # for the whole gradient, or XLA would copy each weight so that it could be updated while still being read.
            values, gradient = jax.lax.cond(tokens.count > 0, lambda: add(0, zeros()), zeros)
        return with_gradient(list(compress(leaves, flags)), update.factors @ values, gradient), (model.state, values)


@lru_cache
def restricted(optimizer: optax.GradientTransformation, trainable: tuple[bool, ...]) -> optax.GradientTransformation:
    """With no state for the other weights."""
    return optax.masked(optimizer, lambda params: jax.tree.unflatten(jax.tree.structure(params), trainable))


def features(
    model: LanguageModel,
    tokens: Any,
    depth: int | None,
    *,
    remat: bool = False,
    after: Stream | None = None,
    frozen: bool = False,
) -> jax.Array:
    """Of one micro-batch, as [tokens, width]. With `frozen`, nothing but an adapter may be differentiated."""
    (ids, positions, ends), network = tokens, model.decoder()
    if frozen and depth is None:
        trim(network, ids)
    found = network.read(ids, positions=positions, ends=ends, remat=remat, depth=depth, after=after)[0]
    return found.reshape(ids.size, -1).astype(jnp.float32)


def _add_chunk(
    networks: list[Decoder] | None, found: jax.Array, loss: Loss, factor: Any, targets: Targets, at: Any, total: Any
) -> Any:
    """Adds to the term's value, and to the slopes in the features and in the output layer, if that trains."""
    (value, (of_found, of_table)), (places, labels, weights, original) = total, batches.take(targets[:-1], at)
    if networks is None:
        own, slopes = loss(found[places], original, labels, weights)
        return value + own, (of_found.at[places].add(factor * slopes), None)
    network, before = networks
    logits, pull = jax.vjp(partial(logit_columns, network), found[places], network.table)
    original = None if original is None else logit_columns(before, original, before.table)
    own, slopes = loss(logits, original, labels, weights)
    of_chunk, of_own_table = pull(factor * slopes)
    return value + own, (of_found.at[places].add(of_chunk), None if of_table is None else of_table + of_own_table)
