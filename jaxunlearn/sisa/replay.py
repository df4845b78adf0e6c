"""Exact unlearning from an ensemble."""

import dataclasses
import logging
from itertools import chain
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change
from jaxunlearn.sisa.ensemble import Ensemble, Lineage
from jaxunlearn.sisa.fitting import setup
from jaxunlearn.sisa.layout import Names
from jaxunlearn.sisa.stages import catch_up
from jaxunlearn.training.lanes import on_host

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Replay:
    """Retrain each shard that the request touches, once, from its last checkpoint that saw none of the rows.

    The result has the bits of a fresh `fit` on the data after the request. It uses the seed of the fit, and its mesh
    unless `ju.unlearn` is given one. `diagnostics` has the "shards", and the "stages" and "steps" that were trained.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def check(self, model: Model, change: Change) -> None:
        if not isinstance(model, Ensemble):
            raise UnsupportedError(f"Replay serves an ensemble from ju.sisa.fit. Use {model._alternatives(change)}.")

    def apply(self, model: Ensemble, change: Change, context: Context) -> Outcome:
        known, mesh = model._known, context.mesh or model._known.mesh
        known.require_current()
        roots = [own[0] for own in known.names]
        if others := _differing(known.names, known.layout.place(change.before).names(roots)):
            raise InputError(
                f"The ensemble was not trained on these rows with these ids and subjects: shards {listed(others)} "
                "differ. Pass the data of the fit, or of the last result."
            )
        diagnostics = _checked_setup(known, change, setup(mesh))
        placed = known.layout.place(change.after).pruned()
        names = placed.names(roots)
        shards, checkpoints = _differing(known.names, names), known.checkpoints.branch(chain.from_iterable(names))
        options: dict[str, Any] = {"expected": known.names, "mesh": mesh, "progress": context.progress}
        done = catch_up(known.members, placed, shards, names, checkpoints, **options)

        lineage = dataclasses.replace(
            known,
            layout=placed.layout,
            names=names,
            checkpoints=checkpoints,
            verified=True,
            ancestors=frozenset({known.identity, *(known.ancestors or ())}),
            mesh=mesh,
        )
        before = jax.tree.map(on_host, model)
        members = [done.members.get(shard) or before.member(shard) for shard in range(model.shards)]
        ensemble = Ensemble._of(lineage, model._forward.aggregate, np.flatnonzero(placed.sizes.sum(axis=1)), members)
        diagnostics |= {"shards": shards, "stages": len(done.stages), "steps": done.steps}
        diagnostics |= {"damaged_checkpoints": done.damaged} if done.damaged else {}
        return Outcome(ensemble, guarantee=Guarantee("exact", tolerance=0.0), status="ok", diagnostics=diagnostics)


def _differing(first: Names, second: Names) -> list[int]:
    return [shard for shard, (a, b) in enumerate(zip(first, second, strict=True)) if a[-1] != b[-1]]


def _checked_setup(known: Lineage, change: Change, now: str) -> dict[str, Any]:
    if now != known.made_with["setup"]:
        message = (
            f"The ensemble was fitted with {known.made_with['setup']} and is replayed with {now}. No weight has seen "
            "a forgotten row, but a fresh fit would round differently, and the recipe cannot be compared."
        )
        log.warning(message)
        return {"other_setup": message}
    if not known.verified and known.members.fingerprint(change.before) != known.made_with["fingerprint"]:
        raise InputError(
            "The recipe given to ju.load trains differently from the one that fitted this ensemble, or the rows have "
            "another dtype. Load it with the same network, optimiser, augmentation, epochs and batch size."
        )
    return {}
