"""Which rows each simulated client holds. A model's own fingerprint says nothing of how they were dealt out."""

import numpy as np

from jaxunlearn.core.data.dataset import Dataset, is_unread
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.model import Model
from jaxunlearn.federated.model import FederatedModel, record_of, with_record


def positions_by_client(data: Dataset) -> dict[str, np.ndarray]:
    names, counts = np.unique(data.clients, return_counts=True)
    positions = np.split(np.argsort(data.clients, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(map(str, names), positions, strict=False))


def with_holdings(model: FederatedModel, data: Dataset) -> FederatedModel:
    known = data.clients is not None and not data.partial and not is_unread(data)
    return with_record(model, holdings=tuple(_hashes(data).items()) if known else ())


def recorded_holdings(model: Model) -> dict[str, str]:
    """Empty unless they add up to the model's training set, which `Model.trained_on` can replace."""
    holdings, whole = dict(record_of(model).holdings), model.history.trained_on
    return holdings if whole and sum(int(each, 16) for each in holdings.values()) % 2**64 == whole.digest else {}


def require_same_holders(model: Model, change: Change) -> None:
    """With the rows dealt out anew, those that a leaving client trained on would stay, under other names."""
    if not change.clients or change.before.partial:
        return
    rows, holdings = change.forget if len(change.forget) else change.before, recorded_holdings(model)
    if len(change.forget):
        rows = rows[np.isin(rows.clients, change.clients)]
    if holdings:
        odd = [name for name, found in _hashes(rows).items() if holdings.get(name) != found]
    else:
        names = record_of(model).clients
        odd = [name for name in positions_by_client(rows) if names and name not in names]
    if odd:
        raise InputError(
            f"The rows at the clients {listed(odd)} are not those that the model was trained on there, so the rows of "
            f"{listed(change.clients)} could stay. Pass the data with its clients as in training, or the last "
            "request's result.data. If only the clients' own rows have changed, pass model.trained_on(data)."
        )


def _hashes(data: Dataset) -> dict[str, str]:
    table, rows = data.view.table, data.view.selection.positions
    return {name: f"{table.digest(rows[own]):016x}" for name, own in positions_by_client(data).items()}
