"""Whether a model was trained on some data, and the change that a request makes to the rows as the model sees them."""

import dataclasses
from typing import Any

import numpy as np

from jaxunlearn.core.data.dataset import (
    Dataset,
    as_whole,
    outline,
    require_dataset,
    revoking,
    sample_of,
)
from jaxunlearn.core.data.linked import recognised
from jaxunlearn.core.data.request import Change, Request, counts_columns, require_placeable, require_request
from jaxunlearn.core.errors import (
    InputError,
    RequestError,
)
from jaxunlearn.core.models.model import Model, aligned_rows
from jaxunlearn.core.scratch import Stored


def resolve_for(model: Model, data: Dataset, request: Request, *, scan: bool = True) -> Change:
    require_request(request)
    require_dataset("data", data)
    require_placeable(request, data.view.table.names, model.history.schema)
    return _resolved(training_rows(model, data), data, request, scan)


def change_of(model: Model, data: Dataset, request: Request) -> Change:
    """Clients of a federation may have left with their rows, so that `data` is already what remains."""
    require_request(request)
    require_dataset("data", data)
    names = tuple(
        dict.fromkeys(name for term in request.terms for name in term.keys.tolist() if term.kind == "clients")
    )
    if names and data.clients is not None and all(term.kind == "clients" for term in request.terms):
        absent = set(getattr(model, "clients", ())).difference(map(str, np.unique(data.clients)))
        if absent.issuperset(map(str, names)):
            require_same_pixels(model, rows := revoking(aligned_rows(model, data), model.revoked), "data")
            return Change(rows, rows[:0], rows[:0], rows, rows, (), (), rows.ids[:0], clients=names)
    return resolve_for(model, data, request, scan=False)


def _resolved(rows: Dataset, data: Dataset, request: Request, scan: bool = True) -> Change:
    if rows.view.table.names != data.view.table.names and any(map(counts_columns, request.terms)):
        raise RequestError(
            "The data's columns are in another order than the model's, so a column's position could mean either. "
            "Name the columns, and pass corrected values as a DataFrame."
        )
    return request.resolve(rows, scan=scan)


def caught_up(model: Model, data: Dataset, request: Request) -> tuple[Change, list[Any]] | None:
    """The change, and the ids that were erased already, if `data` is from before requests that `model` committed.

    A process that is killed after a commit, before it saves `result.data`, is left with such a pair.
    """
    if not (isinstance(model, Stored) and isinstance(data, Dataset) and isinstance(request, Request)):
        return None
    if data.partial and not model.is_language:
        return None
    rows, expected = _as_in_training(model, as_whole(data) if data.partial else data), model.history.trained_on
    if rows.fingerprint == expected or (before := model.own_rows(rows, len(rows))) is None:
        return None
    require_same_pixels(model, rows, "data")
    change, served = _resolved(rows, data, request), before.fingerprint != expected
    # Corrected values cannot be had from the model, so the request has to be the one that brought them.
    if served and ((before := model.own_rows(change.after, len(rows))) is None or before.fingerprint != expected):
        raise InputError(
            "The model was not trained on this data. After a request, go on with result.model and result.data. If a "
            "correction was committed and its result.data was lost, send that correction again first."
        )

    kept = np.append(before.ids, change.added)

    def own(part: Dataset) -> Dataset:
        return part[np.isin(part.ids, kept)]

    parts: dict[str, Any] = {name: own(getattr(change, name)) for name in ("forget", "replacement", "retain", "after")}
    copies = change.copies[np.isin(change.copies, kept)]
    erased = np.setdiff1d(change.after.ids, kept).tolist()
    return dataclasses.replace(change, before=before, copies=copies, **parts), erased


def training_rows(model: Model, data: Dataset) -> Dataset:
    """`data` as the model sees it. Raises where we can tell that the model was trained on other rows."""
    require_dataset("data", data)
    data, history = _as_in_training(model, data), model.history
    require_same_pixels(model, data, "data")
    if model.is_language and data.partial and history.trained_on == data.fingerprint:
        return as_whole(data)
    if (expected := history.trained_on or history.outline) is None or data.partial:
        return data
    if expected == (data.fingerprint if history.trained_on else outline(data)):
        return data
    difference = "other values" if len(data) == expected.rows else f"{expected.rows:,} rows, not {len(data):,}"
    raise InputError(
        f"The model was not trained on this data: its training set has {difference}. After a request, go on with "
        "result.model and result.data. If these are only some of the rows, pass partial=True to ju.Dataset."
    )


def _as_in_training(model: Model, data: Dataset) -> Dataset:
    return revoking(recognised(aligned_rows(model, data), model.history.trained_on, model.revoked), model.revoked)


def require_same_pixels(model: Model, data: Dataset, name: str) -> None:
    """A fingerprint does not see dtypes."""
    then, now = model.history.schema.integer_images, data.schema.integer_images
    if None not in (then, now) and then != now:
        raise InputError(
            f"The model was trained on images of {'integers' if then else 'floats'}, but {name} holds "
            f"{sample_of(data).dtype}, which a network scales differently. Pass them as in training."
        )
