"""What a simulated request leaves in a model's record, and the checks that earlier ones stay out."""

import numpy as np

from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.scratch import Watch
from jaxunlearn.federated.holdings import recorded_holdings, require_same_holders, with_holdings
from jaxunlearn.federated.model import (
    FederatedModel,
    Leaving,
    after_leaving,
    first_global_model,
    record_of,
    with_record,
)
from jaxunlearn.federated.simulation import require_clients
from jaxunlearn.training.recipe import Recipe
from jaxunlearn.training.retrain import earned


def leaving_of(model: Model, change: Change) -> Leaving:
    """Rows that go with neither a class nor a client get a ticket at each client that holds any."""
    rows, clients = change.forget, tuple(map(str, change.clients))
    classes: tuple[int, ...] = ()
    if change.classes and model.class_labels(change.before) is not None:
        inside = np.isin(rows.y, change.classes)
        rows, classes = rows[~inside], tuple(map(int, np.unique(model.targets(rows[inside]))))
    holders = set() if rows.clients is None else set(map(str, np.unique(rows.clients))).difference(clients)
    ticket = f"simulated-{len(record_of(model).erasures) + 1}"
    return Leaving(classes, clients, tuple((name, ticket) for name in sorted(holders)))


def after_change(model: FederatedModel, change: Change) -> FederatedModel:
    """With the request in its record."""
    model = with_holdings(after_leaving(model, leaving_of(model, change)), change.after)
    if not ((forgotten := record_of(model).forgotten) and len(change.replacement)):
        return model
    # A correction or an addition can bring a class back, and later rounds must then train on it.
    return with_record(model, forgotten=tuple(np.setdiff1d(forgotten, model.targets(change.replacement)).tolist()))


def new_ticket(old: Model, new: Model) -> dict[str, str]:
    """For a result's diagnostics, if the request got one."""
    added = record_of(new).erasures[len(record_of(old).erasures) :]
    return {"ticket": added[0][1]} if added else {}


def require_still_out(model: Model, change: Change) -> None:
    """A simulated client keeps no tickets, so the data itself must be known to lack what was forgotten."""
    require_clients(change.after)
    record, history = record_of(model), model.history
    if back := sorted({*map(str, np.unique(change.after.clients))} & {*record.left}):
        raise InputError(
            f"The data has rows at the clients {listed(back)}, which have left. Leave those rows out or, if they are "
            "new ones, give their clients other names."
        )
    require_same_holders(model, change)
    # That has compared all the rows if those of the leaving clients are absent.
    if not record.erasures or (change.clients and not change.before.partial and recorded_holdings(model)):
        return
    # An outline has been compared already, unless the rows of a client were absent.
    known = (
        history.trained_on == change.before.fingerprint
        if history.trained_on
        else history.outline and len(change.forget)
    )
    if change.before.partial or not known:
        raise InputError(
            "An earlier request erased some of the clients' rows, and this data cannot be checked for them. Pass that "
            "request's result.data. Or, if you know that this data is all that remains, pass model.trained_on(data)."
        )


def watched(recipe: Recipe, model: Model, change: Change, context: Context) -> tuple[Watch, Guarantee]:
    """What training from the recipe's start earns. Raises if it would meet the old weights or forgotten rows."""
    forgotten = record_of(model).forgotten
    if forgotten and len(change.retain) and len(back := np.intersect1d(forgotten, model.targets(change.retain))):
        raise InputError(f"The data has rows of the classes {listed(back)}, which were forgotten. Leave them out.")
    with (watch := Watch(model, change)).active():
        fresh_start(recipe, model, context.seed)
    return watch, earned(recipe, watch, change, context.key)


def fresh_start(recipe: Recipe, old: Model, seed: int) -> FederatedModel:
    """The recipe's first weights, unless they can be seen to have met the clients' rows."""
    start = first_global_model(recipe, seed)
    earlier_stage = record_of(start).federation is not None and start.history.trained_on == old.history.trained_on
    if earlier_stage or hash_weights(start.params) == hash_weights(old.params):
        raise InputError(
            "The recipe starts from weights that this federation trained, so it does not retrain. "
            "Make the recipe's build(key) return fresh or pretrained weights."
        )
    return start
