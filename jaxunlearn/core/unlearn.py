"""The one verb."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import jax

from jaxunlearn.core.data.dataset import (
    Dataset,
    in_column_order,
    is_unread,
    outline,
    overlap,
    require_dataset,
    revoking,
)
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.data.schema import Schema
from jaxunlearn.core.errors import (
    ForgettingError,
    InputError,
    RequestError,
    UnsupportedError,
    listed,
    require_choice,
    require_count,
)
from jaxunlearn.core.guarantee import Guarantee, weakest
from jaxunlearn.core.history import FAILURES, UNKNOWN_ROWS, History, Status, drift_of, inherited_guarantee, stamped
from jaxunlearn.core.method import Context, Method, Outcome, require_method
from jaxunlearn.core.models.credit import handed_on
from jaxunlearn.core.models.model import Model, aligned_rows, require_model, require_readable
from jaxunlearn.core.printing import timestamp
from jaxunlearn.core.resolving import caught_up, change_of, require_same_pixels
from jaxunlearn.core.scratch import is_trial

_FAILED_EARLIER = (
    "An earlier request on this model failed, so it may still know those rows or have lost utility. Go back to the "
    "model and data from before that request, or use ju.Retrain."
)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """What `unlearn` returns. The next request starts from `model` and `data`.

    Attributes:
        model: The model after the request.
        data: The data after the request.
        guarantee: The weakest guarantee of all the requests since training.
        status: "ok", "unchecked", "target_not_reached" or "utility_lost". More may be added. Once a request has
            failed, later ones repeat its status until the model is retrained.
        seconds: The time of the whole call, with the device's work finished.
        finished_at: When the call ended, in UTC, as in ISO 8601.
        method: The method that ran.
        diagnostics: The method's own figures. If exact copies of a forgotten row remain, "duplicates" holds
            their ids; "duplicates_sought" is false if a source was not read to find them. A "note" is
            something that the user should know, and is shown with the result.
        context: The seed and the mesh that the method ran with, for an audit to repeat it. None once pickled.
    """

    model: Any
    data: Dataset
    guarantee: Guarantee
    status: Status
    seconds: float
    finished_at: str | None = None
    method: Method
    diagnostics: Mapping[str, Any]
    context: Context | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A mesh cannot be pickled, and on another machine the seed would not give the same bits.
        return vars(self) | {"context": None}

    def __repr__(self) -> str:
        summary = f"{type(self.method).__name__}: {self.status}, {self.guarantee}, {self.seconds:.3g} s"
        if "duplicates" in self.diagnostics:
            summary += f"; exact copies of forgotten rows remain, with ids {listed(self.diagnostics['duplicates'])}"
        if "note" in self.diagnostics:
            summary += f". {self.diagnostics['note']}"
        return f"Result({summary})"


def unlearn(
    model: Model,
    data: Dataset,
    request: Request,
    method: Method | None = None,
    *,
    seed: int = 0,
    validation: Dataset | None = None,
    mesh: jax.sharding.Mesh | None = None,
    batch_axis: str | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Result:
    """Make `model` forget what `request` names. The arguments stay valid and unchanged.

    A SISA ensemble's folder is the one exception: the result replaces the ensemble there. See `ju.sisa.Replay`.

    Args:
        model: A model trained on `data`, or the `model` of an earlier result.
        data: Its training rows, or the `data` of that result. Some methods accept a partial Dataset.
        request: What to forget, correct or add.
        method: How; by default `model.default_method(change)`.
        seed: The source of the method's randomness.
        validation: Unseen rows that the method may use to stop or tune.
        mesh: Devices for methods that can spread their work. Sharded weights stay sharded, and bring their own mesh.
        batch_axis: The mesh's axis to split a network's batches over; by default, all that split no weight.
        progress: Show a progress bar on standard error during long work.
        throw: Raise if the request fails. If false, return the result, whose status says so.

    Raises:
        ForgettingError: The status is "target_not_reached" or "utility_lost". Its `result` is the result.
    """
    start = time.perf_counter()
    require_model(model, advice="See ju.Model.from_nnx and ju.linear.from_sklearn.")
    require_count("seed", seed, least=0)
    change, erased = caught_up(model, data, request) or (change_of(model, data, request), [])
    require_readable(model, change.replacement)
    unread = is_unread(change.before)
    if not data.partial and not _has_weight(change.after):
        raise RequestError("The request leaves nothing to train on. Discard the model instead.")
    if validation is not None:
        validation = _checked_validation(validation, model, change)

    method = default_for(model, change, validation) if method is None else method
    _check_method(method, model, change, validation)
    context = Context(seed=seed, validation=validation, mesh=mesh, batch_axis=batch_axis, progress=progress)
    outcome = method.apply(model, change, context)
    if not isinstance(outcome, Outcome) or not isinstance(outcome.model, Model):
        raise InputError(f"{type(method).__name__}.apply must return ju.Outcome(model).")

    if not model.history.tracked:
        # `jit` drops a model's record, but the data that came with it still knows of a failure.
        model = model.replace(history=model.history._replace(failure=data.view.prepared.get(__name__)))
    outcome = concluded(model, outcome, _history_after(model, change))
    change.after.view.prepared[__name__] = outcome.model.history.failure
    unlearned, failed = outcome.model, outcome.status in FAILURES
    jax.block_until_ready((unlearned.params, unlearned.state))
    found: dict[str, Any] = {"duplicates": change.copies.tolist()} if len(change.copies) else {}
    found |= {"duplicates_sought": False} if unread else {}
    if erased:
        note = f"The data is from before earlier requests, so result.data also leaves out the ids {listed(erased)}."
        found |= {"erased_earlier": erased, "note": note}
    if outcome.commit is not None and not failed and not is_trial():
        outcome.commit(unlearned)
    result = Result(
        model=unlearned,
        data=change.after,
        guarantee=outcome.guarantee,
        status=outcome.status,
        seconds=time.perf_counter() - start,
        finished_at=timestamp(),
        method=getattr(method, "as_recorded", method),
        context=dataclasses.replace(context, validation=None, progress=False),
        diagnostics={**found, **outcome.diagnostics} if failed else {**outcome.diagnostics, **found},
    )
    if throw and failed:
        raise ForgettingError(explained(outcome, method, model.alternatives(change)), result)
    return result


def default_for(model: Model, change: Change, validation: Dataset | None) -> Method:
    method: Any = model.default_method(change)
    has_stand_in = validation is None and hasattr(method, "without_validation")
    return method.without_validation(model, change) if has_stand_in else method


def concluded(model: Model, outcome: Outcome, history: History) -> Outcome:
    """A method's outcome on `model`, made to answer for the earlier requests too, and recorded in `history`."""
    guarantee = weakest(None if outcome.retrained else inherited_guarantee(model), outcome.guarantee)
    if not outcome.retrained and (earlier := model.history.failure):
        diagnostics = {**outcome.diagnostics, "note": _FAILED_EARLIER}
        outcome = dataclasses.replace(outcome, status=earlier, diagnostics=diagnostics)
    failure = outcome.status if outcome.status in FAILURES else None
    if (drift := outcome.model.history.drift) is model.history.drift:  # the method measured none
        drift = None if outcome.retrained else drift_of(model)
    history = history._replace(guarantee=guarantee, failure=failure, tracked=True, drift=drift)
    if outcome.retrained:
        history = history._replace(earlier=outcome.model.history.earlier)
    elif model.is_language and model.history.tunings and guarantee.kind != "exact":
        # The weights have seen more rows than `trained_on` now holds.
        history = history._replace(earlier=(UNKNOWN_ROWS,))
    new = outcome.model if outcome.retrained else handed_on(model, outcome.model)
    return dataclasses.replace(outcome, model=stamped(new.replace(history=history)), guarantee=guarantee)


def explained(outcome: Outcome, method: Method, alternatives: str) -> str:
    """Why a `concluded` outcome is a failure, and what to do."""
    if outcome.diagnostics.get("note") == _FAILED_EARLIER:
        return _FAILED_EARLIER
    fault = "missed its target" if outcome.status == "target_not_reached" else "cost more utility than its budget"
    figures = ", ".join(
        f"{name} {value:.3g}" for name, value in outcome.diagnostics.items() if isinstance(value, float)
    )
    if outcome.status == "target_not_reached" and (part := outcome.diagnostics.get("missed_on")):
        fault += f" on {part}"
    return (
        f"{type(method).__name__} {fault}{f' ({figures})' if figures else ''}. Your model and data are "
        f"unchanged: try again with other settings, or with {alternatives}. The attempt is this "
        "error's .result."
    )


def _has_weight(data: Dataset) -> bool:
    weights = data.view.table.weights
    return len(data) > 0 and (weights is None or len(data) > data.view.table.weightless or bool(data.weights.any()))


def validation_rows(model: Model, validation: Dataset) -> Dataset:
    """`validation` as the model sees it."""
    require_dataset("validation", validation)
    if not len(validation):
        raise InputError("validation has no rows. Pass some.")
    require_same_pixels(model, validation, "validation")
    return revoking(aligned_rows(model, validation), model.revoked)


def _checked_validation(validation: Dataset, model: Model, change: Change) -> Dataset:
    validation = in_column_order(validation_rows(model, validation), change.before.schema)
    if len(shared := overlap(change.before, revoking(validation, change.before.revoked))):
        raise InputError(f"validation must be unseen, but it holds the training rows with ids {listed(shared)}.")
    validation = revoking(validation, change.after.revoked)
    if len(change.added) and len(shared := overlap(change.replacement, validation)):
        raise InputError(f"validation must be unseen, but it holds the added rows with ids {listed(shared)}.")
    return validation


def _check_method(method: Method, model: Model, change: Change, validation: Dataset | None) -> None:
    require_method(method)
    # A method that knows only of forgetting would find nothing to do, and might well call that "ok".
    if len(change.added) and getattr(method, "serves_additions", False) is not True:
        raise UnsupportedError(
            f"{type(method).__name__} cannot add rows. Use ju.Retrain(trainer), or ju.federated.Restart() for a "
            "federation. The default methods of linear models, pretrained heads and SISA add them without a retrain."
        )
    if change.clients and not len(change.forget) and getattr(method, "serves_absent_clients", False) is not True:
        raise UnsupportedError(
            f"{type(method).__name__} needs the rows of the clients {listed(change.clients)}, which the data lacks. "
            "Use ju.federated.Restart(), which does not."
        )
    unmet = {
        "all_rows": change.before.partial and "all the training rows, but the data is partial",
        "retain": not len(change.retain) and "retain rows, but the request touches every row of the data",
        "validation": validation is None and "unseen rows: pass validation= to ju.unlearn",
    }
    for need in sorted(method.needs):
        require_choice("Each of a method's needs", need, unmet)
        if unmet[need]:
            name = type(method).__name__
            raise UnsupportedError(f"{name} needs {unmet[need]}. Or use {model.alternatives(change)}.")
    method.check(model, change)


def _history_after(model: Model, change: Change) -> History:
    trained_on, labels = model.history.trained_on, model.history.outline
    if change.after.partial:
        trained_on = trained_on and trained_on.after(change.forget.fingerprint, change.replacement.fingerprint)
        labels = labels and labels.after(outline(change.forget), outline(change.replacement))
    elif is_unread(change.after):
        trained_on, labels = None, outline(change.after)
    else:
        trained_on, labels = change.after.fingerprint, None
    known = zip(model.history.schema, change.after.schema, strict=True)
    schema = Schema._make(then if now is None else now for then, now in known)
    return model.history._replace(trained_on=trained_on, outline=labels, revoked=change.after.revoked, schema=schema)
