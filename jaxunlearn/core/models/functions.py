"""A plain function as a model's forward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.arguments import spread


@dataclasses.dataclass(frozen=True)
class Function:
    fn: Callable[..., Any]
    stateful: bool

    def __call__(self, params: Any, state: Any, x: Batch, key: Any, train: bool) -> tuple[Any, Any]:
        inputs, named = spread(self.fn, x, after=1 + self.stateful)
        if not self.stateful:
            return self.fn(params, *inputs, **named), state
        # A function may split its key before it looks at the mode.
        key = jax.random.key(0) if key is None and not train else key
        # On a copy of the containers, in case the function writes into them.
        result = self.fn(params, jax.tree.map(lambda leaf: leaf, state), *inputs, **named, key=key, train=train)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(f"With state, fn must return (outputs, state), not {type(result).__name__}.")
        old: Any = jax.tree.structure(state)
        if old != (new := jax.tree.structure(result[1])):
            raise InputError(f"fn must return a state like the one that it is given, {old}, not {new}.")
        return result if train else (result[0], state)
