"""One compiled program for an optimiser whose schedule depends on the step count.

optax fixes a schedule's length in Python, so each new count would be a new program. But the traced updates differ
only in a few numbers. Those are moved into the optimiser's state, where they are data.
"""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax
from jax.extend.core import Literal

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree

# Two unrelated counts, beyond any warm-up. The numbers that differ between them are the ones that depend on the count.
PROBES = (700_001, 1_000_003)


class Scheduled(NamedTuple):
    """
    Attributes:
        optimizer: Equal for the counts that can share a program. Only its `update` is of use.
        init: `init(params)` gives its state for this count, without compiling anything for the count.
    """

    optimizer: Any
    init: Callable[[PyTree], PyTree]


def for_steps(optimizer: Any, steps: int, params: PyTree) -> Scheduled:
    """A recipe's optimiser, which may be a function of the step count."""
    if not callable(optimizer):
        return Scheduled(optimizer, optimizer.init)
    leaves, structure = jax.tree.flatten(params)
    return _shared(optimizer, steps, structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))


@lru_cache(maxsize=32)
def made(make: Callable[[int], Any], steps: int) -> optax.GradientTransformation:
    # Each call returns new closures, which would be compiled anew.
    optimizer = make(steps)
    if not hasattr(optimizer, "update"):
        raise InputError(f"optimizer({steps}) returned {type(optimizer).__name__}, not an optax transformation.")
    return optimizer


class _Trace(NamedTuple):
    """An update as a list of equations over numbered values: its inputs, its constants, and then their results."""

    outline: tuple[Any, ...]
    constants: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Lifted:
    outline: tuple[Any, ...]
    # The bytes of each constant that is compiled in; None for one that is read from the state.
    fixed: tuple[bytes | None, ...]
    constants: list[np.ndarray] = dataclasses.field(compare=False)

    def update(self, gradient: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        (inner, numbers), (equations, results, structure, _) = state, self.outline
        lifted = iter(numbers)
        known = [next(lifted) if raw is None else value for raw, value in zip(self.fixed, self.constants, strict=True)]
        values = {"constant": known, "value": jax.tree.leaves((gradient, inner, params))}
        for primitive, settings, operands in equations:
            found = primitive.bind(*(values[kind][at] for kind, at in operands), **dict(settings))
            values["value"] += found if primitive.multiple_results else [found]
        updates, inner = jax.tree.unflatten(structure, [values[kind][at] for kind, at in results])
        return updates, (inner, numbers)


@lru_cache(maxsize=1024)
def _shared(make: Callable[[int], Any], steps: int, structure: Any, shapes: tuple[Any, ...]) -> Scheduled:
    optimizer = made(make, steps)
    first, second = (_probe(make, count, structure, shapes) for count in PROBES)
    own = _trace(optimizer, structure, shapes)
    if own is None or first is None or second is None or not own.outline == first.outline == second.outline:
        return Scheduled(optimizer, optimizer.init)
    varies = [a.tobytes() != b.tobytes() for a, b in zip(first.constants, second.constants, strict=True)]
    fixed = tuple(None if moves else value.tobytes() for moves, value in zip(varies, own.constants, strict=True))
    numbers = [value for moves, value in zip(varies, own.constants, strict=True) if moves]
    return Scheduled(_Lifted(own.outline, fixed, own.constants), lambda params: (optimizer.init(params), numbers))


@lru_cache(maxsize=16)
def _probe(make: Callable[[int], Any], steps: int, structure: Any, shapes: tuple[Any, ...]) -> _Trace | None:
    return _trace(made(make, steps), structure, shapes)


def _trace(optimizer: Any, structure: Any, shapes: tuple[Any, ...]) -> _Trace | None:
    """None if the update has a branch, a loop or a callback, inside which the count could hide."""
    params = jax.tree.unflatten(structure, shapes)
    with jax.disable_jit():  # makes the program one flat list of primitives
        state = jax.eval_shape(optimizer.init, params)
        program, outputs = jax.make_jaxpr(optimizer.update, return_shape=True)(params, state, params)
    jaxpr, constants = program.jaxpr, [np.asarray(value) for value in program.consts]
    places = {var: ("value", at) for at, var in enumerate(jaxpr.invars)}
    places |= {var: ("constant", at) for at, var in enumerate(jaxpr.constvars)}
    count = len(jaxpr.invars)

    def place(atom: Any) -> tuple[str, int]:
        if not isinstance(atom, Literal):
            return places[atom]
        constants.append(np.asarray(atom.val, cast(Any, atom.aval).dtype))
        return "constant", len(constants) - 1

    equations = []
    for equation in jaxpr.eqns:
        inner = jax.tree.leaves(list(equation.params.values()))
        if any(hasattr(value, "eqns") or callable(value) for value in inner):
            return None
        equations.append((equation.primitive, tuple(equation.params.items()), tuple(map(place, equation.invars))))
        places |= {var: ("value", count + at) for at, var in enumerate(equation.outvars)}
        count += len(equation.outvars)
    results = tuple(map(place, jaxpr.outvars))
    forms = tuple((value.shape, value.dtype) for value in constants)
    return _Trace((tuple(equations), results, jax.tree.structure(outputs), forms), constants)
