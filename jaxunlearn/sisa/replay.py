"""Exact unlearning from an ensemble."""

import dataclasses
from itertools import chain
from typing import ClassVar

import jax

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_choice
from jaxunlearn.core.guarantee import BITWISE, OTHER_ROUNDING
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.processes import failing_together, is_first
from jaxunlearn.core.scratch import is_trial
from jaxunlearn.sisa.ensemble import Ensemble, ensemble_of, lineage_of, require_unedited, stack_of, write
from jaxunlearn.sisa.layout import Names
from jaxunlearn.sisa.lineage import identity_of
from jaxunlearn.sisa.stages import Trainer
from jaxunlearn.sisa.verification import setup, verified
from jaxunlearn.training.placement import on_host


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """Retrain each shard that the request touches, once, from its last checkpoint that saw none of the rows.

    With the versions and devices of the fit, the result has the bits of a fresh `fit` on the data after the request.
    It uses the seed of the fit, and its mesh unless `ju.unlearn` is given one. `diagnostics` has the "shards", and the
    "stages" and "steps" that were trained.

    Attributes:
        commit: The result replaces the ensemble in its folder, and every checkpoint that saw the rows is erased. False
            is a trial, which leaves the folder as it is until `ju.sisa.commit(result.model)`.
    """

    commit: bool = True

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        require_choice("commit", self.commit, (True, False))

    def check(self, model: Model, change: Change) -> None:
        if not isinstance(model, Ensemble):
            raise UnsupportedError(f"Replay serves an ensemble from ju.sisa.fit. Use {model.alternatives(change)}.")

    def apply(self, model: Ensemble, change: Change, context: Context) -> Outcome:
        known = lineage_of(model)
        mesh = context.mesh or known.mesh
        require_unedited(model)
        roots, seen = [own[0] for own in known.names], known.layout.place(change.before)
        if others := _differing(known.names, seen.names(roots)):
            raise InputError(
                f"The ensemble was not trained on these rows with these ids and subjects: shards {listed(others)} "
                "differ. Pass the data of the fit, or of the last result."
            )
        placed = known.layout.place(change.after).pruned()
        names, commits = placed.names(roots), self.commit and not is_trial() and model.history.failure is None
        now = setup(mesh)
        with failing_together(mesh):
            if commits:
                known.require_current(identity_of(names))  # the same request again does no harm
        with failing_together(mesh):
            known = verified(model, seen, mesh, now)
            known = dataclasses.replace(known, members=known.members.vetted(change.before))

        shards, all_names = _differing(known.names, names), list(chain.from_iterable(names))
        checkpoints = known.checkpoints.branch(all_names, trial=not commits)
        trainer = Trainer(known.members, placed, mesh)
        with checkpoints.undone_on_failure(all_names if is_first(mesh) else ()):
            last, diagnostics = trainer.catch_up(shards, names, checkpoints, known.names, progress=context.progress)

        lineage = dataclasses.replace(
            known, layout=placed.layout, names=names, checkpoints=checkpoints, roster=placed.digests, mesh=mesh
        ).after(known, len(change.before), known.saved_in)
        before = jax.tree.map(on_host, model)
        members = [last.get(shard) or before.member(shard) for shard in range(model.shards)]
        ensemble = ensemble_of(lineage, model.forward.aggregate, placed.active, stack_of(members))
        mixed = known.made_with.get("mixed")
        diagnostics |= {"other_setup": mixed} if mixed else {}
        guarantee = OTHER_ROUNDING if mixed else BITWISE
        return Outcome(
            ensemble,
            guarantee=dataclasses.replace(guarantee, rests_on="trainer") if known.members.borrows else guarantee,
            status="ok",
            diagnostics=diagnostics,
            commit=write if commits else None,
        )


def _differing(first: Names, second: Names) -> list[int]:
    return [shard for shard, (a, b) in enumerate(zip(first, second, strict=True)) if a[-1] != b[-1]]
