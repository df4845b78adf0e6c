"""One compiled program for an optimiser whose schedule depends on the step count.

optax fixes a schedule's length in Python and refuses a traced one, so each request to SISA would compile anew. But
the traced updates differ only in a few numbers. Those are moved into the optimiser's state, where they are data.
"""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.jaxprs import Outline, Shapes, outline
from jaxunlearn.core.models.model import PyTree

# Two unrelated counts, beyond any warm-up. The numbers that differ between them are the ones that depend on the count.
PROBES = (700_001, 1_000_003)

Scheduled: TypeAlias = tuple[Any, Callable[[PyTree], PyTree]]


def for_steps(optimizer: Any, steps: int, params: PyTree) -> Scheduled:
    """A recipe's optimiser, which may be a function of the step count, and `init(params)` for its state at this count.

    The optimiser is equal for the counts that can share a program, and only its `update` is of use. `init` compiles
    nothing for the count.
    """
    return _shared(optimizer, steps, Shapes.of(params)) if callable(optimizer) else (optimizer, optimizer.init)


@lru_cache(maxsize=32)
def made(make: Any, steps: int) -> optax.GradientTransformation:
    """A recipe's optimiser for that count. It is cached, as each call's new closures would be compiled anew."""
    optimizer = make(steps) if callable(make) else make
    if not hasattr(optimizer, "update"):
        raise InputError(f"optimizer({steps}) returned {type(optimizer).__name__}, not an optax transformation.")
    return optimizer


@dataclasses.dataclass(frozen=True)
class _Lifted:
    outline: Outline
    # The bytes of each constant that is compiled in; None for one that is read from the state.
    fixed: tuple[bytes | None, ...]
    constants: list[np.ndarray] = dataclasses.field(compare=False)

    def update(self, gradient: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        inner, numbers = state
        lifted = iter(numbers)
        known = [next(lifted) if raw is None else value for raw, value in zip(self.fixed, self.constants, strict=True)]
        updates, inner = self.outline(known, gradient, inner, params)
        return updates, (inner, numbers)


@lru_cache(maxsize=1024)
def _shared(make: Callable[[int], Any], steps: int, shapes: Shapes) -> Scheduled:
    optimizer = made(make, steps)
    own, first, second = (_traced(make, count, shapes) for count in (steps, *PROBES))
    if own is None or first is None or second is None or not own[0] == first[0] == second[0]:
        return optimizer, optimizer.init
    varies = [a.tobytes() != b.tobytes() for a, b in zip(first[1], second[1], strict=True)]
    update, constants = own
    fixed = tuple(None if moves else value.tobytes() for moves, value in zip(varies, constants, strict=True))
    numbers = [value for moves, value in zip(varies, constants, strict=True) if moves]
    return _Lifted(update, fixed, constants), lambda params: (optimizer.init(params), numbers)


@lru_cache(maxsize=24)
def _traced(make: Callable[[int], Any], steps: int, shapes: Shapes) -> tuple[Outline, list[np.ndarray]] | None:
    optimizer, params = made(make, steps), shapes.tree()
    try:
        return outline(optimizer.update, params, jax.eval_shape(optimizer.init, params), params)
    except (TypeError, ValueError, AttributeError):
        return None  # it wants the loss too, or else training will say what is wrong
