"""The two losses of an edit: for missing a span's target on either side, and for moving any other token."""

import dataclasses
from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxunlearn.core.data import batches
from jaxunlearn.lm.inference.likelihood import selected
from jaxunlearn.lm.inference.texts import Text
from jaxunlearn.lm.unlearning.edit.shortlist import Head, Shortlist
from jaxunlearn.lm.unlearning.outputs import Outputs
from jaxunlearn.lm.unlearning.spans.passage import COSTLY, Passage

# The weights of the squared error in the token's log-odds, and of the divergence among the other tokens.
_ODDS, _OTHERS = 0.125, 0.3
_MOST_ENTROPY, _LEAST_SHARPNESS = 5.0, 0.4
# A token goes behind up to this many others, at up to this many times its loss.
_MOST_PLACES, _MOST_RAISE = 12, 1.4
_CHUNK, _SAME_WORDS = 128, 6


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Goal:
    """A loss of the features, whose labels are positions in these arrays.

    The log-odds, unlike the likelihood, keep their slope when a token is certain and when it is out of the question.

    Attributes:
        teacher, features: Their logits times `sharpness` say how the other tokens share what the token leaves.
        tokens: As rows of the heads.
    """

    head: Head
    teacher: Head
    features: Any
    tokens: Any
    odds: Any
    sharpness: Any
    compares: ClassVar[bool] = False

    @classmethod
    def of(
        cls, head: Head, shortlist: Shortlist, teacher: Outputs, lessons: Sequence[Passage], *, flatten: bool
    ) -> Self:
        """With `flatten`, the other tokens are spread until the token is a typical one among them.

        A model that knows the answer leaves them too peaked, and the secret would stand out from others of its form.
        """
        features, taught = teacher.features([lesson.text for lesson in lessons]), shortlist.head(teacher.model)
        tokens = np.concatenate([lesson.text.tokens[lesson.text.mask] for lesson in lessons])
        tokens = np.searchsorted(shortlist.tokens, tokens).astype(np.int32)
        loss = np.concatenate([lesson.loss for lesson in lessons]).astype(np.float32).clip(1e-4, 60)
        sharpness = np.ones(len(loss), np.float32)
        if flatten:
            search = np.concatenate([lesson.search for lesson in lessons])
            places = np.minimum(np.exp(search).round(), _MOST_PLACES).astype(np.int32)
            rows = features, tokens, np.minimum(loss, _MOST_ENTROPY), places
            chunks = (batches.pad(batches.take(rows, span), _CHUNK) for span in batches.spans(len(loss), _CHUNK))
            found = [_flattened(taught, *chunk) for chunk in chunks]
            sharpness, rivals = (np.concatenate(parts)[: len(loss)] for parts in zip(*found, strict=True))
            # Where no token is likely, one can have its loss and still be the first choice.
            loss = np.clip(rivals, loss, _MOST_RAISE * loss)
        columns = features, tokens, -np.log(np.expm1(loss)), sharpness
        return cls(head, taught, *batches.pad(columns, batches.bucket(len(loss), 1024)))

    def __call__(self, features: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> Any:
        tokens, (logits, pull) = self.tokens[labels], jax.vjp(self.head.logits, features)
        taught = self.teacher.logits(self.features[labels]) * self.sharpness[labels][None]
        log_p, log_q = self.head.log_chances(logits, tokens), self.teacher.log_chances(taught, tokens)
        p, q = jnp.exp(log_p), jnp.exp(log_q)
        # Any other token's logit less its log-probability is the log of their total.
        other = (tokens == 0).astype(jnp.int32)
        total = selected(logits, other) + self.head.offsets[other] - selected(log_p, other)
        error = selected(logits, tokens) - total - self.odds[labels]
        values = _ODDS * error**2 + _OTHERS * (q * (log_q - log_p)).sum(0)
        slopes = 2 * _ODDS * error[None] * (jax.nn.one_hot(tokens, len(logits), axis=0) - p) + _OTHERS * (p - q)
        return weights @ values, *pull(weights[None] * slopes)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Hold:
    """KL(original ‖ model), from the features of each. A label is a row of the head that is left free, or -1."""

    head: Head
    compares: ClassVar[bool] = True

    def __call__(self, features: jax.Array, original: Any, labels: jax.Array, weights: jax.Array) -> Any:
        logits, pull = jax.vjp(self.head.logits, features)
        log_p, log_q = (self.head.log_chances(each, labels) for each in (logits, self.head.logits(original)))
        p, q = jnp.exp(log_p), jnp.exp(log_q)
        return weights @ (q * (log_q - log_p)).sum(0), *pull(weights[None] * (p - q))


def freed(held: Sequence[Text], lessons: Sequence[Passage], shortlist: Shortlist) -> list[np.ndarray]:
    """`Hold`'s labels, so that it keeps nothing in place that a lesson moves.

    That is a lesson's own token after the same words, and a secret where the model gives it for someone else's.
    """
    moved = {gram for each in lessons for gram in _grams(each.text)}
    costly = {gram[-3:-1]: gram[-1] for each in lessons for gram in compress(_grams(each.text), each.loss > COSTLY)}

    def label(gram: tuple[int, ...]) -> int:
        if any(gram[start:] in moved for start in range(len(gram) - 1)):
            return int(np.searchsorted(shortlist.tokens, gram[-1]))
        secret = costly.get(gram[-3:-1], gram[-1])
        return -1 if secret == gram[-1] else int(np.searchsorted(shortlist.tokens, secret))

    return [np.array(list(map(label, _grams(text)))) for text in held]


def _grams(text: Text) -> list[tuple[int, ...]]:
    """Each target with the tokens before it. Two people's texts differ within so many."""
    tokens = text.tokens.tolist()
    return [tuple(tokens[max(at - _SAME_WORDS, 0) : at + 1]) for at in text.places.tolist()]


@jax.jit
def _flattened(head: Head, features: Any, tokens: Any, entropy: Any, places: Any) -> tuple[Any, Any]:
    """The factor on the logits that gives the other tokens about that entropy, and the loss at that place."""
    logits, offsets = head.logits(features), head.offsets[:, None]

    def halve(_: Any, bounds: Any) -> Any:
        middle = (bounds[0] + bounds[1]) / 2
        log_p = head.log_chances(logits * middle[None], tokens)
        too_flat = -(jnp.exp(log_p) * (log_p - offsets)).sum(0) > entropy
        return jnp.where(too_flat, middle, bounds[0]), jnp.where(too_flat, bounds[1], middle)

    factor = jax.lax.fori_loop(0, 4, halve, (jnp.full_like(entropy, _LEAST_SHARPNESS), jnp.ones_like(entropy)))[1]
    log_p = head.log_chances(logits * factor[None], tokens) - offsets
    return factor, -selected(jax.lax.top_k(log_p.T, min(_MOST_PLACES, len(logits) - 1))[0].T, places - 1)
