"""What a recipe's training step holds of its own. A repeat cannot show that, since it would hold it again."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import SourceError
from jaxunlearn.core.models import frozen, jaxprs
from jaxunlearn.core.models.model import precision_scope
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.training.feed import Rows
from jaxunlearn.training.loop import Carry, Signature, take_steps
from jaxunlearn.training.recipe import Recipe, Run

# A row with fewer distinct values could be in a table of indices or a mask by chance.
_TELLING_VALUES = 3
_COMPARED_ROWS = 1024


class Held(NamedTuple):
    """
    Attributes:
        anything: The step closes over arrays that could be rows or weights, or it cannot be seen into.
        deleted_rows: Among them are the inputs of rows that the request deletes.
    """

    anything: bool = False
    deleted_rows: bool = False


def held_by(recipe: Recipe | None, change: Change) -> Held:
    """By its augmentation, its loss, its optimiser or its network. None is a function, which could hold anything."""
    if recipe is None:
        return Held(anything=True)
    try:
        step = _step(Run.of(recipe, change.after, 0))
    except SourceError:
        raise
    except Exception:  # from the user's code. The repeat will meet it too, and report it.
        return Held(anything=True)
    constants = [array for program in step.programs() for array in program.constants.values()]
    opaque = any(each.name in ("pure_callback", "io_callback") for each in step.walk())
    opaque |= any(map(shards.is_split, constants))
    arrays = [np.asarray(a) for a in constants if jnp.issubdtype(a.dtype, jnp.number) and not shards.is_split(a)]
    arrays = [array for array in arrays if array.size and array.min() != array.max()]
    return Held(opaque or any((array != array.round()).any() for array in arrays), _has_deleted_rows(arrays, change))


def _step(run: Run) -> jaxprs.Program:
    with precision_scope(run.model), placed(run.model) as model:
        descent, signature = run.descent, Signature.of(model)

        def step(carry: Carry, rows: Rows, key: jax.Array, base: Any) -> tuple[Any, Carry]:
            # An optimiser may put what it holds into its state.
            begun = descent.optimizer.init(carry.params)
            return begun, take_steps(descent, signature, carry, (rows,), jnp.ones(1), 0, 1, key, base)

        arguments = descent.start(model), run.feed.sample(), jax.random.key(0), frozen.parts(model.state)
        return jaxprs.trace(step, *jaxprs.Shapes.of(arguments).tree())


def _has_deleted_rows(arrays: list[np.ndarray], change: Change) -> bool:
    deleted = change.forget[~np.isin(change.forget.ids, change.replacement.ids)][:_COMPARED_ROWS]
    if not (arrays and len(deleted)) or not isinstance(x := deleted.read(), np.ndarray) or x.dtype.kind not in "fiu":
        return False
    rows = [row for row in x.astype(np.float32).reshape(len(x), -1) if len(np.unique(row)) >= _TELLING_VALUES]
    wanted, width = {row.tobytes() for row in rows}, math.prod(x.shape[1:])
    tables = (array.astype(np.float32).reshape(-1, width) for array in arrays if wanted and not array.size % width)
    return any(row.tobytes() in wanted for table in tables for row in table)
