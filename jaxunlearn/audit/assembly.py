"""From every model's scores to a report."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np

from jaxunlearn.audit.attacks.forgetting import forgetting_score
from jaxunlearn.audit.attacks.starting_kit import loss_attack
from jaxunlearn.audit.reference_models.shadows import Shadows
from jaxunlearn.audit.reporting.figures import Figure
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles
from jaxunlearn.audit.scoring.scores import Scores, stacked
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict import distances, membership as attacks, utility
from jaxunlearn.audit.verdict.certificate import certificate_rules, epsilon
from jaxunlearn.audit.verdict.checks import REFERENCES, UNLEARNED
from jaxunlearn.audit.verdict.comeback import Relearned
from jaxunlearn.audit.verdict.internals import Inside
from jaxunlearn.audit.verdict.judgement import judge
from jaxunlearn.audit.verdict.people import tested
from jaxunlearn.core.errors import InputError

_FEWEST_RUNS = 3


def assemble(
    models: Sequence[Scores],
    roles: Roles,
    settings: Settings,
    *,
    inside: Inside,
    weights: Figure | str,
    kit_accuracies: MutableMapping[Scores, float],
    shadows: Shadows | None = None,
    relearned: Relearned | str = "It needs the models themselves.",
    reruns: Sequence[Scores] = (),
    notes: Sequence[str] = (),
    **about: Any,
) -> Report:
    """
    Args:
        models: The unlearned model, the original, and then the references.
        weights: The weight distance, or why there is none.
        kit_accuracies: The starting kit's figures from earlier reports on these rows, which this one adds to.
        about: The report's method, status, guarantee and times.
    """
    references, absent = len(models[REFERENCES]), dict(inside.not_computed)
    _require_finite(models)

    attacked: dict[str, attacks.Attacked] = {}
    if reason := _why_no_attack(models[UNLEARNED], roles):
        absent["attacks"] = reason
    else:
        attacked = attacks.attacked(models, roles, shadows)
        absent |= _absent_attacks(attacked, roles)

    found = distances.distances(models, roles) if references else {}
    if not references:
        absent["distances"] = "There are no references."
    elif isinstance(weights, str):
        absent["weights"] = weights
    else:
        found["weights"] = weights
    if references == 1:
        absent["spread"] = "The spread between honest retrains needs two references."
    absent |= {name: _why_not_finite(name) for name, figure in found.items() if figure.unlearned is None}

    forgetting = _forgetting(models, reruns, roles)
    if isinstance(forgetting, str):
        absent["forgetting"] = forgetting
    exposed = attacks.most_exposed(models, roles) if references > 1 and roles.attacked.any() else []
    if exposed and not settings.name_rows:
        exposed, absent["exposed"] = [], "They would put erased ids in the report. Ask for them with name_rows."
    people, bound = None, None
    if shadows is not None and references > 1:
        people = tested(models, roles, shadows, settings)
        bound = epsilon(models, shadows, about.get("guarantee"), settings)
        inside = inside._replace(rules=inside.rules + certificate_rules(bound))
    else:
        absent |= dict.fromkeys(("people", "epsilon"), "It needs shadow models and two or more references.")
    if isinstance(relearned, str):
        absent["relearning"] = relearned
    else:
        inside = inside._replace(evidence=inside.evidence + relearned.evidence)
    words, checks, share = judge(models, roles, settings, attacked, inside, people)
    if isinstance(share, str):
        absent["signal_left"] = share
    accuracies = {} if roles.labels is None else utility.class_accuracies(models, roles.labels.holdout)
    counts = {name: len(group.losses) for name, group in models[UNLEARNED].groups._asdict().items()}
    about = {**dict.fromkeys(("method", "status", "guarantee", "unlearn_seconds", "retrain_seconds")), **about}
    kit_accuracy = _kit_accuracy(models, attacked["loss"], settings.seed, kit_accuracies) if attacked else None
    return Report(
        **words._asdict(),
        **about,
        notes=[*notes, *_notes(models, roles, attacked)],
        request=roles.request,
        counts=counts | {"references": references, "shadows": 0 if shadows is None else len(shadows.members)},
        signal_left=None if isinstance(share, str) else share,
        checks=checks,
        utility=utility.utility_figures(models, roles),
        class_accuracy={label: Figure.of(values) for label, values in accuracies.items()},
        attacks={name: attack.record() for name, attack in attacked.items()},
        loss_attack_accuracy=kit_accuracy,
        exposed=exposed,
        people=people.people if people else None,
        each_row=people.each_row if people else None,
        epsilon=bound,
        relearning=None if isinstance(relearned, str) else relearned.figures,
        distances=found,
        internals=inside.figures,
        forgetting=None if isinstance(forgetting, str) else forgetting,
        histogram=utility.histogram(models, roles),
        pictures=inside.pictures,
        not_computed=absent,
        stand_ins=roles.stand_ins,
    )


def _require_finite(models: Sequence[Scores]) -> None:
    for number, model in enumerate(models[1:]):
        if not all(group.finite.all() for group in model.groups):
            name = f"Reference {number - 1}" if number else "The original model"
            raise InputError(f"{name} has outputs or losses that are NaN or infinite, so it is no yardstick.")


def _why_no_attack(unlearned: Scores, roles: Roles) -> str | None:
    if not any(group.finite.any() for group in unlearned.groups):
        return "The model's outputs are not finite."
    if not roles.attacked.any():
        return "Corrected rows and revoked columns leave their rows in training, so distances judge them."
    if min(forget := roles.attacked.sum(), holdout := roles.compared.sum()) < FEWEST_ROWS:
        return f"It needs {FEWEST_ROWS} forget rows and as many like holdout rows; there are {forget} and {holdout}."
    return None


def _absent_attacks(attacked: dict[str, attacks.Attacked], roles: Roles) -> dict[str, str]:
    reasons = dict.fromkeys(("lira_offline", "lira_two_sided", "rmia"), "It needs two or more references.")
    reasons |= {"lira_online": "It needs shadow models.", "u_lira": "It needs shadow models that were unlearned too."}
    if roles.labels is None:
        reasons |= dict.fromkeys(("confidence", "entropy", "rmia"), "It needs a classifier's logits.")
    return {name: reason for name, reason in reasons.items() if name not in attacked}


def _why_not_finite(name: str) -> str:
    if name == "weights":
        return "The weights are not finite, or differ in shape from the references'."
    return "It is infinite: the model rules out a class that the references allow."


def _kit_accuracy(
    models: Sequence[Scores], attack: attacks.Attacked, seed: int, known: MutableMapping[Scores, float]
) -> Figure:
    """Of the references, only the first is attacked: each takes ten fits."""
    for model, forget, holdout in zip(models[:3], attack.forget, attack.holdout, strict=False):
        if model not in known:
            known[model] = loss_attack(-forget, -holdout, seed=seed).accuracy
    return Figure.of([known[model] for model in models[:3]])


def _forgetting(models: Sequence[Scores], reruns: Sequence[Scores], roles: Roles) -> dict[str, Any] | str:
    runs, references = [models[UNLEARNED], *reruns], models[REFERENCES]
    # The ceiling takes as many references again, and a score means little without it.
    count = min(len(runs), len(references) // 2)
    if count < _FEWEST_RUNS or not roles.deleted.any():
        return f"It needs a deletion, {_FEWEST_RUNS} or more runs of the method, and twice as many references."
    sides = runs[:count], references[: 2 * count]
    accuracies: dict[str, Any] = {}
    if roles.labels is not None and len(roles.labels.retain) and roles.remaining.any():
        for group, rows in (("retain", slice(None)), ("holdout", roles.remaining)):
            means = (float(stacked(side[:count], group, "correct")[:, rows].mean()) for side in sides)
            accuracies[f"{group}_accuracy"] = tuple(means)
    score = forgetting_score(*(stacked(side, "forget", "signal")[:, roles.deleted] for side in sides), **accuracies)
    return {name: getattr(score, name) for name in ("quality", "score", "ceiling", "models")}


def _notes(models: Sequence[Scores], roles: Roles, attacked: dict[str, attacks.Attacked]) -> list[str]:
    notes = []
    if broken := sum(int(np.sum(~group.finite)) for group in models[UNLEARNED].groups):
        notes.append(f"The model's outputs are not finite on {broken:,} rows, which count as wrong.")
    if copies := roles.request["remaining_copies"]:
        notes.append(f"{copies:,} exact copies of forgotten rows stay in the data, so the references know them too.")
    if roles.stand_ins and (roles.request["classes"] or roles.classes or roles.rare):
        notes.append("A class goes by its place among the original's outputs, from #0. For labels, pass name_rows.")
    if attacked and not models[REFERENCES]:
        auc = attacked["loss"].record().unlearned.auc
        if not auc.low <= 0.5 <= auc.high:
            sign = "a leak" if auc.value > 0.5 else "over-forgetting"
            notes.append(
                f"The loss attack has an AUC of {auc.value:.3f}. If the forget rows were drawn like the holdout rows, "
                f"that is {sign}; references would tell."
            )
    return notes
