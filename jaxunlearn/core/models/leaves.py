"""A pytree's leaves as named NumPy arrays, and back again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


def export_leaves(model: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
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
        values[name] = np.asarray(leaf)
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


def _restore_leaf(entry: dict[str, Any], value: np.ndarray, like: Any) -> Any:
    if entry["type"] == "python":
        return value.item()
    if entry["type"] in ("numpy", "numpy_scalar"):
        return value if entry["type"] == "numpy" else value[()]
    # Without x64, JAX would narrow a 64-bit array in silence.
    with jax.enable_x64(True):
        leaf = jnp.asarray(value)
        if entry["type"] == "key":
            leaf = jax.random.wrap_key_data(leaf, impl=entry["generator"])
        return jax.device_put(leaf, like.sharding) if getattr(like, "committed", False) else leaf
