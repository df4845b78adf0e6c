"""What curvature costs, in passes over the rows. It is counted in operations, not seconds, so that results repeat."""

from typing import NamedTuple

import numpy as np

from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.preconditioners.inverse import MAX_BYTES, hessian_bytes

# A solve's steps are limited, so no more than `_MOST` are spent on waiting. Products inside a step are not.
_LEAST, _MOST, _MOST_PRODUCTS = 6, 500, 3000
# Sparse rows of more columns than this are steered by a head. A brief one costs about so many passes, at any size.
_WIDE, _HEAD = 1024, 25


class Costs(NamedTuple):
    """
    Attributes:
        hessian: Of the whole inverse; None if it may not be built.
        blocks: Of a softmax's block for each class, or of a head; None if they would save little.
        beyond: What the whole inverse costs over and above `hessian`, which is capped.
        head: Whether the blocks are a `HeadInverse`.
    """

    hessian: int | None = None
    blocks: int | None = None
    beyond: int = 0
    head: bool = False

    @classmethod
    def of(cls, objective: Objective, theta: np.ndarray) -> "Costs":
        (count, size, _), (outputs, width) = objective.hessian_shape(theta), theta.shape
        one_pass, gram = np.sum([part.operations(outputs) for part in objective.parts], axis=0)
        one_pass += 2e5
        whole = (gram * count * (size / width) ** 2 + count * size**3 / 10) / one_pass
        blocks = max(2 * _LEAST, (gram + outputs * width**3 / 10) / one_pass)
        fits = hessian_bytes(objective, theta) <= MAX_BYTES
        pays = objective.form.coupled and 8 * theta.size * width <= MAX_BYTES and blocks < min(whole / 4, _MOST)
        beyond = int(np.clip(whole - _MOST, 0, _MOST_PRODUCTS)) if fits else 0
        hessian = int(np.clip(whole, _LEAST, _MOST)) if fits else None
        if objective.parts[0].entries and width > _WIDE and whole > 4 * _HEAD and objective.penalty[0] > 0:
            return cls(hessian, _HEAD, beyond, head=True)
        return cls(hessian, int(blocks) if pays else None, beyond)
