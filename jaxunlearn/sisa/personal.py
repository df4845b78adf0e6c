"""Noticing a model that has weights for each person. Only one shard trains a person's, so a mean would drown them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.sisa.routing import column_of, columns_of

_MOST_PEOPLE = 128


def require_no_personal_weights(member: Model, data: Dataset) -> None:
    """Refuse if a column of x tells the subjects apart, and the model looks up weights by it."""
    if data.subjects is None or not columns_of(sample_of(data)):
        return
    order = np.argsort(data.subjects, kind="stable")
    _, starts, counts = np.unique(data.subjects[order], return_index=True, return_counts=True)
    starts = starts[counts > 1][:_MOST_PEOPLE]
    if len(starts) < 2:
        return
    first, second = (batches.dense(data.read(order[starts + row])) for row in (0, 1))
    for column in columns_of(first):
        if _names_people(column_of(first, column), column_of(second, column)) and _is_index(member, first, column):
            name = data.schema.x[column] if data.schema.x else column
            raise InputError(
                f"The model looks up weights by column {name!r} of x, which names the subject. Only a person's own "
                f"shard would train theirs, so the shards' mean would be poor. Pass route={name!r} to predict with "
                "that shard, or set aggregate= to combine all shards regardless."
            )


def _names_people(first: np.ndarray, second: np.ndarray) -> bool:
    """Of two rows of each person: most keep their number, and nobody has another's."""
    kept = first == second
    numbers = np.concatenate([first, second[~kept]]).astype(np.float64)
    return kept.mean() > 0.5 and not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers)


def _is_index(member: Model, x: Batch, column: int | str) -> bool:
    """Whether swapping people's numbers changes the indices, or the one-hot rows, with which weights are read."""
    swapped = jax.tree.map(np.array, x)
    people = column_of(x, column)[::-1]
    if batches.is_several(x):
        swapped[column][...] = people.reshape(x[column].shape)
    else:
        swapped.reshape(len(people), -1)[:, column] = people
    with precision_scope(member):
        program = jaxprs.forward(member, x)
        (weights, _, inputs), sources = map(frozenset, program.arguments), program.sources()
        readers = [
            value
            for equation in program.needed()
            if equation.name in ("gather", "dynamic_slice", "dot_general")
            and any(sources[value] & weights and not sources[value] & inputs for value in equation.operands)
            for value in equation.operands
            if sources[value] & inputs and not sources[value] & weights
        ]
        if not readers:
            return False
        before, after = (jax.device_get(program.tap(readers, member.params, member.state, own)) for own in (x, swapped))
    return any(
        (jnp.issubdtype(one.dtype, jnp.integer) or np.isin(one[one != other], (0, 1)).all()) and (one != other).any()
        for one, other in zip(before, after, strict=True)
    )
