"""Checking an exact guarantee directly, which settles the verdict for one row as well as for a thousand."""

import dataclasses
from typing import Any

import jax

from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, SourceError, UnlearningError, require_choice, require_count
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.method import Context
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.scratch import afresh, initial_model, trial
from jaxunlearn.core.unlearn import Result
from jaxunlearn.core.verification import Verification
from jaxunlearn.training.closures import Held
from jaxunlearn.training.retrain import Retrain, Trainer, Training
from jaxunlearn.training.verification import by_retraining, unchanged

_COVERS = (
    "The exact guarantee was checked directly, for every row of the request. That does not cover pretrained weights, "
    "outside preprocessing, earlier models, or someone who also holds the original."
)
_HOLDS_ROWS = (
    "A retrain gives the model's weights, but the recipe's own code holds inputs of the forgotten rows, as an "
    "augmentation that mixes in rows of the old data does. Build the recipe from the remaining rows, and retrain."
)
_HOLDS_ARRAYS = " It cannot show where the arrays that the recipe's own code holds came from."


@dataclasses.dataclass(frozen=True)
class Verifier:
    """The arguments of `evaluate` that say whether to verify, and how the model should have been trained."""

    verify: bool = True
    trainer: Trainer | None = None
    trainer_seed: int | None = None

    def __post_init__(self) -> None:
        require_choice("verify", self.verify, (True, False))
        if self.trainer is not None:
            Retrain(self.trainer)  # raises if it is none
        if self.trainer_seed is not None:
            require_count("trainer_seed", self.trainer_seed, least=0)

    def __call__(self, original: Model, unlearned: Result | Model, change: Change, *, damaged: bool) -> Verification:
        """`damaged` says that the model has lost utility, which a retrain with the original's recipe would not."""
        model = unlearned.model if isinstance(unlearned, Result) else unlearned
        # The claim decides only whether to look. Its tolerance is the result's own word, and counts for nothing.
        if not any(each.guarantee and each.guarantee.kind == "exact" for each in (unlearned, model)):
            return Verification(None, "The model claims no exact guarantee, so there is none to check.")
        if not self.verify:
            return Verification(None, "The exact guarantee was not checked, since the audit ran with verify=False.")
        if change.after.partial:
            return Verification(
                None, "Checking an exact guarantee takes all the training rows, but the data is partial."
            )
        with trial(), afresh():
            found = _by_family(original, model, change, unlearned.context if isinstance(unlearned, Result) else None)
            if found is not None and (found.holds or not _may_be_retrain(original, unlearned, found)):
                return found
            again = self._repeated(original, unlearned, model, change, damaged)
        if found is None or again.holds is not None:
            return again
        return Verification(None, f"{found.account} {again.account}") if again.other_settings else found

    def _repeated(
        self, original: Model, unlearned: Result | Model, model: Model, change: Change, damaged: bool
    ) -> Verification:
        own, context = _training_of(unlearned, original), getattr(unlearned, "context", None)
        made_here = context is not None
        if self.trainer_seed is not None:
            context = dataclasses.replace(context or Context(), seed=self.trainer_seed)
        if context is None or (own is None and self.trainer is None):
            keywords = {"trainer=": own or self.trainer, "trainer_seed=": context}
            lacking = " and ".join(name for name, value in keywords.items() if value is None)
            reason = f"A retrain is checked by training again. For that, pass {lacking} to the audit."
            return unchanged(original, model, change) or Verification(None, reason, other_settings=True)

        def again(training: Training, *, vouched: bool) -> Verification:
            held = _held_by(training, change)
            options = {"vouched": vouched, "made_here": made_here, "only_originals": damaged or held.anything}
            found = by_retraining(original, model, change, training, context, **options)
            if found.holds and held.has_deleted_rows(change):
                return Verification(None, _HOLDS_ROWS)
            if found.holds and held.anything and training.recipe is not None:
                found = found._replace(account=found.account + _HOLDS_ARRAYS)
            return found._replace(rests_on_trainer=held.anything)

        if self.trainer is not None:
            given = Retrain(self.trainer).training(original)
            found = again(given, vouched=True)
            if (
                found.holds
                or own is None
                or getattr(getattr(unlearned, "method", None), "trainer", None) is self.trainer
            ):
                return found
        assert own is not None
        return again(own, vouched=False)


def _held_by(training: Training, change: Change) -> Held:
    if (recipe := training.recipe) is None:
        return Held(opaque=True)
    try:
        return Held.by(recipe, initial_model(recipe, jax.random.key(0)), change.after)
    except SourceError:
        raise
    except Exception:  # from the user's code. The repeat will meet it too, and report it.
        return Held(opaque=True)


def _by_family(original: Model, model: Model, change: Change, context: Context | None) -> Verification | None:
    try:
        found = original.verify(model, change, context)
    except SourceError:
        raise
    except UnlearningError as error:  # its message may name rows, which a report must not
        return Verification(None, f"The exact guarantee could not be checked: that failed with {type(error).__name__}.")
    if found is not None and not isinstance(found, Verification):
        raise InputError(f"{type(original).__name__}.verify must return a ju.Verification or None, not {found!r:.60}.")
    return found if found is None or found.holds is None else found._replace(holds=bool(found.holds))


def _training_of(unlearned: Result | Model, original: Model) -> Training | None:
    """How one of our own retraining methods trains. To run any other method again would be to take its word."""
    method = getattr(unlearned, "method", None)
    ours = type(method).__module__.startswith("jaxunlearn.")
    return method.training(original) if ours and method is not None and hasattr(method, "training") else None


def _may_be_retrain(original: Model, unlearned: Result | Model, found: Verification) -> bool:
    """A retrain with another seed or penalty is not the original's, and yet it is no leak."""
    if isinstance(unlearned, Result):
        return _training_of(unlearned, original) is not None
    claim = unlearned.guarantee
    return found.other_settings and claim is not None and (claim.rests_on is not None or not claim.tolerance)


def settled(report: Report, found: Verification) -> Report:
    """The report, with the verdict that a direct check calls for, whatever the attacks say."""
    fields: dict[str, Any] = {"verified": found.holds, "verification": found.account}
    if found.holds is None:
        fields["not_computed"] = report.not_computed | {"verified": found.account}
    elif found.holds:
        fields |= _verified(report, found)
    else:
        fields |= {
            "verdict": "leak",
            "summary": "The model claims to be exact, but a direct check shows that it is not.",
            "findings": [found.account, *(report.findings if report.verdict == "leak" else ())],
            "covers": _COVERS,
            "advice": [
                "Go back to the original, and unlearn again with its default exact method or with ju.Retrain.",
                "If the model has served other requests too, audit it with ju.Request.combine of them all.",
            ],
        }
    return dataclasses.replace(report, **fields)


def _verified(report: Report, found: Verification) -> dict[str, Any]:
    summary, advice = "It was verified directly that this is the model that training on the remaining data gives.", []
    if copies := report.request["remaining_copies"]:
        summary += f" But that data still holds exact copies of forgotten rows ({copies:,}), and the model knows those."
        advice = ['Forget the copies too. result.diagnostics["duplicates"] has their ids.']
    notes = list(report.notes)
    if failed := sum(check.failure is not None for check in report.checks):
        notes.append(
            f"{failed:,} of the statistical checks failed, as they sometimes do for an honest retrain, or when the "
            "references are trained in another way. The direct check overrules them."
        )
    words = {"summary": summary, "findings": [found.account], "covers": _COVERS, "advice": advice, "notes": notes}
    guarantee = report.guarantee
    if found.rests_on_trainer:  # whether or not the result admits it
        guarantee = dataclasses.replace(guarantee or BITWISE, rests_on="trainer")
    return {"verdict": "no_leak_detected", "guarantee": guarantee, **words}
