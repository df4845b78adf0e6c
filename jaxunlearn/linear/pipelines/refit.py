"""A request on a pipeline: its steps follow the rows that remain, and its last step is solved for on their output."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from jaxunlearn.core.data.dataset import Dataset, revoking
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import RequestError, listed
from jaxunlearn.core.guarantee import EMPIRICAL
from jaxunlearn.core.method import Outcome
from jaxunlearn.curvature.convex.losses import LOG_LINK
from jaxunlearn.curvature.convex.preconditioners.inverse import Inverse
from jaxunlearn.curvature.convex.unpenalised import minimise_any
from jaxunlearn.linear.fitting import plain_start
from jaxunlearn.linear.model import LinearModel, settings_of, theta_of, with_theta
from jaxunlearn.linear.pipelines import revocation
from jaxunlearn.linear.pipelines.flows import Flow
from jaxunlearn.linear.pipelines.job import Job
from jaxunlearn.linear.pipelines.last_step import Columns, Problem, retuned, widened, with_names
from jaxunlearn.linear.pipelines.model import Fitted, PipelineModel, pipeline_model
from jaxunlearn.linear.pipelines.reading import Reading
from jaxunlearn.linear.pipelines.settings import is_tuned, own_lists, transformers
from jaxunlearn.linear.pipelines.slots import Slots
from jaxunlearn.linear.pipelines.steps import fit_steps
from jaxunlearn.linear.update import Update
from jaxunlearn.training.estimators import unfitted


class Prepared(NamedTuple):
    """What one request leaves for the next. It holds forgotten rows, so it stays with the Dataset's view, in memory.

    Attributes:
        kept: As in `Job`.
        solved: The last step at its optimum, in the solver's `columns`, with its curvature.
    """

    slots: Slots
    kept: dict[Any, Any]
    columns: Columns
    solved: LinearModel

    def attach(self, data: Dataset) -> None:
        data.view.prepared[__name__] = self


def fitted_steps(estimator: Any, job: Job, *, sums: bool = True) -> tuple[Any, Flow]:
    """A copy of the estimator that is fitted on the job's rows but for its linear model, and the rows for that."""
    estimator = unfitted(estimator)
    if job.data.revoked:
        revocation.narrow(estimator, job.reading.rows(job.data, slice(0, 1)), job.reading.columns_at(job.data.revoked))
    if not (x := fit_steps(estimator, job, sums=sums)).width:
        raise RequestError("The request leaves the pipeline's last step no feature. Discard the model instead.")
    return estimator, x


def served(model: PipelineModel, change: Change, seed: int, *, tolerance: float, **solver: Any) -> Outcome:
    old, work = model.fitted, Update(model.head, change)
    prepared = change.before.view.prepared.get(__name__)
    job = _job(prepared, change, old.reading, seed)
    estimator, x = fitted_steps(old.estimator, job)
    head = with_names(retuned(work.start, estimator) if is_tuned(estimator) else work.start, x)
    objective, columns = Problem.of(head, x)

    theta, inverse = None, None
    if prepared is not None and (prepared.solved.labels, prepared.solved.loss) == (work.model.labels, head.loss):
        theta, inverse = _carried(work, prepared, head, columns, objective.live)
    if theta is None:
        theta = columns.spread(_by_name(work.start, old.estimator, head, estimator, columns.width))
    # Weights that were fitted to other scales, or to an extreme value, can be a worse start than none.
    with np.errstate(all="ignore"):
        plain = plain_start(widened(head, len(columns.outputs)), change.after)
        doubtful = inverse is None or job.refitted or not job.earlier or head.loss_name in LOG_LINK
        if doubtful and not objective(theta)[0] < objective(plain)[0]:
            theta, inverse = plain, None
    minimum = minimise_any(objective, theta, tolerance=tolerance, inverse=inverse, **solver)

    solved = with_theta(head, minimum.theta, inverse=minimum.inverse or inverse)
    Prepared(job.slots, job.kept, columns, solved).attach(change.after)
    head = with_theta(head, columns.gathered(minimum.theta))
    fitted = Fitted(estimator, head, old.reading, seed if job.random else None, old.reading.blanks(change.after))
    exact = minimum.guarantee(tolerance)
    diagnostics = {"error": minimum.error, "updated": job.updated, "refitted": job.refitted, **vars(minimum.work)}
    return Outcome(
        pipeline_model(fitted, model.history),
        guarantee=exact or EMPIRICAL,
        status="ok" if exact else "target_not_reached",
        diagnostics=diagnostics | _note(old.estimator, estimator),
    )


def _job(prepared: Prepared | None, change: Change, reading: Reading, seed: int) -> Job:
    before, after = change.before, change.after
    if prepared is not None and prepared.slots.are_of(before):
        slots = prepared.slots.rehashed(revoking(before, change.columns)) if change.columns else prepared.slots
        # Once most slots are empty, every pass over them is mostly waste.
        if (slots := slots.following(after)).total <= 2 * len(after):
            return Job(after, reading, slots, seed, prepared.kept)
    return Job(after, reading, Slots.of(after), seed)


def _carried(
    work: Update, prepared: Prepared, head: LinearModel, columns: Columns, live: np.ndarray
) -> tuple[np.ndarray | None, Inverse | None]:
    """The last optimum and its curvature in the new columns, if most of them are still there."""
    start, places = work.carried(prepared.solved.replace(counts=work.model.counts)), prepared.columns.places_in(columns)
    if 2 * (places >= 0).sum() < len(columns.outputs) or (start.intercept_l2 is None) != (head.intercept_l2 is None):
        return None, None
    places = np.append(places, np.arange(len(columns.outputs), len(live)))
    theta = np.zeros((len(theta_of(start)), len(live)))
    theta[:, places[places >= 0]] = theta_of(start)[:, places >= 0]
    same = settings_of(start) == settings_of(head) and not work.refits
    return theta * live, start.inverse.moved(places, live) if same and start.inverse is not None else None


def _by_name(start: LinearModel, old: Any, head: LinearModel, new: Any, width: int) -> np.ndarray:
    """The old weights in the columns that have their names. A start has no say in the result."""
    theta = theta_of(widened(head, width))
    before, after = _names(old, start.coef.shape[-1]), _names(new, width)
    if before is not None and after is not None and start.loss == head.loss:
        places = dict(zip(before, range(len(before)), strict=True))
        found = np.array([places.get(name, -1) for name in after], np.intp)
        theta[:, :width] = np.where(found < 0, 0.0, np.atleast_2d(start.coef)[:, found])
        theta[:, width:] = np.reshape(start.intercept, (-1, 1))
    return theta


def _names(estimator: Any, width: int) -> list[Any] | None:
    names = None
    try:
        with warnings.catch_warnings(action="ignore"):
            for step in transformers(estimator):
                names = step.get_feature_names_out(names)
    except Exception:  # a step need not name its outputs, and may say so in any way
        return None
    return list(range(width)) if names is None else list(names) if len(names) == width else None


def _note(old: Any, new: Any) -> dict[str, str]:
    notes = []
    if lists := list(own_lists(new)):
        notes.append(
            f"The settings {listed(lists)} stay as you gave them. If you made them from the rows, they still hold the "
            "words or categories of those that are gone."
        )
    parts = [old, *old.get_params(deep=True).values()]
    if any(isinstance(part, Pipeline) and part.memory is not None for part in parts):
        notes.append("The cache that the pipeline's memory= named still holds steps fitted on the old rows. Delete it.")
    return {"note": " ".join(notes)} if notes else {}
