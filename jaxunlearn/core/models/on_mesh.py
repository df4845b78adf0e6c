"""A model while we work on it over a mesh, and its way back to where the user had it."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.layout import Layout
from jaxunlearn.core.processes import from_all

_Model = TypeVar("_Model", bound=Any)


@dataclasses.dataclass(frozen=True)
class OnMesh:
    """A forward pass that holds its weights and its rows in their places. So any program that calls it does."""

    forward: Any
    layout: Layout

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "forward"), name)

    def __call__(self, params: Any, state: Any, x: Any, key: Any, train: bool) -> tuple[Any, Any]:
        # A function that spells out shardings needs Explicit axes and rows that they divide. Another may fail there.
        mesh = self.layout.mesh
        kinds = (False, True) if AxisType.Explicit in mesh.axis_types else (False,)
        copies = dict.fromkeys((1, mesh.size // math.gcd(mesh.size, batches.row_count(x))))
        ways = [partial(self._run, explicit, count, train) for count in copies for explicit in kinds]
        errors = []
        with jax.sharding.use_abstract_mesh(self.layout.automatic.abstract_mesh):
            for way in ways:
                try:
                    jax.eval_shape(way, params, state, x, key)
                except Exception as error:  # JAX reports a sharding that it cannot take under many types
                    errors.append(error)
                else:
                    return way(params, state, x, key)
        raise errors[0] from (errors[-1] if len(errors) > 1 else errors[0].__cause__)

    def _run(self, explicit: bool, copies: int, train: bool, params: Any, state: Any, x: Any, key: Any) -> Any:
        rows = batches.row_count(x)
        # Whole copies leave a batch's statistics as they were.
        x = x if copies == 1 else jax.tree.map(lambda part: jnp.concatenate([part] * copies), x)
        arguments = (*self.layout.held((params, state)), self.layout.held_rows(x), key)
        outputs, state = self._explicitly(train, *arguments) if explicit else self.forward(*arguments, train)
        return outputs if copies == 1 else batches.take(outputs, slice(0, rows)), state

    def _explicitly(self, train: bool, *arguments: Any) -> Any:
        layout, (_, _, x, key) = self.layout, arguments
        types = zip(layout.mesh.axis_names, layout.mesh.axis_types, strict=True)
        axes = tuple(axis for axis, kind in types if kind == AxisType.Explicit)

        def typed(spec: PartitionSpec) -> PartitionSpec:
            return PartitionSpec(
                *(tuple(axis for axis in jax.tree.leaves(part) if axis in axes) or None for part in spec)
            )

        specs = [*layout.specs, *[PartitionSpec(layout.row_axes)] * len(jax.tree.leaves(x))]
        specs += [PartitionSpec()] * len(jax.tree.leaves(key))
        shardings = jax.tree.unflatten(jax.tree.structure(arguments), map(typed, specs))
        run = jax.sharding.explicit_axes(lambda *given: self.forward(*given, train), axes=axes, in_sharding=shardings)
        return run(*arguments)


@contextlib.contextmanager
def placed(model: _Model, mesh: Mesh | None = None, batch_axis: str | None = None) -> Iterator[_Model]:
    """The model to work with: on `mesh`, or else on the mesh of its weights. Without either, the model itself."""
    layout = None if layout_of(model) else Layout.of(model.params, model.state, mesh, batch_axis)
    if layout is None:
        yield model
        return
    # A mesh that the caller has made current would bring its Explicit axes.
    with jax.set_mesh(None):
        params, state = layout.put((model.params, model.state))
        yield model.replace(params=params, state=state, forward=OnMesh(model.forward, layout))


def traced_outputs(model: Any, x: Any) -> Any:
    """Inside the user's own `jit`. On Explicit axes, a function that lacks annotations is traced with Auto ones."""

    def outputs(params: Any, state: Any, x: Any) -> Any:
        return model.apply(params, state, x)[0]

    arguments = model.params, model.state, x
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(model.params) if isinstance(leaf, jax.Array))
    if (mesh := next((each for each in meshes if each.explicit_axes), None)) is None:
        return outputs(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        try:
            jax.eval_shape(outputs, *arguments)
        except Exception:  # JAX reports a sharding that it cannot take under many types
            return jax.sharding.auto_axes(outputs, out_sharding=PartitionSpec())(*arguments)
        return outputs(*arguments)


def layout_of(model: Any) -> Layout | None:
    """That of a model from `placed`."""
    return model.forward.layout if isinstance(model.forward, OnMesh) else None


def returned(model: _Model, original: Any) -> _Model:
    """A model that was made from `placed(original)`, with each leaf where the original has it."""
    if layout_of(model) is None or layout_of(original):
        return model
    params, state = jax.tree.map(_where, (model.params, model.state), (original.params, original.state))
    return model.replace(params=params, state=state, forward=original.forward)


def sharded_like(model: _Model, old: Any) -> _Model:
    """A model that is on no mesh, with the shardings of `old` if that is split and has the same leaves."""
    new, theirs = (model.params, model.state), (old.params, old.state)
    forms = [(jax.tree.structure(tree), list(map(np.shape, jax.tree.leaves(tree)))) for tree in (new, theirs)]
    if not shards.any_split(theirs) or shards.any_split(new) or forms[0] != forms[1]:
        return model
    with jax.set_mesh(None):
        params, state = jax.tree.map(lambda a, b: _where(a, b) if shards.named_sharding(b) else a, new, theirs)
    return model.replace(params=params, state=state)


def require_same_call(model: Any, seed: int, *sets: Dataset | None) -> None:
    """Each process feeds its devices from its own copy of the rows, so copies that differ would mix in silence."""
    if (layout := layout_of(model)) is None or not layout.mesh.is_multi_process:
        return
    copied = [leaf for leaf in jax.tree.leaves(model.params) if not shards.is_split(leaf)]
    # The first row stands for the inputs, since a request need not read them all.
    first = (lambda data: batches.dense(sample_of(data))) if model.reader is None else lambda data: data[:1].row_hashes
    rows = [(data.ids, data.y, first(data)) for data in sets if data is not None and len(data)]
    if len(set(from_all(layout.mesh, f"{seed} {hash_weights((copied, rows)).hex()}"))) > 1:
        raise InputError(
            "The processes of the mesh differ in their rows, request, seed or weights. Make the same call in each, "
            "with all the rows: every batch is split among the devices for you."
        )


def _where(leaf: jax.Array, old: Any) -> jax.Array:
    if getattr(old, "committed", False):
        return shards.put(leaf, old.sharding)
    # By way of the host, so that it is again free to go wherever it is used.
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_where(jax.random.key_data(leaf), None), impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(shards.readable(leaf)))
