"""The file that keeps a model's guarantee beside its weights. Other libraries pass it by."""

import dataclasses
import hashlib
import math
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
from jaxunlearn.core.history import FAILURES, UNKNOWN_ROWS, Drift, History, stamped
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
        tunings = [None if rows is None else Fingerprint.from_json(rows) for rows in entry.get("tuned_on", ())]
        guarantee = None if (failure or tunings) and entry["guarantee"] is None else Guarantee(**entry["guarantee"])
        drift = _drift(**entry["drift"]) if "drift" in entry else None
    except (KeyError, TypeError, ValueError, OverflowError, InputError) as error:
        raise StorageError(f"{path} holds no valid guarantee ({error}). Restore it, or upgrade jaxunlearn.") from error
    last = tunings.pop() if tunings and tunings[-1] else None
    earlier = (UNKNOWN_ROWS,) if tunings else model.history.earlier
    model = model.replace(history=History(last, guarantee=guarantee, failure=failure, earlier=earlier, drift=drift))
    # The first release recorded no hash.
    return model if "sha256" in entry and entry["sha256"] != values_digest(weights) else stamped(model)


def history_documents(model: Model, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The file by name, unless there is nothing to keep."""
    guarantee, failure = model.guarantee, model.history.failure
    entry: dict[str, Any] = {"guarantee": guarantee and dataclasses.asdict(guarantee), "failure": failure}
    entry |= {"tuned_on": _tunings(model.history)} if model.is_language and model.history.tunings else {}
    entry |= {"drift": model.history.drift._asdict()} if guarantee and model.history.drift else {}
    entry |= {"sha256": values_digest(weights)} if guarantee or failure else {}
    return {GUARANTEE: entry} if any(entry.values()) else {}


def _tunings(history: History) -> list[Any]:
    """None for all but the rows that remain.

    A digest is a sum over rows, so with one that had a forgotten row added or taken away, whoever holds the other rows
    could test guesses at it. A request on partial data takes its rows away whether or not they were ever in the sum.
    """
    rows, is_exact = history.trained_on, history.guarantee is None or history.guarantee.kind == "exact"
    remaining = [rows.to_json() if is_exact or rows.each else None] if rows else []
    return [None] * bool(history.earlier) + remaining


def _drift(texts: str, losses: list[float], requests: int, **figures: float) -> Drift:
    drift = Drift(str(texts), tuple(map(float, losses)), requests=int(requests), **figures)
    if not losses or not all(map(math.isfinite, (*drift.losses, *figures.values()))) or drift.error < 0:
        raise ValueError("its drift is not made of finite numbers")
    return drift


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
