"""The entries of lookup tables that only forget rows reach, such as a user's embedding.

No remaining row has a gradient there, so no training would overwrite them, and a retrain leaves them as they were
drawn. A dense layer on the inputs counts as a table too, since that is what it is for one-hot columns or word counts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import scrambled
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.models import jaxprs
from jaxunlearn.core.models.model import CHUNK_ROWS, Model
from jaxunlearn.core.models.paths import paths
from jaxunlearn.deep.gradients import Leaves, chunks
from jaxunlearn.training.loop import widened

# Of fresh entries, as a share of the trained ones' spread, where no entry is left to show how they were first drawn.
_FRESH_SPREAD = 0.1


class Table(NamedTuple):
    """
    Attributes:
        leaf: Its place among the leaves of the weights.
        indexed: It is read by index, not by a product with the inputs.
        private: The values that forget rows reach, and no remaining row does.
        unused: Those that no row reaches.
    """

    leaf: int
    indexed: bool
    private: Any
    unused: Any

    def drawn(self, old: Any, rng: np.random.Generator) -> Any:
        """Fresh values, which do not depend on the private ones."""
        values = widened(old) if shards.is_split(old) else np.asarray(old, np.float64)
        if self.unused.any():
            centre, spread = float(values.mean(where=self.unused)), float(values.std(where=self.unused))
        else:
            centre, spread = 0.0, 0.0 if self.private.all() else _FRESH_SPREAD * float(values.std(where=~self.private))
        return shards.filled(old, lambda shape: rng.normal(centre, spread, shape))


class FreshEntries:
    """
    Attributes:
        model: The original, with its private entries drawn afresh.
        counts: How many values that changed, by path.
        some_are_left: An indexed table may have private entries, which were kept.
    """

    def __init__(
        self, model: Model, change: Change, trainable: Sequence[bool], generator: Callable[[], np.random.Generator]
    ) -> None:
        found = private_tables(model, change)
        # Rows that partial data leaves out may use any entry.
        self._tables = [table for table in found if trainable[table.leaf] and not change.after.partial]
        self.some_are_left = sum(table.indexed for table in found) > sum(table.indexed for table in self._tables)
        self.counts = {paths(model.params)[table.leaf]: int(table.private.sum()) for table in self._tables}
        self.model = self._written(model, lambda table, old: table.drawn(old, generator()))

    def restored(self, model: Model) -> Model:
        """An edit that is computed from the forget rows would write them back into their entries."""
        fresh = jax.tree.leaves(self.model.params)
        return model if model is self.model else self._written(model, lambda table, _: fresh[table.leaf])

    def frozen(self, mask: Leaves | None) -> Leaves | None:
        """That mask on updates, with zero on the fresh entries, which would otherwise take up all of an ascent."""
        factors = list(mask or [np.float32(1)] * len(jax.tree.leaves(self.model.params)))
        for table in self._tables:
            factors[table.leaf] = factors[table.leaf] * ~table.private
        return factors if self._tables else mask

    def _written(self, model: Model, values: Callable[[Table, Any], Any]) -> Model:
        leaves, structure = jax.tree.flatten(model.params)
        for table in self._tables:
            old = leaves[table.leaf]
            leaves[table.leaf] = shards.like(jnp.where(table.private, shards.like(values(table, old), old), old), old)
        return model.replace(params=jax.tree.unflatten(structure, leaves)) if self._tables else model


def private_tables(model: Model, change: Change) -> list[Table]:
    """The tables that have private values. It reads the remaining rows only for as long as some may be."""
    if model.reader is not None:
        return []  # a pretrained network's entries were not drawn at random, and a retrain would keep what they know
    by_forget = _reached(model, change.forget)
    by_remaining = _reached(model, change.after, until=by_forget)
    tables = []
    for (leaf, indexed), own in by_forget.items():
        others = by_remaining[leaf, indexed] if by_remaining else shards.zeros(own)
        tables += [Table(leaf, indexed, own & ~others, ~own & ~others)] if (own & ~others).any() else []
    return tables


_Reach = dict[tuple[int, bool], Any]


def _reached(model: Model, data: Dataset, until: _Reach | None = None) -> _Reach:
    reached: _Reach = {}
    for rows in chunks(model, data, CHUNK_ROWS) if until != {} else ():
        if not reached:
            # Arguments of one form for every call, so that there is one program; and none if there is no table.
            tables, leaves = _reach.eval_shape(model, rows.x), jax.tree.leaves(model.params)
            if not (reached := {table: shards.zeros(leaves[table[0]], bool) for table in tables}):
                break
            wanted = jax.tree.map(jnp.asarray, until or {table: ~none for table, none in reached.items()})
        reached, covered = _add_reach(reached, wanted, model, rows.x)
        if covered:
            break
    return shards.fetched(reached)


@jax.jit
def _add_reach(reached: _Reach, wanted: _Reach, model: Model, x: Batch) -> tuple[_Reach, jax.Array]:
    reached = jax.tree.map(jnp.logical_or, reached, _reach(model, x))
    return reached, jnp.stack([(reached[table] | ~own).all() for table, own in wanted.items()]).all()


@jax.jit
def _reach(model: Model, x: Batch) -> _Reach:
    """Where an irregular mix of the looked-up values has a gradient. The rest of the network is not run."""
    program = jaxprs.forward(model, x)
    outputs, tables = _lookups(program)
    if not tables:
        return {}

    def mix(params: Any) -> Any:
        values = program.tap(outputs, params, model.state, x)
        return sum((_irregular(value) * value).sum() for value in values if jnp.issubdtype(value.dtype, jnp.floating))

    gradients = jax.tree.leaves(jax.grad(mix)(model.params))
    return {table: gradients[table[0]] != 0 for table in tables.items()}


def _irregular(like: jax.Array) -> jax.Array:
    """From 0.5 to 1, so that rows which share an entry do not cancel. `jax.random` would take longer to compile."""
    bits = scrambled(jax.lax.iota(jnp.uint32, like.size) + 1).reshape(like.shape)
    return 0.5 + bits.astype(jnp.float32) / 2.0**33


def _lookups(program: jaxprs.Program) -> tuple[list[jaxprs.Value], dict[int, bool]]:
    """What comes out where weights alone meet inputs alone, and for each of those leaves whether it is indexed.

    Only a value of the outermost program can be tapped.
    """
    (weights, state, inputs), sources = map(frozenset, program.arguments), program.sources()
    outputs: list[jaxprs.Value] = []
    leaves: dict[int, bool] = {}
    for outer in program.equations:
        for equation in outer.walk():
            indexed = equation.name in ("gather", "dynamic_slice")
            if indexed or (equation is outer and equation.name == "dot_general"):
                used = [origin for value in equation.operands if (origin := sources[value] - state)]
                tables = [origin for origin in used if not origin <= inputs]
                if len(used) > len(tables) == 1 and tables[0] <= weights:
                    outputs += outer.results
                    for leaf in map(program.inputs.index, tables[0]):
                        leaves[leaf] = indexed or leaves.get(leaf, False)
    return outputs, leaves
