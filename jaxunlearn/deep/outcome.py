"""From a method's last candidate to its result. An evaluation can refute a request, but alone it confirms none."""

import jax

from jaxunlearn.core import shards
from jaxunlearn.core.errors import SolverError
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.method import Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep import output_units
from jaxunlearn.deep.problem import Candidate, Problem
from jaxunlearn.training.judge import Check, judge


def outcome_of(problem: Problem, candidate: Candidate) -> Outcome:
    model, evaluation = candidate
    old, new = (jax.tree.leaves(each.params) for each in (problem.model, model))
    if not shards.all_finite(new):
        raise SolverError("The weights overflowed. Use gentler settings, or none, so that the method finds its own.")
    # The weights that saw the rows are no answer, whatever an evaluation makes of them.
    changed = not all(map(shards.equal, old, new)) or problem.needs_only_fresh_entries
    checks = [*evaluation.targets, Check.that(changed)], [evaluation.utility]
    verdict = judge(*checks)
    diagnostics = verdict.figures | problem.diagnostics | {"steps": problem.budget.spent, "searched": problem.searching}
    if problem.stale_statistics:
        diagnostics["stale_statistics"] = problem.stale_statistics
    if verdict.status in FAILURES:
        return Outcome(model, status=verdict.status, diagnostics=diagnostics)

    doubt, fresh = problem.doubt, None
    if len(problem.removed_classes):
        # Only now, so that the new output weights never stand in for forgetting.
        fresh = output_units.with_fresh_units(problem, model) if problem.searching else None
        diagnostics["new_output_weights"] = fresh is not None
        doubt = doubt or _class_doubt(problem, model, is_replaced=fresh is not None)
    verdict = judge(*checks, [doubt, evaluation.doubt])
    return Outcome(model if fresh is None else fresh, status=verdict.status, diagnostics=diagnostics | verdict.note)


def _class_doubt(problem: Problem, model: Model, *, is_replaced: bool) -> str | None:
    if problem.diagnostics["edits_output_layer"] or output_units.only_the_head_moved(problem, model):
        return "An edit of the output layer met the target, which hides a class whether or not it is gone."
    if not is_replaced and output_units.picks_out_its_rows(problem, model):
        return "The class is not predicted, but its logit still picks out its rows."
    return None
