"""The losses of rows that a classifier is sure of.

In float32 they round to zero from a margin of about 17, and an attack on them is then blind to a leak. The logits still
hold the margin, so the loss is worked out again from those.
"""

import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.models.tasks import Losses

# Far under the least float32, so that it orders the zeros and passes no other loss.
_TIE_BREAK = 1e-50


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Of rows by classes, in float64 and with full relative precision even for the likeliest class."""
    z = logits.astype(np.float64)
    z -= z.max(axis=1, keepdims=True)
    odds = np.exp(z)
    odds[np.arange(len(z)), z.argmax(axis=1)] = 0  # it is 1, which would swallow the others
    return z - np.log1p(odds.sum(axis=1, keepdims=True))


@np.errstate(invalid="ignore")
def _cross_entropies(logits: np.ndarray, targets: np.ndarray, signs: bool) -> np.ndarray:
    """Both are rows by columns, and `targets` holds probabilities."""
    if signs:
        z = logits.astype(np.float64)
        sides = ((targets, np.logaddexp(0, -z)), (1 - targets, np.logaddexp(0, z)))
        return np.sum([np.where(share != 0, share * cost, 0) for share, cost in sides], axis=(0, 2))
    return np.where(targets != 0, -targets * log_softmax(logits), 0).sum(axis=1)


def refined(
    losses: np.ndarray, outputs: np.ndarray, targets: np.ndarray, loss: Losses | None, *, signs: bool
) -> np.ndarray:
    """`losses` without their rounding where `loss` is a multiple of the cross-entropy, and without ties at zero.

    Args:
        outputs: One logit a row, or one vector of them.
        targets: Labels, or an array like `outputs`.
        loss: None if it is known to be the cross-entropy itself.
    """
    logits, losses = outputs.reshape(len(outputs), -1), losses.astype(np.float64)
    wanted = targets.reshape(len(targets), -1).astype(np.float64)
    if wanted.shape != logits.shape:
        wanted = (wanted == np.arange(logits.shape[1])).astype(np.float64)
    exact = _cross_entropies(logits, wanted, signs)
    if loss is None:
        return exact

    def weight(margin: float) -> np.ndarray:
        """The loss over the cross-entropy, at a margin that rounding does not spoil."""
        mild = margin * (2 * wanted - 1)
        if not signs:
            mild = log_softmax(mild)  # some losses take log-probabilities
        mild = mild.astype(np.float64 if outputs.dtype == np.float64 else np.float32)
        return np.asarray(loss(mild.reshape(outputs.shape), targets)) / _cross_entropies(mild, wanted, signs)

    with np.errstate(invalid="ignore", divide="ignore"):
        first, second = weight(0), weight(1)
        size = 1 + np.abs(np.where(np.isfinite(logits), logits, 0)).max(axis=1).astype(np.float64)
        rounding = 8 * float(jnp.finfo(outputs.dtype).eps) * size
        same = np.isclose(first, second, 1e-4, 0) & (np.abs(losses - first * exact) <= first * rounding)
        return np.where(same, first * exact, np.where((losses == 0) & np.isfinite(exact), _TIE_BREAK * exact, losses))
