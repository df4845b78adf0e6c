"""The file that keeps a model's guarantee beside its weights. Other libraries pass it by."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.data import batches
from jaxunlearn.core.data.fingerprint import Fingerprint
from jaxunlearn.core.errors import InputError, StorageError, require_choice
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.history import FAILURES, History, stamped
from jaxunlearn.core.models.model import Model
from jaxunlearn.hub.folder import read_json

GUARANTEE = "jaxunlearn.json"

_Model = TypeVar("_Model", bound=Model)
_BLOCK_VALUES = 2**18


def with_saved_history(model: _Model, folder: Path, weights: Mapping[str, Any]) -> _Model:
    """With what the folder records. The guarantee lapses if `weights` are not those for which it was written."""
    if not os.path.lexists(path := folder / GUARANTEE):
        return model
    try:
        entry = read_json(path)
        if (failure := entry.get("failure")) is not None:
            require_choice("failure", failure, FAILURES)
        tunings = tuple(map(Fingerprint.from_json, entry.get("tuned_on", ())))
        guarantee = None if (failure or tunings) and entry["guarantee"] is None else Guarantee(**entry["guarantee"])
    except (KeyError, TypeError, ValueError, InputError) as error:
        raise StorageError(f"{path} holds no valid guarantee ({error}). Restore it, or upgrade jaxunlearn.") from error
    last, earlier = (tunings[-1], tunings[:-1]) if tunings else (None, model.history.earlier)
    model = model.replace(history=History(last, guarantee=guarantee, failure=failure, earlier=earlier))
    # The first release recorded no hash.
    return model if "sha256" in entry and entry["sha256"] != values_digest(weights) else stamped(model)


def history_documents(model: Model, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The file by name, unless there is nothing to keep."""
    guarantee, failure = model.guarantee, model.history.failure
    tunings = [rows.to_json() for rows in model.history.tunings] if model.is_language else []
    if guarantee is None and failure is None and not tunings:
        return {}
    entry = {"guarantee": guarantee and dataclasses.asdict(guarantee), "failure": failure}
    return {GUARANTEE: entry | ({"tuned_on": tunings} if tunings else {}) | {"sha256": values_digest(weights)}}


def values_digest(arrays: Mapping[str, Any], dtype: Any = np.float32) -> str:
    """A SHA-256 of their names, shapes and values in that type. It reads one array at a time, and folders store it."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = shards.readable(arrays[name])
        # JAX would keep the host's copy of an accelerator's array for as long as the array lives.
        is_far = isinstance(array, jax.Array) and (shards.is_split(array) or jax.default_backend() != "cpu")
        value = np.asarray(array.copy() if is_far else array)
        digest.update(f"{name}{value.shape}".encode())
        flat = value.reshape(-1)
        for span in batches.spans(len(flat), _BLOCK_VALUES):
            digest.update(flat[span].astype(dtype, copy=False).view(np.uint8).data)
    return digest.hexdigest()
