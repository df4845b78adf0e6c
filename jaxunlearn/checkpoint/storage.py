"""Saving and loading: what of a model or a Dataset is kept, and how it is rebuilt."""

import dataclasses
import os
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import arrays, atomic
from jaxunlearn.checkpoint.arrays import Arrays
from jaxunlearn.core.data.dataset import Dataset, Fingerprint, export_rows, restore_rows
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, StorageError
from jaxunlearn.core.families import FAMILIES
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import History
from jaxunlearn.core.models.model import Model, Source, inherited_guarantee, stamped
from jaxunlearn.core.scratch import initial_model

Settings: TypeAlias = dict[str, Any]
_M = TypeVar("_M", bound=Model)


def save(model_or_data: Model | Dataset, path: str | os.PathLike[str]) -> None:
    """Write a model or a Dataset to the folder `path`, replacing and erasing a checkpoint of the same kind there.

    The swap is atomic: if the save fails or is killed, the earlier checkpoint still loads. Of a Dataset, only the
    rows that it holds now are written.
    """
    folder, kind = atomic.folder_at(path), _kind(model_or_data)
    if kind is None:
        raise InputError(
            f"save takes a Model or a Dataset, not {type(model_or_data).__name__}. "
            "Of a Result, save .model and .data, each to its own folder."
        )
    _require_no_store(folder)
    entries: Settings = {"kind": kind}
    entries["versions"] = _versions()
    if isinstance(model_or_data, Dataset):
        entries["settings"], values = export_rows(model_or_data)
    elif kind == "lm":
        raise StorageError("A language model is saved in Hugging Face's format. Use ju.lm.save(model, folder).")
    elif kind in FAMILIES:
        entries["history"] = _export_history(model_or_data)
        entries["settings"], values = export_leaves(model_or_data) if kind == "model" else model_or_data.export()
    else:
        raise StorageError(f"A model of kind {kind!r} could not be loaded again. Save it as a plain ju.Model.")

    def fill(subfolder: Path) -> Settings:
        parts = model_or_data.write_parts(folder) if isinstance(model_or_data, Model) else []
        return entries | ({"parts": parts} if parts else {}) | {"arrays": arrays.write(subfolder, values)}

    atomic.write(folder, fill, kind=kind)


def load(path: str | os.PathLike[str], *, like: Model | None = None, recipe: Any = None) -> Any:
    """Read what `save` wrote, after checking every file against its hash.

    Args:
        path: The folder given to `save`.
        like: No code is saved, so a model that wraps your own function needs one built the same way. It gives the
            function and the loss; the weights, the guarantee and the revoked columns come from the checkpoint.
        recipe: A `Recipe` that builds such a model, in place of `like`.
    """
    if recipe is not None and (like is not None or not hasattr(recipe, "build")):
        raise InputError("Pass either like= a Model or recipe= a ju.Recipe.")
    folder = atomic.folder_at(path)
    _require_no_store(folder)

    def restore(subfolder: Path, manifest: atomic.Manifest) -> tuple[atomic.Manifest, Arrays]:
        _check_kind(manifest["kind"], Source(folder, like, recipe))
        return manifest, arrays.read(subfolder, manifest["arrays"])

    manifest, values = atomic.read(folder, restore)
    kind, settings = manifest["kind"], manifest["settings"]
    if kind == "dataset":
        return restore_rows(settings, values)
    history = restore_history(manifest["history"])
    if kind != "model":
        family = FAMILIES[kind]().model
        return stamped(family.restore(settings, values, history, Source(folder, like, recipe)))
    like = like or initial_model(recipe, jax.random.key(0))
    return stamped(restore_leaves(settings, values, like, folder).replace(history=history))


def _require_no_store(folder: Path) -> None:
    if atomic.glance(folder).get("kind") == "store":
        raise StorageError(f"{folder} is a deletion store, not a checkpoint. Open it with ju.store.Store.")


@cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("jaxunlearn", "jax", "orbax-checkpoint")}


def _kind(value: Any) -> str | None:
    if isinstance(value, Model):
        return value.kind
    return "dataset" if isinstance(value, Dataset) else None


def _check_kind(kind: str, source: Source) -> None:
    folder, like, recipe = source
    if kind not in ("dataset", *FAMILIES) or kind == "lm":
        raise StorageError(f"{folder} holds a {kind!r}, which this release does not know. Upgrade jaxunlearn.")
    if recipe is not None and kind in ("dataset", "linear"):
        raise StorageError(f"{folder} is of kind {kind!r}, which needs no recipe. Leave it out.")
    # A federation's network can be built without the federation.
    fits = (kind, "model") if kind == "federated" else (kind,)
    if kind in ("model", "federated") and recipe is None and _kind(like) not in fits:
        raise StorageError(
            f"{folder} holds the weights of a model but not its code, and like is {type(like).__name__}. "
            "Pass like= a Model built the same way, such as ju.Model.from_nnx(module), or recipe= its Recipe."
        )
    if like is not None and _kind(like) not in fits:
        raise StorageError(f"{folder} is of kind {kind!r}, but like is {type(like).__name__}. Leave like out.")


def _export_history(model: Model) -> Settings:
    history, guarantee = model.history, inherited_guarantee(model)
    rows = history.trained_on
    return {
        # As text, because many JSON readers round a 64-bit integer.
        "trained_on": None if rows is None else {"rows": rows.rows, "digest": f"{rows.digest:016x}"},
        "revoked": list(history.revoked),
        "guarantee": None if guarantee is None else dataclasses.asdict(guarantee),
        "schema": list(history.schema),
        "failure": history.failure,
        "trained_names": list(history.trained_names),
    }


def restore_history(entry: Settings) -> History:
    rows, guarantee = entry["trained_on"], entry["guarantee"]
    schema = Schema.from_json(entry.get("schema", []))
    return History(
        None if rows is None else Fingerprint(rows["rows"], int(rows["digest"], 16)),
        tuple(entry["revoked"]),
        None if guarantee is None else Guarantee(**guarantee),
        schema,
        failure=entry.get("failure"),
        trained_names=Schema.from_json(entry.get("trained_names", [schema.x, schema.y]))[:2],
    )


def _named_leaves(model: Model) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(model)
    leaves = {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in paths}
    if len(leaves) != len(paths):
        raise StorageError("Two leaves of the model have the same path. Give the pytree's nodes distinct keys.")
    return leaves


def _signature(leaf: Any) -> str:
    if hasattr(leaf, "dtype"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a Python {type(leaf).__name__}"


def export_leaves(model: Model) -> tuple[Settings, Arrays]:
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


def restore_leaves(settings: Mapping[str, Any], values: Mapping[str, np.ndarray], like: _M, folder: Path) -> _M:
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


def _restore_leaf(entry: Settings, value: np.ndarray, like: Any) -> Any:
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
