"""Reading a traced program. No other file knows how JAX represents one, which changes between its versions."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.models.model import Model

PRODUCTS = ("dot_general", "conv_general_dilated")
PLACEMENTS = ("sharding_constraint", "reshard")

_NATIVE = ContextVar("native", default=False)


class Value:
    """An input, a constant or a result in a program. It can be a key, and equals only itself."""

    def __init__(self, atom: Any) -> None:
        self.atom = atom
        # A token, which orders side effects, has neither.
        self.shape: tuple[int, ...] = getattr(atom.aval, "shape", ())
        self.dtype: Any = getattr(atom.aval, "dtype", None)
        self.size = math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """One use of a primitive, such as "dot_general", with its `settings`, such as "dimension_numbers"."""

    name: str
    operands: list[Value]
    results: list[Value]
    settings: dict[str, Any]
    primitive: Any

    @cached_property
    def inner(self) -> list["Program"]:
        """The programs that it calls: the body of a loop, a branch, a `jit` or a custom derivative."""
        return [Program(each) for each in jax.tree.leaves(list(self.settings.values())) if hasattr(each, "eqns")]

    def walk(self) -> Iterator["Equation"]:
        """Itself, and the equations inside it at any depth."""
        yield self
        for program in self.inner:
            yield from program.walk()


class Program:
    """
    Attributes:
        inputs: One for each leaf of the arguments.
        arguments: The same, with a list for each argument.
        constants: The arrays that it closes over.
        literals: The numbers that are written into its equations.
    """

    def __init__(self, traced: Any, arguments: Sequence[Any] = ()) -> None:
        self._traced, jaxpr = traced, getattr(traced, "jaxpr", traced)
        variables: dict[Any, Value] = {}
        self.literals: dict[Value, Any] = {}

        def wrapped(atom: Any) -> Value:
            if isinstance(atom, Literal):
                self.literals[value := Value(atom)] = atom.val
                return value
            return variables.get(atom) or variables.setdefault(atom, Value(atom))

        self.inputs = list(map(wrapped, jaxpr.invars))
        inputs = iter(self.inputs)
        self.arguments = [list(islice(inputs, len(jax.tree.leaves(argument)))) for argument in arguments]
        self.constants = dict(zip(map(wrapped, jaxpr.constvars), getattr(traced, "consts", ()), strict=False))
        self.equations = [
            Equation(
                each.primitive.name,
                list(map(wrapped, each.invars)),
                list(map(wrapped, each.outvars)),
                each.params,
                each.primitive,
            )
            for each in jaxpr.eqns
        ]
        self.outputs = list(map(wrapped, jaxpr.outvars))

    def walk(self) -> Iterator[Equation]:
        """Its equations, and those inside them."""
        for equation in self.equations:
            yield from equation.walk()

    def programs(self) -> Iterator["Program"]:
        """Itself, and the programs inside it at any depth."""
        yield self
        for equation in self.equations:
            for program in equation.inner:
                yield from program.programs()

    def sources(self) -> dict[Value, frozenset[Value]]:
        """The inputs that each value is computed from, in inner programs too. A loop counts for one turn."""
        found = {value: frozenset({value}) for value in self.inputs}
        _spread(self, found)
        return found

    def reached(self, values: Iterable[Value]) -> set[Value]:
        """Those values, and all that are computed from any of them."""
        reached = set(values)
        for equation in self.equations:
            if not reached.isdisjoint(equation.operands):
                reached.update(equation.results)
        return reached

    def needed(self, values: Sequence[Value] | None = None) -> list[Equation]:
        """The equations that `values` or the outputs depend on, in order. Not those of a head that is not used."""
        wanted, needed = set(self.outputs if values is None else values), []
        for equation in reversed(self.equations):
            if not wanted.isdisjoint(equation.results):
                wanted.update(equation.operands)
                needed.append(equation)
        return needed[::-1]

    def tap(self, values: Sequence[Value], *arguments: Any) -> list[jax.Array]:
        """What those values are for these arguments. What they do not need is neither traced nor computed."""
        jaxpr, needed = self._traced.jaxpr, set(self.needed(values))
        cut = jaxpr.replace(
            eqns=[own for own, equation in zip(jaxpr.eqns, self.equations, strict=True) if equation in needed],
            outvars=[value.atom for value in values],
            debug_info=jaxpr.debug_info._replace(result_paths=None),
        )
        return jaxpr_as_fun(self._traced.replace(jaxpr=cut))(*jax.tree.leaves(arguments))


def _spread(program: Program, found: dict[Value, frozenset[Value]]) -> None:
    for equation in program.equations:
        used = [found.setdefault(value, frozenset()) for value in equation.operands]
        found |= dict.fromkeys(equation.results, frozenset[Value]().union(*used))
        for inner in equation.inner:
            # An inner program's inputs are the last of its call's.
            found |= zip(reversed(inner.inputs), reversed(used), strict=False)
            _spread(inner, found)


def trace(function: Callable[..., Any], *arguments: Any) -> Program:
    """The arguments' leaves may be arrays or `shapes`."""
    return Program(jax.make_jaxpr(function)(*arguments), arguments)


def flat(function: Callable[..., Any], *arguments: Any) -> Program:
    """As one list of primitives, with loops unrolled."""
    with native(), jax.disable_jit():
        return trace(function, *arguments)


def forward(model: Model, x: Batch) -> Program:
    """The `flat` program of evaluation. Its arguments are the weights, the state and `x`."""
    return flat(lambda params, state, x: model.apply(params, state, x)[0], model.params, model.state, x)


def lowered(function: Callable[..., Any], *arguments: Any) -> tuple[Program, str]:
    """The program as `jit` traces it, and the text that it hands to the compiler."""
    traced = jax.jit(function).trace(*arguments)
    return Program(traced.jaxpr, arguments), traced.lower().as_text()


class Shapes(NamedTuple):
    """A pytree without its values, as the key of a cache of programs."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Any) -> "Shapes":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves))

    def tree(self) -> Any:
        """With a `ShapeDtypeStruct` for each leaf."""
        return jax.tree.unflatten(self.structure, self.leaves)


@contextlib.contextmanager
def native() -> Iterator[None]:
    """Have our networks trace plain `lax.conv_general_dilated`. A `jit` that was traced before is unaffected."""
    token = _NATIVE.set(True)
    try:
        yield
    finally:
        _NATIVE.reset(token)


def is_native() -> bool:
    return _NATIVE.get()


@dataclasses.dataclass(frozen=True)
class Outline:
    """A function with its constants taken out. Functions that differ only in those have equal outlines.

    Values go by number: the constants first, then the inputs, then each equation's results.
    """

    equations: tuple[tuple[Any, tuple[Any, ...], tuple[int, ...]], ...]
    outputs: tuple[int, ...]
    structure: Any
    constants: tuple[tuple[Any, ...], ...]

    def __call__(self, constants: Sequence[Any], *arguments: Any) -> Any:
        values = [*constants, *jax.tree.leaves(arguments)]
        for primitive, settings, operands in self.equations:
            found = primitive.bind(*(values[at] for at in operands), **dict(settings))
            values += found if primitive.multiple_results else [found]
        return jax.tree.unflatten(self.structure, [values[at] for at in self.outputs])


def outline(function: Callable[..., Any], *arguments: Any) -> tuple[Outline, list[np.ndarray]] | None:
    """With its constants. None if it has a branch, a loop or a callback, inside which more could hide."""
    with jax.disable_jit():
        traced, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = Program(traced)
    if any(each.inner or any(map(callable, jax.tree.leaves(each.settings))) for each in program.equations):
        return None
    constants = program.constants | program.literals
    results = [value for equation in program.equations for value in equation.results]
    number = {value: at for at, value in enumerate([*constants, *program.inputs, *results])}.__getitem__
    equations = tuple(
        (each.primitive, tuple(each.settings.items()), tuple(map(number, each.operands))) for each in program.equations
    )
    forms = tuple((value.shape, value.dtype) for value in constants)
    found = Outline(equations, tuple(map(number, program.outputs)), jax.tree.structure(outputs), forms)
    return found, [np.asarray(array, value.dtype) for value, array in constants.items()]
