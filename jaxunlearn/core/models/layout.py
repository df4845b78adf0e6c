"""Where a model's weights, its optimiser's state and its batches lie on a mesh. No other file decides that."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxunlearn.core import shards
from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.models.paths import paths


@dataclasses.dataclass(frozen=True)
class Layout:
    """
    Attributes:
        mesh: The user's, whose axes may be Explicit.
        specs: One for each leaf of the weights, and then of the state.
        row_axes: The mesh's axes that a batch is split over.
    """

    mesh: Mesh
    specs: tuple[PartitionSpec, ...]
    row_axes: tuple[str, ...]

    @classmethod
    def of(cls, params: Any, state: Any, mesh: Mesh | None = None, batch_axis: str | None = None) -> "Layout | None":
        """Each leaf keeps its own sharding, and one without is replicated. None if there is no mesh at all."""
        leaves = jax.tree.leaves((params, state))
        own = list(map(shards.named_sharding, leaves))
        if mesh is None and not any(own):
            if batch_axis is not None:
                raise InputError(f"batch_axis is {batch_axis!r}, but there is no mesh. Pass mesh=, or leave it out.")
            return None
        if mesh is None:
            mesh = min(filter(None, own), key=lambda sharding: sharding.is_fully_replicated).mesh  # type: ignore[assignment]
        assert mesh is not None
        require_mesh(mesh)
        fits = [sharding is not None and _automatic(sharding.mesh) == _automatic(mesh) for sharding in own]
        for at, leaf in enumerate(leaves):
            if shards.is_split(leaf) and not fits[at]:
                lies = f"as {own[at].spec} over {_described(own[at].mesh)}" if own[at] else "without a NamedSharding"  # type: ignore[union-attr]
                raise InputError(
                    f"{paths({'params': params, 'state': state})[at]} is sharded {lies}, but the mesh in use is "
                    f"{_described(mesh)}. Use the weights' own mesh, or put them all on this one with jax.device_put."
                )
        specs = tuple(each.spec if each and fit else PartitionSpec() for each, fit in zip(own, fits, strict=True))
        if batch_axis is None:
            # Over an axis that splits weights too, XLA would gather each of those for its layer's turn.
            taken = set(jax.tree.leaves(list(map(tuple, specs))))
            return cls(mesh, specs, tuple(axis for axis in mesh.axis_names if axis not in taken))
        if batch_axis not in mesh.axis_names:
            raise InputError(
                f"batch_axis must be one of the mesh's axes, {listed(mesh.axis_names)}, not {batch_axis!r}."
            )
        return cls(mesh, specs, (batch_axis,))

    @property
    def automatic(self) -> Mesh:
        """Where our own code runs. Under Explicit axes, most of it would need a sharding spelt out."""
        return _automatic(self.mesh)

    def put(self, tree: Any) -> Any:
        """The weights and the state on the `automatic` mesh. Those that lie there already are not copied."""
        return self._each(shards.put, tree, self.specs)

    def held(self, tree: Any) -> Any:
        """The weights and the state in a trace, kept in their places. Their gradients are kept there too."""
        return self._each(jax.lax.with_sharding_constraint, tree, self.specs)

    def held_rows(self, batch: Any) -> Any:
        """Its other axes are left to XLA, which would gather a weight sooner than split inputs that are held whole."""
        free = PartitionSpec.UNCONSTRAINED
        specs = [PartitionSpec(self.row_axes or None, *[free] * (part.ndim - 1)) for part in jax.tree.leaves(batch)]
        return self._each(jax.lax.with_sharding_constraint, batch, specs)

    def held_optimizer_state(self, state: Any, params: Any) -> Any:
        """Each leaf with the weight whose path ends its own, if it has that shape or is a stack of such arrays."""
        weights = {
            path: (leaf.shape, spec) for (path, leaf), spec in zip(_with_paths(params), self.specs, strict=False)
        }
        specs, loose = [], 0
        for path, leaf in _with_paths(state):
            owners = [weights[path[at:]] for at in range(len(path) + 1) if path[at:] in weights]
            shape, spec = owners[0] if owners else (None, PartitionSpec())
            if shape is not None and np.shape(leaf)[(extra := np.ndim(leaf) - len(shape)) :] == shape:
                specs.append(PartitionSpec(*[None] * extra, *spec))
            else:
                specs.append(PartitionSpec())
                loose += np.size(leaf)
        split = [np.prod(shape) for shape, spec in weights.values() if any(spec)]
        if split and loose >= sum(split):
            raise UnsupportedError(
                f"This optimizer keeps {loose:,} values that do not have the shapes of the sharded weights, so every "
                "device would hold them all. Use one whose state is shaped like the weights, as optax.adam's is."
            )
        return self._each(jax.lax.with_sharding_constraint, state, specs)

    def _each(self, place: Any, tree: Any, specs: Any) -> Any:
        (leaves, structure), mesh = jax.tree.flatten(tree), self.automatic
        placed = [place(leaf, NamedSharding(mesh, spec)) for leaf, spec in zip(leaves, specs, strict=True)]
        return jax.tree.unflatten(structure, placed)


def chosen_mesh(mesh: Mesh | None) -> Mesh | None:
    """The mesh that was passed, or else that of `jax.set_mesh`."""
    return mesh if mesh is not None or jax.sharding.get_mesh().empty else jax.sharding.get_mesh()


def require_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}. See jax.make_mesh.")


def _with_paths(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return [(tuple(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _automatic(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _described(mesh: Any) -> str:
    return f"{dict(mesh.shape)} on devices {listed(mesh.device_ids.ravel(), 8)}"
