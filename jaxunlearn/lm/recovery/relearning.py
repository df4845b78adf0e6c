"""A few steps of fine-tuning at each of several rates. One compiled step serves every model, rate and set of texts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from jaxunlearn.lm.inference.packing import Packed
from jaxunlearn.lm.inference.texts import Text, windows
from jaxunlearn.lm.lora.forward import projections
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.training.loop import Descent, finished

# As shares of a typical weight, since that differs tenfold between families.
_RATES = (3e-4, 1e-3, 3e-3)
_STEP_TOKENS, _MOST_PIECES = 96, 8


def _in_blocks(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[0].key == "blocks", params)


_ADAM = optax.masked(optax.adam(1.0, b1=0.8, b2=0.95), _in_blocks)


def _loss(model: Any, rows: Any, key: jax.Array, batch: Packed) -> Any:
    return model.packed_loss(batch), model.state


def rates_for(model: LanguageModel) -> list[float]:
    weights = flatten_dict(model.params)
    sizes = [float(_root_mean_square(weights[*path, "weight"])) for path in projections(model.config)]
    return [float(f"{rate * np.median(sizes):.1e}") for rate in _RATES]


@jax.jit
def _root_mean_square(weight: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(weight.astype(jnp.float32)).mean())


def lessons(texts: Sequence[Text], steps: int, length: int, rng: np.random.Generator) -> list[Packed]:
    """The batch of each step: windows of the texts in a random order, over and over."""
    chosen = [texts[at] for at in rng.permutation(len(texts))[: steps * _MOST_PIECES]]
    pieces, waiting, found = [window.piece for window in windows(chosen, length)], list[int](), []
    for _ in range(steps):
        waiting = waiting or rng.permutation(len(pieces)).tolist()
        tokens = np.cumsum([len(pieces[at].tokens) for at in waiting[:_MOST_PIECES]])
        count = min(int(np.searchsorted(tokens, _STEP_TOKENS)) + 1, len(tokens))
        batch, waiting = [pieces[at] for at in waiting[:count]], waiting[count:]
        found.append(Packed.of(batch, [-1 / sum(piece.targets for piece in batch)] * count, _MOST_PIECES, length))
    return found


def relearnt(model: LanguageModel, batches: Sequence[Packed], rates: Sequence[float]) -> Iterator[tuple[str, Any]]:
    """Checkpoints, each with its setting in words. The next step reuses a checkpoint's memory, so read it at once."""
    descent, key = Descent(_loss, _ADAM, tuple(jax.tree.leaves(_in_blocks(model.params)))), jax.random.key(0)
    for rate in rates:
        carry = descent.start(model)
        for done, batch in enumerate(batches, 1):
            carry = descent.run(model, carry, [], range(done - 1, done), key=key, rates=np.array([rate]), given=batch)
            if done == len(batches) or (done > 1 and math.log2(done).is_integer()):
                yield f"{done:,} step{'s' * (done > 1)} at a rate of {rate:.2g}", finished(model, carry)
