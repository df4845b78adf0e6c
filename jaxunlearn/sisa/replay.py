"""Exact unlearning from an ensemble."""

import dataclasses
import logging
from itertools import chain
from typing import Any, ClassVar

import jax
import numpy as np

from jaxunlearn.core.errors import InputError, UnsupportedError, listed
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change
from jaxunlearn.sisa.ensemble import Ensemble, Lineage
from jaxunlearn.sisa.fitting import lengths, setup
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
        model._require_unedited()
        roots = [own[0] for own in known.names]
        if others := _differing(known.names, known.layout.place(change.before).names(roots)):
            raise InputError(
                f"The ensemble was not trained on these rows with these ids and subjects: shards {listed(others)} "
                "differ. Pass the data of the fit, or of the last result."
            )
        known = _verified(known, change, setup(mesh))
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
            ancestors=frozenset({known.identity, *(known.ancestors or ())}),
            mesh=mesh,
        )
        before = jax.tree.map(on_host, model)
        members = [done.members.get(shard) or before.member(shard) for shard in range(model.shards)]
        ensemble = Ensemble._of(lineage, model._forward.aggregate, np.flatnonzero(placed.sizes.sum(axis=1)), members)
        diagnostics: dict[str, Any] = {"shards": shards, "stages": len(done.stages), "steps": done.steps}
        diagnostics |= {"damaged_checkpoints": done.damaged} if done.damaged else {}
        diagnostics |= {"other_setup": known.made_with["mixed"]} if "mixed" in known.made_with else {}
        return Outcome(ensemble, guarantee=BITWISE, status="ok", diagnostics=diagnostics)


def _differing(first: Names, second: Names) -> list[int]:
    return [shard for shard, (a, b) in enumerate(zip(first, second, strict=True)) if a[-1] != b[-1]]


def _verified(known: Lineage, change: Change, now: str) -> Lineage:
    """With the recipe checked against the fit's, as far as the setup allows."""
    members, made_with = known.members, known.made_with
    differs = any(made_with[name] != value for name, value in lengths(members.recipe).items())
    if members.pin is None:  # the recipe came through ju.load
        members = dataclasses.replace(members, pin=members.fingerprint(change.before))
        differs |= now == made_with["setup"] and members.pin != made_with["fingerprint"]
    if differs:
        raise InputError(
            "The recipe given to ju.load trains differently from the one that fitted this ensemble, or the rows have "
            "another dtype. Load it with the same network, optimiser, augmentation, epochs and batch size."
        )
    if now != made_with["setup"] and not made_with.get("mixed"):
        made_with = {**made_with, "mixed": f"fitted with {made_with['setup']}, and replayed with {now}"}
        log.warning(
            "The ensemble is %s. No weight has seen a forgotten row, but a fresh fit may round differently, and only "
            "the recipe's epochs and batch size can be compared.",
            made_with["mixed"],
        )
    return dataclasses.replace(known, members=members, made_with=made_with)
