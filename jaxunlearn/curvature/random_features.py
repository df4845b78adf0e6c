"""Random Fourier features (Rahimi and Recht, 2007) as whole numbers, whose bits no batch or machine can change.

Their inner products approximate the Gaussian kernel exp(−‖x − x′‖² / (2 length²)).
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from jaxunlearn.core.data.batches import spans
from jaxunlearn.curvature.ridge import LARGEST, product

# The steps in a whole turn, in one standard deviation of a direction, and the bits kept of an input.
_TURN, _DEVIATION, _BITS = 2**18, 32, 24


class RandomFeatures(NamedTuple):
    """
    Attributes:
        directions: (inputs, features), in int8.
        phases: One for each feature, in steps of a turn.
    """

    directions: np.ndarray
    phases: np.ndarray

    @classmethod
    def draw(cls, inputs: int, features: int, seed: int) -> "RandomFeatures":
        """Normal directions, made orthogonal in blocks (Yu et al., 2016), which makes the kernel less noisy."""
        random = np.random.default_rng(seed)
        normal = random.standard_normal((features, inputs)).T
        blocks = [qr(normal[:, span], mode="economic", check_finite=False)[0] for span in spans(features, inputs)]
        directions = np.rint(np.hstack(blocks) * (_DEVIATION * np.linalg.norm(normal, axis=0)))
        return cls(directions.clip(-127, 127).astype(np.int8), random.integers(_TURN, size=features, dtype=np.int32))

    def __call__(self, x: np.ndarray, length: float) -> np.ndarray:
        """`LARGEST` · cos(x · direction / length + phase), rounded, in float64."""
        # Each row as whole numbers times its own power of two, so that the product is exact in any order.
        exponents = np.frexp(np.abs(x).max(axis=1, keepdims=True))[1] - _BITS
        whole = np.rint(np.ldexp(x.astype(np.float64), -exponents))
        angles = product(np.asarray(self.directions, np.float64).T, whole.T).T
        # The cap keeps the angles within int64. It binds only on a row millions of lengths from the origin.
        angles *= np.minimum(np.ldexp(_TURN / (2 * math.pi * _DEVIATION * length), exponents), 512)
        steps = angles.astype(np.int64)
        steps += np.asarray(self.phases)
        steps &= _TURN - 1
        angles[...] = cosines().take(steps, mode="wrap")
        return angles


@functools.cache
def cosines() -> np.ndarray:
    """None of them is near enough to a tie for one machine's cosine to round otherwise than another's."""
    return np.rint(LARGEST * np.cos(2 * np.pi * (np.arange(_TURN) + 0.5) / _TURN)).astype(np.int16)
