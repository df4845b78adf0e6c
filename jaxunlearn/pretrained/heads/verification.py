"""The audit's check of a head that claims to be exact: embed the remaining rows again, and fit afresh."""

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.verification import NO_EFFECT, Verification
from jaxunlearn.curvature.convex.labels import Classes, Labels
from jaxunlearn.curvature.convex.optimality import verify_optimum
from jaxunlearn.curvature.convex.rows.device import in_float64
from jaxunlearn.pretrained.heads import rows as embedded
from jaxunlearn.pretrained.heads.functions import MOST_NOISE, ROUNDING, gap_between
from jaxunlearn.pretrained.heads.logistic import LogisticHead, by_class
from jaxunlearn.pretrained.heads.model import HeadModel
from jaxunlearn.training.comparison import OTHER_FUNCTION, same_bits, same_form, same_function

# Two solves of the ridge head, each within 1e-8 of the optimum, before they are rounded to float32.
_RIDGE_ERROR = 2e-8
_NOISE_MARGIN = 4
_COMPARED_ROWS = 32


def verify(original: HeadModel, unlearned: Model, change: Change, context: Context | None) -> Verification:
    if not isinstance(unlearned, HeadModel) or unlearned.head != original.head:
        return Verification(False, "The model's head has other settings than the original's.", other_settings=True)
    classes = Classes.of(change.after)
    if unlearned.labels != classes.labels or unlearned.counts not in (None, classes.counts):
        return Verification(False, "The model's classes, or its counts of them, are not those of the remaining rows.")
    fresh = embedded.export(embedded.embedded(change.after, original.encoder.embed(change.after)))
    earlier = _as_first_embedded(original, fresh)
    # Features may round differently from batch to batch. The original's own embeddings show by how much.
    if (drift := gap_between(earlier, fresh["embeddings"])) > _NOISE_MARGIN * MOST_NOISE:
        return Verification(None, f"The encoder's features are now {drift:.2g} of their size from those of the fit.")
    allowed = _NOISE_MARGIN * max(drift, getattr(original.encoder, "noise", ROUNDING))
    if not _same_encoder(original, unlearned, change, allowed):
        return Verification(False, "The model's encoder is not the original's.", other_settings=True)

    # Once they are seen to be the remaining rows' own, the model's embeddings serve: rounding would swamp one row.
    held = fresh | {"embeddings": earlier} if unlearned.cache is None else embedded.export(unlearned.cache.rows)
    if not (
        same_form(held, fresh) and all(np.array_equal(held[name], fresh[name]) for name in ("keys", "y", "weights"))
    ):
        return Verification(False, "The rows whose embeddings the model would save are not just the remaining ones.")
    if not (gap := gap_between(held["embeddings"], fresh["embeddings"])) <= allowed:
        return Verification(False, f"An embedding that the model would save is {gap:.2g} of its size from its row's.")
    rows = embedded.restore(held)
    if isinstance(original.head, LogisticHead):
        found = _logistic(original.head, original, unlearned, rows, classes.labels)
    else:
        found = _ridge(original, unlearned, rows, classes.labels)
    if (
        found.holds is False
        and unlearned.cache is None
        and (original.cache is None or (drift and len(change.replacement)))
    ):
        return Verification(None, "A mapped model has no embeddings, and new ones may round differently from its own.")
    if not found.holds:
        return found
    history = original.history._replace(revoked=change.after.revoked)
    expected = original.replace(params=unlearned.params, state=unlearned.state, labels=classes.labels, history=history)
    if not same_function(expected, unlearned, change):
        return Verification(False, OTHER_FUNCTION)
    return Verification(
        True,
        f"The {len(rows):,} remaining rows were embedded again, and what the model would save is of these alone. "
        f"{found.account} It does not cover what the encoder learnt in pretraining.",
    )


def _as_first_embedded(original: HeadModel, fresh: dict[str, np.ndarray]) -> np.ndarray:
    """The fresh embeddings, with the original's own in place of those of the rows that it has."""
    embeddings = fresh["embeddings"].copy()
    if original.cache is not None:
        first = embedded.export(original.cache.rows)
        places = first["keys"].searchsorted(fresh["keys"]).clip(max=len(first["keys"]) - 1)
        known = first["keys"][places] == fresh["keys"]
        embeddings[known] = first["embeddings"][places[known]]
    return embeddings


def _same_encoder(original: HeadModel, unlearned: HeadModel, change: Change, allowed: float) -> bool:
    """Another object, as after `ju.load`, is told by its features."""
    if unlearned.encoder is original.encoder:
        return True
    return unlearned.encoder.width == original.encoder.width and all(
        gap_between(*(each.encoder.embed(rows[:_COMPARED_ROWS]) for each in (original, unlearned))) <= allowed
        for rows in (change.forget, change.after)
        if len(rows)
    )


def _ridge(original: HeadModel, unlearned: HeadModel, rows: Dataset, labels: Labels) -> Verification:
    head, fitted = original.head, original.head.fit(rows, labels)
    solver = unlearned.cache and unlearned.cache.solver
    if solver is not None and not same_bits(head.export(solver), head.export(fitted.solver)):
        return Verification(False, "The sums that the model would save are not those of the remaining rows.")

    def is_fresh(model: HeadModel) -> bool:
        if not (same_bits(model.state, fitted.state) and same_form(model.params, fitted.params)):
            return False
        kernel = fitted.params["kernel"]
        # Values that all but agree can still round to neighbours in float32.
        beyond = np.abs(np.asarray(model.params["kernel"], np.float64) - kernel) - np.spacing(np.abs(kernel))
        return bool(np.linalg.norm(beyond.clip(min=0)) <= _RIDGE_ERROR * np.linalg.norm(kernel))

    if not is_fresh(unlearned):
        return Verification(False, "The head's weights are not those of a fresh fit on the remaining rows.")
    account = "The head's weights are those of a fresh fit on them, to the last digit of float32."
    return Verification(True, account + (NO_EFFECT if original.labels == labels and is_fresh(original) else ""))


@in_float64
def _logistic(
    head: LogisticHead, original: HeadModel, unlearned: HeadModel, rows: Dataset, labels: Labels
) -> Verification:
    width, count = original.encoder.width, len(labels)
    state = embedded.scales(rows)
    if not same_bits(unlearned.state, state):
        return Verification(False, "The head's centre and spread are not those of the remaining rows.")
    if not same_form(unlearned.params, {"kernel": np.zeros((width, count)), "bias": np.zeros(count)}):
        return Verification(False, "The head's weights do not have the shape of a fresh fit's.")

    def solved_for(model: HeadModel) -> np.ndarray:
        theta = by_class(model.params, model.state, state)
        return theta[1:] - theta[:1] if count == 2 else theta

    if count == 2 and by_class(unlearned.params, state, state).sum(axis=0).any():
        return Verification(False, "The head's two columns are not each other's opposites, as a fresh fit's are.")
    earlier = solved_for(original) if original.labels == labels else None
    return verify_optimum(head.objective(rows, labels, state), solved_for(unlearned), earlier, None)
