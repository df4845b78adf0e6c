"""Noticing a model that has weights for each person. Only one shard trains a person's, so a mean would drown them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.sisa.routing import column_of, columns_of, read_column

_MOST_PEOPLE = 128


def personal_column(data: Dataset, build: Callable[[], Model]) -> int | str | None:
    """The column of x that names the subject in every row, if the model looks up weights by it.

    Raises if several do, or one does so only roughly. The model is built only if some column may.
    """
    if data.subjects is None or not columns_of(sample_of(data)):
        return None
    order = np.argsort(data.subjects, kind="stable")
    _, starts, counts = np.unique(data.subjects[order], return_index=True, return_counts=True)
    if len(starts := starts[counts > 1][:_MOST_PEOPLE]) < 2:
        return None
    first, second = (batches.dense(data.read(order[starts + row])) for row in (0, 1))
    found = [each for each in columns_of(first) if _names_people(column_of(first, each), column_of(second, each))]
    if found:
        member = build()
        found = [each for each in found if _is_index(member, first, each)]
    if not found:
        return None
    if len(found) == 1:
        people = read_column(data, found[0])[order]
        if len(np.unique(people)) == len(counts) and (people == np.repeat(people[counts.cumsum() - 1], counts)).all():
            return found[0]
    names = [data.schema.x[each] for each in found] if data.schema.x else found
    doubt = "each of which may name the subject" if len(found) > 1 else "which names the subject in most rows, not all"
    raise InputError(
        f"The model looks up weights by {listed(names)} of x's columns, {doubt}. Only a person's own shard would train "
        f"theirs, so the shards' mean would be poor. Name the person's column, as in route={names[0]!r}, or set "
        "aggregate= to combine all shards regardless."
    )


def _names_people(first: np.ndarray, second: np.ndarray) -> bool:
    """Of two rows of each person: most keep their number, and few have another's."""
    kept = first == second
    numbers = np.concatenate([first, second[~kept]]).astype(np.float64)
    return kept.mean() > 0.5 and not (numbers % 1).any() and len(np.unique(numbers)) > 0.75 * len(numbers)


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
