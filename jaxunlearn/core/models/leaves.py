"""A pytree's leaves as named arrays, and back again. All but the sharded ones pass through NumPy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.errors import StorageError


def _named_leaves(model: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(model)
    leaves = {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in paths}
    if len(leaves) != len(paths):
        raise StorageError("Two leaves of the model have the same path. Give the pytree's nodes distinct keys.")
    return leaves


def _signature(leaf: Any) -> str:
    if hasattr(leaf, "dtype"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a Python {type(leaf).__name__}"


def destinations(like: Any) -> dict[str, Any]:
    """By name, its leaves that lie on a mesh. Their saved values can be read straight onto the devices."""
    return {name: leaf for name, leaf in _named_leaves(like).items() if shards.named_sharding(leaf)}


def export_leaves(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    leaves, values = {}, {}
    for name, leaf in _named_leaves(model).items():
        entry = leaves[name] = {"signature": _signature(leaf)}
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            entry |= {"type": "key", "generator": str(jax.random.key_impl(leaf))}
            leaf = jax.random.key_data(leaf)
        elif isinstance(leaf, jax.Array):
            entry["type"] = "jax"
        elif isinstance(leaf, np.ndarray | np.generic):
            entry["type"] = "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar"
        elif isinstance(leaf, int | float | complex | str):
            entry["type"] = "python"
        else:
            raise StorageError(f"Cannot save {name}: it is a {type(leaf).__name__}. Leaves must be arrays or scalars.")
        values[name] = leaf if shards.is_split(leaf) else np.asarray(leaf)
    return {"leaves": leaves}, values


def restore_leaves(settings: Mapping[str, Any], values: Mapping[str, np.ndarray], like: Any, folder: Path) -> Any:
    saved, wanted = settings["leaves"], _named_leaves(like)
    differences = [f"like lacks {name}" for name in saved if name not in wanted]
    for name, leaf in wanted.items():
        if name not in saved:
            differences.append(f"the checkpoint lacks {name}")
        elif saved[name]["signature"] != _signature(leaf):
            differences.append(f"{name} was saved as {saved[name]['signature']} but is {_signature(leaf)} in like")
    if differences:
        more = f"; and {len(differences) - 5:,} more" if len(differences) > 5 else ""
        raise StorageError(
            f"like does not match the model in {folder}: {'; '.join(differences[:5])}{more}. "
            "Build it as the saved model was built."
        )
    leaves = [_restore_leaf(saved[name], values[name], leaf) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _restore_leaf(entry: dict[str, Any], value: Any, like: Any) -> Any:
    sharding = shards.named_sharding(like)
    if entry["type"] == "python":
        return value.item()
    if entry["type"] in ("numpy", "numpy_scalar") and sharding is None:
        return value if entry["type"] == "numpy" else value[()]
    # Without x64, JAX would narrow a 64-bit array in silence.
    with jax.enable_x64(True), jax.set_mesh(None):
        if entry["type"] == "key":
            value = jax.random.wrap_key_data(jnp.asarray(value), impl=entry["generator"])
        is_placed = sharding is not None or getattr(like, "committed", False)
        return shards.put(value, like.sharding) if is_placed else jnp.asarray(value)
