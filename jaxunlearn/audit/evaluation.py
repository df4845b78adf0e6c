"""The audit of a model."""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from jaxunlearn.audit.assembly import assemble
from jaxunlearn.audit.reference_models.references import References, reference_scores
from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reporting import provenance
from jaxunlearn.audit.reporting.figures import Provenance
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.scoring.rows import Roles, identity, require_auditable, scored_rows
from jaxunlearn.audit.scoring.scores import Scores, require_alike, without_copy
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.comeback import Relearner
from jaxunlearn.audit.verdict.distances import weight_distance
from jaxunlearn.audit.verdict.exact import Verifier, settled
from jaxunlearn.audit.verdict.internals import Inspector
from jaxunlearn.audit.verdict.recovery import recovered
from jaxunlearn.core.data.dataset import Dataset, require_dataset
from jaxunlearn.core.data.request import Change, Request
from jaxunlearn.core.errors import InputError, RequestError, SourceError, require_number
from jaxunlearn.core.families import FAMILIES
from jaxunlearn.core.models.model import Model, require_model
from jaxunlearn.core.recovery import Trial
from jaxunlearn.core.resolving import resolve_for
from jaxunlearn.core.unlearn import Result
from jaxunlearn.training.retrain import Trainer


def evaluate(
    original: Model,
    unlearned: Result | Model,
    data: Dataset,
    request: Request,
    *,
    holdout: Dataset,
    references: Iterable[Any] | None = None,
    shadows: Shadows | None = None,
    reruns: Iterable[Result | Model] = (),
    retrain_seconds: float | None = None,
    max_drop: float = 0.02,
    max_loss_increase: float = 0.1,
    alpha: float = 0.05,
    internals: bool = True,
    name_rows: bool = False,
    pictures: bool = False,
    seed: int = 0,
    verify: bool = True,
    trainer: Trainer | None = None,
    trainer_seed: int | None = None,
    request_id: str | None = None,
    requested_at: date | str | None = None,
    rewordings: Dataset | None = None,
    relearn_steps: int = 8,
) -> Report:
    """Did the model forget? Compare it with honest retrains, and check that the same tests catch the original.

    An exact guarantee is checked directly, which settles the verdict for any number of rows and needs no references.
    A language model is judged on each text, by attempts to recover it; one reference is enough for those.

    Args:
        original: The model before the request.
        unlearned: A `Result`, or a `Model` unlearned by any means.
        data: The training rows before the request.
        holdout: Rows that no model was trained or tuned on.
        references: Models retrained on the data after the request, as from `references`. Eight are advised. With
            none, the verdict of a model that is not verified is at best "inconclusive".
        shadows: From `shadows`, for the test of each person, online LiRA, U-LiRA and the bound on ε.
        reruns: The same method's results for other seeds, for the NeurIPS 2023 score.
        retrain_seconds: The time of a retrain, for the report; by default what `references` measured.
        max_drop: The holdout accuracy, as a fraction, that a classifier may have below the references'.
        max_loss_increase: For any other model, the share by which its holdout loss may exceed theirs.
        alpha: The chance, over all checks together, of failing an honest retrain.
        internals: For a network, see whether the rows come back when it trains on retain rows; and for forgotten
            classes, also relearn, probe and invert. This trains up to six models briefly, once and then for each of up
            to four groups of classes.
        name_rows: List the most exposed forget rows and each person tested, and call classes by their labels. The
            report then holds ids, subjects and labels.
        pictures: Keep what inversion recovers of forgotten classes. The report then shows what the original knew.
        seed: For the internals and the starting kit's attack.
        verify: Check an exact guarantee directly. That may take as long as the request did, or a few retrains.
        trainer: The `Recipe`, or function `(data, seed) -> Model`, that trained the original. A model that claims the
            bits of a retrain is checked against it. The result of `ju.Retrain` brings its own.
        trainer_seed: The seed of that retrain; by default the one that `unlearn` was given.
        request_id: Your own reference, for the report's record. Put no name in it.
        requested_at: When the request reached you, likewise: a day, or a time with its zone.
        rewordings: For a language model, the secrets after other prompts, from `ju.lm.dataset(..., prompts=...)`.
        relearn_steps: For a language model, the steps of each relearning run.
    """
    asked = provenance.begun(request_id, requested_at)
    settings = Settings(max_drop, max_loss_increase, alpha, internals, name_rows, pictures, seed, relearn_steps)
    verifier = Verifier(verify, trainer, trainer_seed)
    auditor = Auditor(original, data, request, holdout, references, settings, verifier, rewordings)
    return auditor.report(unlearned, shadows=shadows, reruns=reruns, retrain_seconds=retrain_seconds, asked=asked)


class Auditor:
    """`evaluate` for several methods, which scores the original and the references only once."""

    def __init__(
        self,
        original: Model,
        data: Dataset,
        request: Request,
        holdout: Dataset,
        references: Any,
        settings: Settings,
        verifier: Verifier | None = None,
        rewordings: Dataset | None = None,
    ) -> None:
        require_model(original, "original", "See ju.Model.from_nnx.")
        self._recovery = FAMILIES[original.kind]().recovery if original.kind in FAMILIES else None
        if rewordings is not None:
            require_dataset("rewordings", rewordings)
            if self._recovery is None:
                raise InputError(f"rewordings serve a model from ju.lm.load, not a {type(original).__name__}.")
        self._rewordings, self._recoveries = rewordings, dict[tuple[Model, ...], Any]()
        self._settings, self._original, self._verifier = settings, original, verifier or Verifier()
        # Weak, so that each method's scores go with its report.
        self._kit_accuracies = WeakKeyDictionary[Scores, float]()
        self._change = _change(original, data, request)
        self._traced = partial(provenance.traced, original, request, self._change, named=settings.name_rows)
        self._rows = scored_rows(self._change, request, holdout)
        self._retrain_seconds = references.seconds if isinstance(references, References) else None
        self._references = self._checked(references)
        self._known = [Scores.of(original, self._rows)] + [
            each if isinstance(each, Scores) else reference_scores(each, self._rows, self._change.after, number)
            for number, each in enumerate(self._references)
        ]
        classes = self._known[0].classes
        self._roles = Roles.of(self._change, request, self._rows, classifies=classes is not None)
        self._roles = self._roles if settings.name_rows else self._roles.unlabelled(classes)
        models, before = [each for each in self._references if isinstance(each, Model)], self._change.before
        self._inspect = Inspector(original, models, before, self._rows.holdout, self._roles, settings)
        self._relearn = Relearner(original, models, self._change.retain, self._rows, self._roles, settings)

    def report(
        self,
        unlearned: Result | Model,
        *,
        shadows: Shadows | None = None,
        reruns: Iterable[Result | Model] = (),
        retrain_seconds: float | None = None,
        asked: Provenance | None = None,
    ) -> Report:
        model = self._model("unlearned", unlearned)
        if retrain_seconds is not None:
            require_number("retrain_seconds", retrain_seconds)
        if shadows is not None and not (isinstance(shadows, Shadows) and shadows.identity == identity(self._rows)):
            raise InputError(
                f"shadows must come from ju.audit.shadows with this same data, request and holdout{self._order}."
            )
        if not isinstance(reruns, Iterable):
            raise InputError(f"reruns must be a list of Results or Models, not {type(reruns).__name__}.")
        scores = Scores.of(model, self._rows)
        others = [Scores.of(self._model("Each of reruns", each), self._rows).without_outputs() for each in reruns]
        require_alike([scores, *self._known, *others])
        kept, notes = without_copy(scores, self._known[1:])
        models = [self._references[at] for at in kept if isinstance(self._references[at], Model)]
        about: dict[str, Any] = {"guarantee": model.guarantee}
        if isinstance(unlearned, Result):
            about |= {"method": type(unlearned.method).__name__, "status": unlearned.status}
            about |= {"unlearn_seconds": unlearned.seconds}
            if unlearned.diagnostics.get("edits_output_layer"):
                notes.append(
                    "The method edited the output layer directly, which hides a class more than it removes it."
                )
        report = assemble(
            [scores, self._known[0], *(self._known[1 + at] for at in kept)],
            self._roles,
            self._settings,
            inside=self._inspect(model),
            weights=weight_distance([model, self._original, *models]) if models else "Only scores were kept.",
            shadows=shadows,
            relearned=self._relearn(model),
            reruns=others,
            notes=notes,
            kit_accuracies=self._kit_accuracies,
            provenance=self._traced(unlearned, asked or provenance.begun()),
            retrain_seconds=retrain_seconds or self._retrain_seconds,
            **about,
        )
        damaged = any(check.failure == "utility_lost" for check in report.checks)
        found = self._verifier(self._original, unlearned, self._change, damaged=damaged)
        if found.holds is None:
            require_auditable(self._change, found.account)
            if self._recovery is not None:
                report = recovered(report, self._trials(model, scores, tuple(models)), self._settings)
        return settled(report, found)

    def _trials(self, model: Model, scores: Scores, references: tuple[Model, ...]) -> Sequence[Trial] | str:
        if not references:
            return "It needs a model that never saw the texts, passed whole in references."
        if len(self._change.replacement) or self._change.columns:
            return "It needs a request that only deletes texts."
        if not all(group.finite.all() for group in scores.groups):
            return "The model's outputs are not finite."
        if references not in self._recoveries and self._recovery is not None:
            steps = self._settings.relearn_steps * self._settings.internals
            texts = self._change, self._rows.holdout, self._rewordings
            self._recoveries[references] = self._recovery(
                self._original, references, *texts, steps, self._settings.seed
            )
        return self._recoveries[references](model)

    def _model(self, name: str, unlearned: Result | Model) -> Model:
        model = unlearned.model if isinstance(unlearned, Result) else unlearned
        if not isinstance(model, Model):
            raise InputError(
                f"{name} must be a Result or a Model, not {type(model).__name__}. See evaluate_scores too."
            )
        if any(model is reference for reference in self._references):
            raise InputError(
                f"{name} is itself one of the references, and would be compared with itself. Train another."
            )
        if _is_of_other_rows(unlearned, self._change.after):
            raise InputError(
                f"{name} is the result of another request, or of other data. To audit several requests at once, pass "
                "the data before the first and ju.Request.combine of them all."
            )
        return model

    @property
    def _order(self) -> str:
        """References and shadows are trained without the original, and so cannot go by its names."""
        return ", with the columns in the original's order" if self._change.before.schema.x else ""

    def _checked(self, references: Iterable[Any] | None) -> Sequence[Any]:
        if references is not None and not isinstance(references, Iterable):
            raise InputError(f"references must be a sequence of Models, not {type(references).__name__}.")
        items = [each.model if isinstance(each, Result) else each for each in references or ()]
        after = self._change.after
        for number, each in enumerate(items):
            if not isinstance(each, Model | Scores):
                raise InputError(f"Reference {number} must be a Model, not {type(each).__name__}.")
            if each is self._original or any(each is other for other in items[:number]):
                raise InputError(
                    f"Reference {number} is the original or an earlier reference. Each needs its own training."
                )
            if isinstance(each, Scores) and each.rows != identity(self._rows):
                raise InputError(
                    f"Reference {number} was scored on other rows. Use the same data, request and holdout{self._order}."
                )
            trained_on = each.history.trained_on if isinstance(each, Model) else None
            if not after.partial and trained_on not in (None, after.fingerprint):
                raise InputError(
                    f"Reference {number} was not trained on the data after this request{self._order}. "
                    "See ju.audit.references."
                )
        return items


def _is_of_other_rows(unlearned: Result | Model, after: Dataset) -> bool:
    """If so, it would fail for a reason that is no leak. A model that admits to more rows than its data may be one."""
    if after.partial:
        return False
    if isinstance(unlearned, Result):
        agrees = unlearned.data.partial or unlearned.model.history.trained_on == after.fingerprint
        return not agrees and unlearned.data.fingerprint != after.fingerprint
    claim, rows = unlearned.guarantee, unlearned.history.trained_on
    return claim is not None and claim.kind == "exact" and rows is not None and rows.rows < len(after)


def _change(original: Model, data: Dataset, request: Request) -> Change:
    try:
        return resolve_for(original, data, request)
    except (RequestError, SourceError):
        raise
    except InputError as error:
        raise InputError(f"An audit takes the original model and its data from before the request. {error}") from error
