"""From a method's last trial to its result. A trial's reading can refute a request, but alone it confirms none."""

import jax
import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep import output_units
from jaxunlearn.deep.job import Job, Trial


def outcome_of(job: Job, trial: Trial, *, searched: bool) -> Outcome:
    model, status = trial.model, trial.reading.status
    old, new = (jax.device_get(jax.tree.leaves(each.params)) for each in (job.model, model))
    if not all(np.isfinite(leaf).all() for leaf in new):
        raise SolverError("The weights overflowed. Use gentler settings, or none, so that the method finds its own.")
    # The weights that saw the rows are no answer, whatever a probe makes of them.
    if status != "utility_lost" and all(map(np.array_equal, old, new)) and not job.needs_only_fresh_entries:
        status = "target_not_reached"
    diagnostics = trial.reading.figures | job.diagnostics | {"searched": searched}
    if job.stale_statistics:
        diagnostics["stale_statistics"] = job.stale_statistics
    if status in FAILURES:
        return Outcome(model, status=status, diagnostics=diagnostics)

    # Only now, so that the new output weights never stand in for forgetting.
    blank = output_units.blanked(job, model) if searched and len(job.gone) else None
    if len(job.gone):
        diagnostics["new_output_weights"] = blank is not None
    doubt = job.doubt or (_class_doubt(job, model, is_blank=blank is not None) if len(job.gone) else None)
    doubt = doubt or trial.reading.doubt
    diagnostics |= {"note": doubt} if doubt else {}
    return Outcome(model if blank is None else blank, status="unchecked" if doubt else "ok", diagnostics=diagnostics)


def _class_doubt(job: Job, model: Model, *, is_blank: bool) -> str | None:
    if job.diagnostics["edits_output_layer"] or output_units.only_the_head_moved(job, model):
        return "An edit of the output layer met the target, which hides a class whether or not it is gone."
    if not is_blank and output_units.picks_out_its_rows(job, model):
        return "The class is not predicted, but its logit still picks out its rows."
    return None
