"""What the model should predict at the tokens of a span, and the loss for missing that on either side."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import log_softmax, logit_columns, selected
from jaxunlearn.lm.model import LanguageModel
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.passage import Passage

# The weights of the squared error in the token's log-odds, and of the divergence among the other tokens.
_ODDS, _OTHERS = 0.125, 0.3
_MOST_ENTROPY, _LEAST_SHARPNESS = 5.0, 0.4
# A token goes behind up to this many others, at up to this many times its loss.
_MOST_PLACES, _MOST_RAISE = 12, 1.4


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Goal:
    """A loss for the step, whose labels are positions in these arrays.

    The log-odds, unlike the likelihood, keep their slope when a token is certain and when it is out of the question.

    Attributes:
        teacher, features: Their logits times `sharpness` say how the other tokens share what the token leaves.
    """

    teacher: LanguageModel
    features: Any
    tokens: Any
    odds: Any
    sharpness: Any
    compares: ClassVar[bool] = False

    @classmethod
    def of(cls, teacher: Outputs, lessons: Sequence[Passage], *, flatten: bool) -> Self:
        """With `flatten`, the other tokens are spread until the token is a typical one among them.

        A model that knows the answer leaves them too peaked, and the secret would stand out from others of its form.
        """
        features = teacher.features([lesson.text for lesson in lessons])
        tokens = np.concatenate([lesson.text.tokens[lesson.text.mask] for lesson in lessons]).astype(np.int32)
        loss = np.concatenate([lesson.loss for lesson in lessons]).astype(np.float32).clip(1e-4, 60)
        sharpness = np.ones(len(loss), np.float32)
        if flatten:
            search = np.concatenate([lesson.search for lesson in lessons])
            places = np.minimum(np.exp(search).round(), _MOST_PLACES).astype(np.int32)
            found = teacher.by_chunk(_flattened, features, tokens, np.minimum(loss, _MOST_ENTROPY), places)
            sharpness, rivals = (np.concatenate(parts)[: len(loss)] for parts in zip(*found, strict=True))
            # Where no token is likely, one can have its loss and still be the first choice.
            loss = np.clip(rivals, loss, _MOST_RAISE * loss)
        columns = features, tokens, -np.log(np.expm1(loss)), sharpness
        return cls(teacher.model, *batches.pad(columns, batches.bucket(len(loss), 1024)))

    def __call__(self, logits: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> Any:
        network, tokens = self.teacher.decoder(), self.tokens[labels]
        is_token = jax.nn.one_hot(tokens, len(logits), dtype=bool, axis=0)
        taught = logit_columns(network, self.features[labels], network.table) * self.sharpness[labels][None]
        log_p, log_q = _among_others(logits, is_token), _among_others(taught, is_token)
        p, q = jnp.exp(log_p), jnp.exp(log_q)
        # Any other token's logit less its log-probability is the log of their total.
        other = (tokens == 0).astype(jnp.int32)
        error = selected(logits, tokens) - selected(logits, other) + selected(log_p, other) - self.odds[labels]
        values = _ODDS * error**2 + _OTHERS * (q * (log_q - log_p)).sum(0)
        slopes = 2 * _ODDS * error[None] * (is_token - p) + _OTHERS * (p - q)
        return weights @ values, weights[None] * slopes


def _among_others(logits: jax.Array, is_token: jax.Array) -> jax.Array:
    return log_softmax(jnp.where(is_token, -1e9, logits))


@jax.jit
def _flattened(model: LanguageModel, features: Any, tokens: Any, entropy: Any, places: Any) -> tuple[Any, Any]:
    """The factor on the logits that gives the other tokens about that entropy, and the loss at that place."""
    network = model.decoder()
    logits = logit_columns(network, features, network.table)
    is_token = jax.nn.one_hot(tokens, len(logits), dtype=bool, axis=0)

    def halve(_: Any, bounds: Any) -> Any:
        middle = (bounds[0] + bounds[1]) / 2
        log_p = _among_others(logits * middle[None], is_token)
        too_flat = -(jnp.exp(log_p) * log_p).sum(0) > entropy
        return jnp.where(too_flat, middle, bounds[0]), jnp.where(too_flat, bounds[1], middle)

    factor = jax.lax.fori_loop(0, 4, halve, (jnp.full_like(entropy, _LEAST_SHARPNESS), jnp.ones_like(entropy)))[1]
    best = jax.lax.top_k(_among_others(logits * factor[None], is_token).T, min(_MOST_PLACES, len(logits) - 1))[0]
    return factor, -selected(best.T, places - 1)
