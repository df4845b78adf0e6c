"""What a recipe's training step holds of its own. Training again cannot show that, since it would hold it again."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models import frozen, jaxprs
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.training.feed import Feed, Rows
from jaxunlearn.training.loop import Carry, Descent, Signature, take_steps
from jaxunlearn.training.recipe import MeanLoss, Recipe
from jaxunlearn.training.schedule import PROBES, made

# A row with fewer distinct values could be in a table of indices or a mask by chance.
_TELLING_VALUES = 3


class Held(NamedTuple):
    """What a recipe's augmentation, loss, optimiser and network close over.

    Attributes:
        arrays: Those of numbers, unless all their entries are equal.
        opaque: The step cannot be seen into, as when it calls back into Python.
    """

    arrays: Sequence[np.ndarray] = ()
    opaque: bool = False

    @classmethod
    def by(cls, recipe: Recipe, model: Model, data: Dataset) -> "Held":
        """`model` is one that the recipe has built. Only the shapes and dtypes of the rows are used."""
        with precision_scope(model), placed(model) as own:
            descent = Descent(MeanLoss(recipe.augment), made(recipe.optimizer, PROBES[0]))
            rows = Feed.of(model, data, recipe.batch_size, (0,)).sample()
            given = jax.eval_shape(descent.start, own), rows, jax.random.key(0), frozen.parts(own.state)
            step = jaxprs.trace(partial(_step, descent, Signature.of(own)), *jaxprs.Shapes.of(given).tree())
        constants = [array for program in step.programs() for array in program.constants.values()]
        opaque = any(each.name in ("pure_callback", "io_callback") for each in step.walk())
        arrays = [np.asarray(a) for a in constants if jnp.issubdtype(a.dtype, jnp.number) and not shards.is_split(a)]
        varied = [array for array in arrays if array.size and array.min() != array.max()]
        return cls(varied, opaque or any(map(shards.is_split, constants)))

    @property
    def anything(self) -> bool:
        """Whether it could hold rows or weights."""
        return self.opaque or any((array != array.round()).any() for array in self.arrays)

    def has_deleted_rows(self, change: Change) -> bool:
        """Whether the inputs of a row that the request deletes are among the arrays."""
        if not self.arrays:
            return False
        deleted, known = change.forget[~np.isin(change.forget.ids, change.replacement.ids)], None
        for _, x in deleted.chunks(1024):
            if not isinstance(x, np.ndarray) or x.dtype.kind not in "fiu":
                return False
            width = math.prod(x.shape[1:])
            if known is None:
                known = {row.tobytes() for each in self.arrays if not each.size % width for row in _flat(each, width)}
            if not known:
                return False
            if any(row.tobytes() in known and len(np.unique(row)) >= _TELLING_VALUES for row in _flat(x, width)):
                return True
        return False

    def require_no_deleted_rows(self, change: Change) -> None:
        if self.has_deleted_rows(change):
            raise InputError(
                "The recipe's own code holds inputs of the rows to forget, as an augmentation that mixes in rows of "
                "the old data does, so training would see them again. Build a new recipe from the remaining rows, and "
                "train with that."
            )


def _flat(array: np.ndarray, width: int) -> np.ndarray:
    return array.astype(np.float32).reshape(-1, width)


# It is never run. Under `jit`, a later request finds it traced already.
@partial(jax.jit, static_argnums=(0, 1))
def _step(descent: Descent, signature: Signature, carry: Carry, rows: Rows, key: jax.Array, base: Any) -> Any:
    # An optimiser may put what it holds into its state.
    begun = descent.optimizer.init(carry.params)
    return begun, take_steps(descent, signature, carry, (rows,), jnp.ones(1), 0, 1, key, base)
