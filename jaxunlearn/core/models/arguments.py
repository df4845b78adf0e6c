"""How a user's function or module is called: with one input or several, and in which mode."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError, listed

Keywords: TypeAlias = tuple[tuple[str, Any], ...]

# The value that each of the usual mode arguments takes in training.
MODES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_NOT_INPUTS = {*MODES, "inference", "state", "key", "rng", "rngs"}


def mode_keywords(function: Callable[..., Any], given: Mapping[str, Any] | None, *, train: bool) -> Keywords:
    """Those that are given, or else whichever of the usual ones the function takes."""
    if given is None:
        parameters = inspect.signature(function).parameters
        given = {name: value == train for name, value in MODES.items() if name in parameters}
    return tuple(sorted(given.items()))


def spread(function: Callable[..., Any], x: Batch, *, after: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`x` as arguments. A tuple or a dict is unpacked if the function has a parameter for each of its arrays.

    Args:
        after: How many of the function's parameters come before its inputs.
    """
    if isinstance(x, tuple | Mapping) and len(x) > 1:
        parameters = list(inspect.signature(function).parameters.values())[after:]
        inputs = [each for each in parameters if each.name not in _NOT_INPUTS]
        kinds = [each.kind for each in inputs]
        if isinstance(x, Mapping):
            if x.keys() <= (names := {each.name for each in parameters}):
                return (), dict(x)
            required = [
                each for each in inputs if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD
            ]
            if len(required) > 1 and x.keys() & names:
                raise InputError(f"x has {listed([*x.keys() - names])}, but the network takes {listed(sorted(names))}.")
        elif inspect.Parameter.VAR_POSITIONAL in kinds or sum(
            kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds
        ) >= len(x):
            return x, {}
    return (x,), {}
