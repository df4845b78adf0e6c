"""The audit's check of a model that claims the bits of a retrain: train it again."""

import dataclasses

import jax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SourceError
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.scratch import Watch, constants, initial_model, related
from jaxunlearn.core.verification import Verification
from jaxunlearn.training.comparison import OTHER_FUNCTION, same_function, same_weights
from jaxunlearn.training.recipe import Recipe
from jaxunlearn.training.retrain import Retrain, Training

_UNCHANGED = Verification(False, "The weights are still the original's, bit for bit.")


def by_retraining(
    original: Model,
    unlearned: Model,
    change: Change,
    training: Training,
    context: Context,
    *,
    vouched: bool,
    made_here: bool = True,
    only_originals: bool = False,
) -> Verification:
    """A repeat shows only that the trainer repeats itself. So it must also be one that cannot bring the rows back.

    Args:
        vouched: The trainer is the original's, by the auditor's word or the original's own record.
        made_here: The model is known to come from this process, so that other bits cannot be another machine's.
        only_originals: Not even a recipe that starts afresh will do, unless it is the original's.
    """
    try:
        found = _repeated(original, unlearned, change, training, context, vouched, made_here, only_originals)
    except SourceError:
        raise
    except Exception as error:  # from the user's code. Its message may name rows, which a report must not.
        found = Verification(None, f"Training could not be repeated: it failed with {type(error).__name__}.")
    return found if found.holds is not None else unchanged(original, unlearned, change) or found


def unchanged(original: Model, unlearned: Model, change: Change) -> Verification | None:
    """With no training at all, a network can still be seen not to have been retrained."""
    gone = change.before.weights is None or change.before.weights.sum() > change.after.weights.sum()
    trained = original.is_network and bool(jax.tree.leaves(original.params))
    stale = trained and gone and len(change.after) < len(change.before) and same_weights(original, unlearned)
    return _UNCHANGED if stale else None


def _repeated(
    original: Model,
    unlearned: Model,
    change: Change,
    training: Training,
    context: Context,
    vouched: bool,
    made_here: bool,
    only_originals: bool,
) -> Verification:
    afresh = training.recipe is not None and _starts_afresh(training.recipe, change.after)
    trusted = vouched or (afresh and not only_originals)
    # The controls come first, so that whatever a trainer leaves behind is from the run without the rows.
    with_rows, is_originals = None, False
    if training.recipe is None or not (trusted and made_here):
        with_rows = training.run(change.before, context)
        is_originals = same_weights(with_rows, original)
        if not (is_originals or (trusted and made_here)) and context.seed:
            is_originals = same_weights(training.run(change.before, dataclasses.replace(context, seed=0)), original)
    try:
        with (watch := Watch(original, change)).active():
            fresh = training.run(change.after, context)
        watch.require_retrained(fresh)
    except InputError:
        return Verification(None, "The trainer does not train new weights on just the rows that it is given.")

    if not same_weights(fresh, unlearned):
        # The default method's exact result is the short retrain of the original's recipe, or else the whole one.
        if training.recipe is not None and not training.recipe.is_shortened and original.may_pool:
            for recipe in (training.recipe.shortened(), training.recipe):
                other = Retrain(recipe).training(original)
                if same_weights(other.run(change.after, context), unlearned):
                    return _repeated(original, unlearned, change, other, context, vouched, made_here, only_originals)
        if not same_weights(fresh, training.run(change.after, context)):
            reason = "The trainer gives other weights at each call, even with one seed, so no retrain can be repeated."
        elif not (made_here or is_originals):
            reason = (
                "A retrain gives other weights, but here the trainer does not repeat the original either, so the "
                "cause may be another seed, device or version."
            )
        else:
            return Verification(False, "Training again on the data after the request gives other weights than these.")
        return Verification(None, reason, other_settings=True)
    # As `unlearn` does, since a user's loop does not know which columns are revoked.
    fresh = fresh.replace(history=fresh.history._replace(revoked=change.after.revoked))
    if not same_function(fresh, unlearned, change):
        return Verification(False, OTHER_FUNCTION)
    if with_rows is not None and same_weights(with_rows, fresh):
        return Verification(
            None,
            "The trainer gives the same weights with the rows as without them, so it may read them from elsewhere.",
        )
    if not (trusted or is_originals):
        return Verification(
            None,
            "The result's trainer repeats its weights, but not the original's from the data before the request, so it "
            "may be another one. If it is the one that trained the original, pass it as trainer=.",
            other_settings=True,
        )
    account = "Training again from scratch on the data after the request gave the model's weights, bit for bit."
    return Verification(True, account + ("" if afresh else beyond_sight(training.recipe is None)))


def beyond_sight(is_function: bool) -> str:
    """What a repeat cannot show, of a trainer function or of a recipe that starts from weights from elsewhere."""
    if is_function:
        return " It cannot show what your trainer function reads besides the rows that it is given."
    return " It does not cover the pretrained weights that training starts from."


def _starts_afresh(recipe: Recipe, data: Dataset) -> bool:
    first, second = (initial_model(recipe, jax.random.key(seed)) for seed in range(2))
    return not (related(first, second) or constants(first, data))
