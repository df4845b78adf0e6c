"""Saving and loading: what of a model or a Dataset is kept, and how it is rebuilt."""

import dataclasses
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import jax

from jaxunlearn.checkpoint import arrays, atomic
from jaxunlearn.checkpoint.arrays import Arrays
from jaxunlearn.checkpoint.manifest import LINKED_VERSION, Manifest, glance
from jaxunlearn.core.data.dataset import Dataset, export_rows, restore_rows
from jaxunlearn.core.data.fingerprint import Fingerprint
from jaxunlearn.core.data.linked import export_linked, restore_linked, stays_in_source
from jaxunlearn.core.data.packing import MIXED_FORM, RAW_FORMS
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import InputError, StorageError, require_choice
from jaxunlearn.core.families import FAMILIES
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import History, inherited_guarantee, stamped
from jaxunlearn.core.models.leaves import destinations
from jaxunlearn.core.models.model import Model, Source
from jaxunlearn.core.scratch import initial_model

Settings: TypeAlias = dict[str, Any]


def save(model_or_data: Model | Dataset, path: str | os.PathLike[str], *, inputs: bool | None = None) -> None:
    """Write a model or a Dataset to the folder `path`, replacing and erasing a checkpoint of the same kind there.

    The swap is atomic: if the save fails or is killed, the earlier checkpoint still loads. Of a Dataset, only the
    rows that it holds now are written.

    Args:
        inputs: Whether a streamed Dataset's inputs are copied. If not, `load` takes the source again. By default they
            are, unless the source gives only one record at a time, as Grain's do.
    """
    folder, kind = atomic.folder_at(path), _kind(model_or_data)
    if kind is None:
        raise InputError(
            f"save takes a Model or a Dataset, not {type(model_or_data).__name__}. "
            "Of a Result, save .model and .data, each to its own folder."
        )
    _require_no_store(folder)
    entries: Settings = {"kind": kind, "versions": _versions()}
    require_choice("inputs", inputs, (None, True, False) if kind == "dataset" else (None,))
    if isinstance(model_or_data, Dataset):
        linked = stays_in_source(model_or_data) if inputs is None else not inputs
        entries["settings"], values = (export_linked if linked else export_rows)(model_or_data)
        if linked or entries["settings"]["x"] in (*RAW_FORMS, MIXED_FORM):
            entries["format_version"] = LINKED_VERSION
    elif kind == "lm":
        raise StorageError("A language model is saved in Hugging Face's format. Use ju.lm.save(model, folder).")
    elif kind in ("dataset", "store"):
        raise StorageError(f"{kind!r} is taken. Give {type(model_or_data).__name__} another kind.")
    else:
        entries["history"] = _export_history(model_or_data)
        entries["settings"], values = model_or_data.export()

    def fill(write: Callable[[Path], arrays.Index], subfolder: Path) -> Settings:
        parts = model_or_data.write_parts(folder) if isinstance(model_or_data, Model) else []
        return entries | ({"parts": parts} if parts else {}) | {"arrays": write(subfolder)}

    arrays.write_together(folder, values, lambda write: atomic.write(folder, partial(fill, write), kind=kind))


def load(
    path: str | os.PathLike[str],
    *,
    like: Model | None = None,
    recipe: Any = None,
    source: Any = None,
    threads: int | None = None,
    encoder: Any = None,
) -> Any:
    """Read what `save` wrote, after checking every file against its hash.

    Args:
        path: The folder given to `save`.
        like: No code is saved, so a model that wraps your own function needs one built the same way. It gives the
            function and the loss; the weights, the guarantee and the revoked columns come from the checkpoint. Each
            leaf gets the sharding that it has in `like`.
        recipe: A `Recipe` that builds such a model, in place of `like`. For a SISA ensemble that a trainer
            function fitted, that function. It is called on made-up rows for its model's code, unless `like` gives that.
            For a scikit-learn estimator with code that is not scikit-learn's, the unfitted estimator, or a list of
            the classes and functions that you trust, or of their full names.
        source: The source or memory map of a Dataset that was saved without its inputs. Nothing is read from it now;
            a row that has changed is refused when it is read. With `encoder`, a Dataset of some training rows to
            check it on, in place of made-up ones.
        threads: For that source, as in `Dataset`.
        encoder: The function that `ju.pretrained.fit` was given as its encoder. A different one is refused.
    """
    folder = atomic.folder_at(path)
    is_trainer = callable(recipe) and glance(folder).get("kind") in ("sisa", None)
    vouches = recipe is not None and _holds_estimators(glance(folder).get("kind"))
    if recipe is not None and not (is_trainer or vouches) and (like is not None or not hasattr(recipe, "build")):
        raise InputError("Pass either like= a Model or recipe= a ju.Recipe.")
    _require_no_store(folder)
    given = Source(folder, like, recipe, encoder, source)

    def restore(subfolder: Path, manifest: Manifest) -> tuple[Manifest, Arrays, Model | None]:
        _check_kind(manifest["kind"], given)
        _check_source(manifest, folder, None if manifest["kind"] == "pretrained" else source, threads)
        own = initial_model(recipe, jax.random.key(0)) if manifest["kind"] == "model" and like is None else like
        onto = destinations(own) if manifest["kind"] == "model" else None
        return manifest, arrays.read(subfolder, manifest["arrays"], onto), own

    manifest, values, like = atomic.read(folder, restore)
    kind, settings = manifest["kind"], manifest["settings"]
    if kind == "dataset":
        return restore_rows(settings, values) if source is None else restore_linked(settings, values, source, threads)
    family: Any = FAMILIES[kind]().model if kind in FAMILIES and kind != "model" else type(like)
    history = restore_history(manifest["history"])
    model = family.restore(settings, values, history, given._replace(like=like))
    return stamped(model.replace(trained_by=recipe) if kind in ("model", "classifier") else model)


def _holds_estimators(kind: Any) -> bool:
    """Also if the manifest cannot be read, which is then the fault to report."""
    return not isinstance(kind, str) or (kind in FAMILIES and FAMILIES[kind]().model.holds_estimators)


def _require_no_store(folder: Path) -> None:
    if glance(folder).get("kind") == "store":
        raise StorageError(f"{folder} is a deletion store, not a checkpoint. Open it with ju.store.Store.")


@cache
def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("jaxunlearn", "jax", "orbax-checkpoint")}


def _kind(value: Any) -> str | None:
    if isinstance(value, Model):
        return value.kind
    return "dataset" if isinstance(value, Dataset) else None


def _check_kind(kind: str, source: Source) -> None:
    folder, like, recipe, encoder, _ = source
    if kind not in ("dataset", *FAMILIES, _kind(like)) or kind == "lm":
        raise StorageError(
            f"{folder} holds a {kind!r}, which this release does not know. Upgrade jaxunlearn or, if it is your own "
            "kind of model, pass like= one built the same way."
        )
    if recipe is not None and kind in ("dataset", "linear", "pretrained"):
        raise StorageError(f"{folder} is of kind {kind!r}, which needs no recipe. Leave it out.")
    if encoder is not None and kind != "pretrained":
        raise StorageError(f"{folder} is of kind {kind!r}, which has no encoder. Leave it out.")
    # A federation's network can be built without the federation, and an ensemble's without the ensemble.
    fits = (kind, "model") if kind in ("federated", "sisa") else (kind,)
    if kind in ("model", "federated") and recipe is None and _kind(like) not in fits:
        raise StorageError(
            f"{folder} holds the weights of a model but not its code, and like is {type(like).__name__}. "
            "Pass like= a Model built the same way, such as ju.Model.from_nnx(module), or recipe= its Recipe."
        )
    if like is not None and _kind(like) not in fits:
        raise StorageError(f"{folder} is of kind {kind!r}, but like is {type(like).__name__}. Leave like out.")


def _check_source(manifest: Manifest, folder: Path, source: Any, threads: int | None) -> None:
    linked = manifest["kind"] == "dataset" and "source" in manifest["settings"]
    if linked and source is None:
        raise StorageError(
            f"{folder} holds a Dataset's ids and corrections, but not its inputs. Pass source= the source that it was "
            "made from."
        )
    if not linked and (source is not None or threads is not None):
        raise StorageError(f"{folder} holds a whole {manifest['kind']!r}, which needs no source. Leave it out.")


def _export_history(model: Model) -> Settings:
    history, guarantee = model.history, inherited_guarantee(model)
    return {
        "trained_on": _export_fingerprint(history.trained_on),
        "outline": _export_fingerprint(history.outline),
        "revoked": list(history.revoked),
        "guarantee": None if guarantee is None else dataclasses.asdict(guarantee),
        "schema": list(history.schema),
        "failure": history.failure,
        "trained_names": list(history.trained_names),
    }


def _export_fingerprint(rows: Fingerprint | None) -> Settings | None:
    return None if rows is None else rows.to_json()


def _restore_fingerprint(entry: Settings | None) -> Fingerprint | None:
    return None if entry is None else Fingerprint.from_json(entry)


def restore_history(entry: Settings) -> History:
    guarantee, schema = entry["guarantee"], Schema.from_json(entry.get("schema", []))
    return History(
        _restore_fingerprint(entry["trained_on"]),
        tuple(entry["revoked"]),
        None if guarantee is None else Guarantee(**guarantee),
        schema,
        failure=entry.get("failure"),
        trained_names=Schema.from_json(entry.get("trained_names", [schema.x, schema.y]))[:2],
        outline=_restore_fingerprint(entry.get("outline")),
    )
