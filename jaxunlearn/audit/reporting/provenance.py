"""Which request and which models an audit is of, and when it was made."""

import dataclasses
import hashlib
from datetime import date

import jax
import numpy as np

from jaxunlearn.audit.reporting.figures import Provenance
from jaxunlearn.audit.reporting.record import request_time, versions
from jaxunlearn.core import shards
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.models.model import Model, require_model
from jaxunlearn.core.printing import timestamp
from jaxunlearn.core.text import require_request_id
from jaxunlearn.core.unlearn import Result


def model_hash(model: Model) -> str:
    """The SHA-256 by which a record names a model. It is the same after a save, on any machine and any sharding.

    It covers the revoked columns, and the shapes and values of `params` and `state`. It does not cover code, class
    labels, or the frozen encoder under a pretrained head. If the weights span processes, all of them must call.
    """
    require_model(model)
    digest = hashlib.sha256(repr(list(map(str, model.revoked))).encode())
    for leaf in jax.tree.leaves((model.params, model.state)):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        digest.update(repr(np.shape(leaf)).encode())
        for block in shards.whole_blocks(leaf):
            for start in range(0, (flat := block.reshape(-1)).size, shards.BLOCK_VALUES):
                digest.update(_portable(flat[start : start + shards.BLOCK_VALUES]))
    return digest.hexdigest()


def begun(request_id: str | None = None, requested_at: date | str | None = None) -> Provenance:
    """What is known before any model is looked at. It refuses bad arguments before the long work starts."""
    require_request_id(request_id)
    return Provenance(request_id, request_time(requested_at), audited_at=timestamp(), versions=versions())


def traced(
    original: Model, request: Request, change: Change, unlearned: Result | Model, known: Provenance, *, named: bool
) -> Provenance:
    keys: dict[str, dict[object, None]] = {}
    for term in request.terms:
        keys.setdefault(term.kind, {}).update(dict.fromkeys(term.keys.tolist()))
    kinds = ("subjects", "clients", "classes", "ids", "x", "y") if named else ()
    return dataclasses.replace(
        known,
        carried_out_at=unlearned.finished_at if isinstance(unlearned, Result) else None,
        model_before=model_hash(original),
        model_after=model_hash(unlearned.model if isinstance(unlearned, Result) else unlearned),
        people=len(keys.get("subjects", ())),
        only_people=set(keys) == {"subjects"},
        corrected_rows=len(keys.get("x", {}) | keys.get("y", {})),
        copies_sought=not change.before.partial,
        names=[key for kind in kinds for key in keys.get(kind, ())],
    )


def _portable(values: np.ndarray) -> bytes:
    """In one width and byte order, since a load may widen the weights."""
    if values.dtype.kind in "UO":
        # An object has no lasting bytes, and `save` refuses it.
        return repr([each if isinstance(each, str) else type(each).__name__ for each in values.tolist()]).encode()
    return values.astype({"c": "<c16", "i": "<i8", "u": "<u8"}.get(values.dtype.kind, "<f8")).tobytes()
