"""Warnecke et al. (2023), the second-order update, by Hessian-vector products."""

import dataclasses
from typing import Any, ClassVar, Literal

from jaxunlearn.core.errors import SolverError, require_choice
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.solvers import cg, largest_curvature, lissa, stable_scale
from jaxunlearn.deep.base import EditingMethod, setting
from jaxunlearn.deep.methods.first_order import gradient_change, step_along
from jaxunlearn.deep.problem import Problem
from jaxunlearn.deep.sampled_curvature import SampledCurvature
from jaxunlearn.deep.search import Edit

_BATCH_ROWS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class SecondOrder(EditingMethod):
    """θ − (H + damping · I)⁻¹ G / n, with H the curvature of the mean loss after the request and G as in `FirstOrder`.

    It serves every kind of request. The search sets the damping from the largest curvature, solves only roughly,
    and chooses the length of the step.

    Attributes:
        solver: "cg" multiplies by all the sampled rows at each step, "lissa" by 64 at a time if there are over 128.
        gauss_newton: Use the Gauss-Newton matrix, which unlike the Hessian of a network has no negative curvature.
        damping: The paper's d · s, on the scale of the mean loss.
        steps: The most solver steps.
        rows: How many rows to sample for H.
    """

    solver: Literal["cg", "lissa"] = "cg"
    gauss_newton: bool = True
    damping: float | None = setting(0.02, zero=True)
    steps: int | None = setting(100, search=10)
    rows: int | None = setting(1024, search=256)

    _corrects: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("solver", self.solver, ("cg", "lissa"))
        require_choice("gauss_newton", self.gauss_newton, (True, False))

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"all_rows"} if self._given else ())

    def _edit(self, problem: Problem, model: Model) -> Edit:
        settings, gradient = problem.settings, gradient_change(problem, model)
        sample = problem.sample(problem.change.after, settings.rows)
        in_turn = self.solver == "lissa" and len(sample) > _BATCH_ROWS
        # Half batches that take turns are about as accurate as whole ones drawn at random.
        size = _BATCH_ROWS // 2 if in_turn else _BATCH_ROWS
        times = SampledCurvature(model, sample, size, problem.trainable, self.gauss_newton)
        change, damping = times.flat(gradient), settings.damping
        if problem.searching:
            damping = 0.01 * float(largest_curvature(times, change, steps=4, compiled=False))
        options: dict[str, Any] = {"damping": damping, "compiled": False}
        if in_turn:
            # From whole batches: half ones are steeper, and their larger scale would slow the series.
            scale = stable_scale(times.in_turn(2), change, key=(key := problem.next_key()), **options)
            solution = lissa(times.in_turn(1), change, scale=scale, key=key, max_steps=settings.steps, **options)
        else:
            solution = (cg if self.solver == "cg" else lissa)(times, change, max_steps=settings.steps, **options)
        if solution.diverged:
            raise SolverError(
                f"{self.solver} diverged at step {solution.steps} with damping {damping:.3g}. Raise the damping, or "
                "use gauss_newton=True."
            )
        problem.diagnostics |= {"damping": damping, "residual": float(solution.residual)}
        problem.diagnostics |= {name: bool(getattr(solution, name)) for name in ("converged", "negative_curvature")}
        return step_along(problem, model, times.leaves(solution.value), 1 / len(problem.change.after))
