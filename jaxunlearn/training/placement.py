"""Moving a stack of pytrees between the host and the devices of a mesh, which share out its leading axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxunlearn.core import shards
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.training.loop import flat_mesh

BY_MODEL = PartitionSpec("models")


def stack_mesh(mesh: Mesh | None) -> Mesh:
    """The devices that hold a stack, in order. Without a mesh, the default device."""
    if mesh is not None:
        return flat_mesh(mesh, "models")
    with jax.set_mesh(None):
        return Mesh(np.array([*jax.device_put(np.float32(0)).devices()]), ("models",))


def local_mesh() -> Mesh | None:
    """All of this process's devices, for a command, whose user cannot pass a mesh. None if there is only one."""
    return Mesh(np.array(devices), ("devices",)) if len(devices := jax.local_devices()) > 1 else None


def stacked(trees: Sequence[PyTree], mesh: Mesh) -> PyTree:
    """One tree with a leading axis. Of n devices, the first holds the first `len(trees) / n`, and so on."""
    blocks = [jax.tree.map(host_stack, *trees[span]) for span in local_spans(mesh, len(trees))]
    return jax.tree.map(retyped, assembled(mesh, blocks), trees[0])


def unstacked(tree: PyTree) -> list[PyTree]:
    """The trees of a stack, on the default device. If it spans processes, all must call, and each gets them all."""
    leaves, structure = jax.tree.flatten(tree)
    wholes = [gathered(untyped(leaf)) for leaf in leaves]
    # Copies, or one tree that is kept would keep the memory of them all.
    trees = jax.device_put([[np.array(part) for part in parts] for parts in zip(*wholes, strict=True)])
    return [jax.tree.unflatten(structure, map(retyped, parts, leaves)) for parts in trees]


def local_spans(mesh: Mesh, count: int) -> list[slice]:
    """The part of a stack of that size on each of this process's devices."""
    width, spare = divmod(count, mesh.size)
    if spare or not width:
        raise InputError(f"{count} models cannot be shared equally among {mesh.size} devices. Add idle ones.")
    local = set(mesh.local_devices)
    return [slice(at * width, (at + 1) * width) for at, device in enumerate(mesh.devices) if device in local]


def assembled(mesh: Mesh, blocks: list[PyTree]) -> PyTree:
    """The global arrays of which this process's devices hold these blocks. No block goes anywhere else."""
    sharding = NamedSharding(mesh, BY_MODEL)
    if mesh.size == 1:
        return jax.device_put(blocks[0], sharding)  # one call for all the leaves is several times quicker

    def whole(*shards: jax.Array) -> jax.Array:
        shape = (mesh.size * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))

    return jax.tree.map(whole, *jax.device_put(blocks, mesh.local_devices))


def gathered(array: jax.Array) -> np.ndarray:
    return np.asarray(array) if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)


def host_stack(*leaves: Any) -> np.ndarray:
    require_unsharded(leaves)
    return np.stack([untyped(leaf) for leaf in leaves])


def untyped(leaf: Any) -> Any:
    """The leaf in a form that NumPy takes: a key becomes its bits."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def on_host(leaf: Any) -> Any:
    """A NumPy array, unless it is a key."""
    require_unsharded(leaf)
    return leaf if _is_key(leaf) else np.asarray(leaf)


def require_unsharded(tree: PyTree) -> None:
    others = "ju.train with ju.deep's methods or ju.Retrain, or build the weights on one device"
    shards.require_whole(tree, "An ensemble or a federation keeps each network on one device, so it", others)


def retyped(array: jax.Array, like: Any) -> jax.Array:
    """The inverse of `untyped`."""
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if _is_key(like) else array


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
