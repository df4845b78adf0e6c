"""A client's own list of requests, which keeps forgotten rows out of its jobs even while it still holds them."""

from collections.abc import Iterable, Mapping

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import among, is_text, key_form
from jaxunlearn.core.data.request import Request, Term, require_request
from jaxunlearn.core.errors import InputError, RequestError, listed

_COLUMNS = {"ids": "ids", "subjects": "subjects", "clients": "clients", "classes": "y"}


def remaining(data: Dataset, requests: Mapping[str, Request], required: Iterable[str] = ()) -> Dataset:
    """The rows that none of the requests names. Each must be there, or a slip in a name would erase nothing.

    No error names a row or a person, since a client's errors may reach the server.

    Args:
        requests: By ticket. For rows that the client has deleted or corrected itself, an empty one will do.
        required: The tickets that the model's record holds for this client.
    """
    if unknown := sorted({*required} - {*requests}):
        raise InputError(
            f"This client has no request with the tickets {listed(unknown)}, so it could train on rows that the model "
            "has forgotten. Add them to its requests."
        )
    gone = np.zeros(len(data), bool)
    for ticket, request in requests.items():
        require_request(request)
        for term in request.terms:
            gone |= _named(data, term, ticket)
    return data[~gone] if gone.any() else data


def _named(data: Dataset, term: Term, ticket: str) -> np.ndarray:
    if term.kind not in _COLUMNS:
        raise RequestError(
            f"The request {ticket!r} does more than delete rows. Change the client's data itself, and list only what "
            "is deleted, or else ju.Request.combine([])."
        )
    column = getattr(data, _COLUMNS[term.kind])
    if getattr(column, "ndim", None) != 1:
        raise RequestError(f"The request {ticket!r} names {term.kind}, but the client's data has none.")
    if len(column) and len(term.keys) and is_text(column) != is_text(term.keys):
        kind = "text" if is_text(column) else "numbers"
        raise RequestError(f"The client's {term.kind} are {kind}, and those of the request {ticket!r} are not.")
    if term.kind == "ids" and data.view.table.positional_ids:
        raise RequestError(
            f"The request {ticket!r} names ids, which could mean two rows here. Pass ids= to ju.Dataset."
        )
    named = among(column, term.keys)
    if is_text(column) and term.kind in ("ids", "subjects") and not term.lenient:
        forms = {*map(key_form, term.keys.tolist())}
        if any(key_form(key) in forms for key in np.unique(column[~named]).tolist()):
            raise RequestError(
                f"The client also has {term.kind} that are spelt like those of the request {ticket!r}. Name them too "
                "if they are the same, or pass leave_similar=True to keep them."
            )
    if absent := len(term.keys) - len(np.unique(column[named])):
        raise RequestError(
            f"{absent} of the {len(term.keys)} {term.kind} of the request {ticket!r} are not in this client's data. "
            "Check the spelling. Leave out those whose rows are deleted already; if that is all of them, keep the "
            "ticket with ju.Request.combine([])."
        )
    return named
