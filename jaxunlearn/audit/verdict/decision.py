"""From the checks to a verdict, in plain words."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxunlearn.audit.reporting.figures import Check, Figure, Verdict
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles, Subset
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.classes import MOST_NAMED
from jaxunlearn.core.errors import listed

ADVISED_REFERENCES = 8
# As a share of the references' change. A retrain with the original's seed can move as little, so it is no failure.
_BARELY = 0.1
_MOST_CONTROLS_SHOWN = 5
_SUSPECT = 0.01

_SUMMARIES: dict[Verdict, str] = {
    "leak": "The model still shows what it was meant to forget.",
    "utility_lost": "The model no longer works as well as it should.",
    "over_forgotten": "The model was pushed past a retrain, which gives away what it forgot.",
    "inconclusive": "This audit cannot tell whether the model forgot.",
    "no_leak_detected": "No check surely tells the model from a retrain, and the same checks do catch the original.",
}
_FAILURES: tuple[Verdict, ...] = ("leak", "utility_lost", "over_forgotten")
_UNMOVED = {
    "output_change": "The model has at most masked {} at the output: the odds among the other classes are exactly the "
    "original's.",
    "feature_change": "Nothing under the output layer has changed: the features of {} are the original's.",
}
_REMEDIES: dict[Verdict, str] = {
    "leak": "Use an exact method: ju.Retrain now, or ju.sisa to make later requests cheap. No approximate method has "
    "passed this audit reliably on rows that a network memorised.",
    "utility_lost": "Use gentler settings, repair on the retain rows, or retrain, and audit again.",
    "over_forgotten": "Stop the method earlier, for instance by giving it validation rows, and audit again.",
}


class Words(NamedTuple):
    verdict: Verdict
    summary: str
    findings: list[str]
    covers: str
    advice: list[str]


class _Doubt(NamedTuple):
    finding: str
    advice: str


_TIED = _Doubt(
    "Most of the model's losses are exactly zero, so an attack on them is blind.",
    "For a classifier, audit its logits and labels. Otherwise compute the losses in float64.",
)


def decide(
    checks: Sequence[Check], roles: Roles, references: int, settings: Settings, near: str | None, *, tied: bool
) -> Words:
    covers = _covers(checks, roles, references)
    failed = [check for failure in _FAILURES for check in checks if check.failure == failure]
    if failed and (verdict := failed[0].failure):
        failed.sort(key=lambda check: (check.failure != verdict, check.p_value or 0))
        return Words(verdict, _SUMMARIES[verdict], list(map(_finding, failed)), covers, [_REMEDIES[verdict]])
    if doubts := _doubts(checks, roles, references, settings) + ([_TIED] if tied else []):
        findings, advice = (list(dict.fromkeys(texts)) for texts in zip(*doubts, strict=True))
        return Words("inconclusive", _SUMMARIES["inconclusive"], findings, covers, advice)
    controls = [max(_controls(own), key=_original_gap) for each, own in _judged(checks, roles) if each.required]
    findings, advice = list(map(_finding, controls[:_MOST_CONTROLS_SHOWN])), []
    if near:
        findings.append(near)
        advice.append("To tell whether that gap is chance, audit again with more references or more rows.")
    if roles.single.any() and not any(check.name == "u_lira" for check in checks):
        advice.append("For the strongest attack, U-LiRA, pass shadows=ju.audit.shadows(..., method=your method).")
    return Words("no_leak_detected", _SUMMARIES["no_leak_detected"], findings, covers, advice)


def _judged(checks: Sequence[Check], roles: Roles) -> list[tuple[Subset, list[Check]]]:
    """Each part of the request and each subset, with the checks that speak for it. Classes go only one by one."""
    parts = (
        Subset("rows", "the deleted rows", roles.single, required=True),
        Subset("changes", "the changed rows", ~roles.deleted, required=True),
    )
    found = [(each, [check for check in checks if check.part == each.part]) for each in parts if each.rows.any()]
    return found + [(each, [check for check in checks if check.subset == each.name]) for each in roles.subsets]


def _controls(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.detects_original and check.below_original]


def _is_suspect(check: Check) -> bool:
    stands_out = not check.below_original and (check.p_value or 1) < _SUSPECT and _excess(check.figure, 1) > 0
    return check.detects_original or stands_out


def _original_gap(check: Check) -> float:
    figure = check.figure
    return abs((figure.original or 0) - (figure.references or 0)) if check.name != "relearn_steps" else 0


def _doubts(checks: Sequence[Check], roles: Roles, references: int, settings: Settings) -> list[_Doubt]:
    more_references = f"Pass references=ju.audit.references(trainer, data, request, count={ADVISED_REFERENCES})."
    if not references:
        return [_Doubt("There are no references, so nothing says what an honest retrain would show.", more_references)]
    doubts = []
    for (part, name, mask, required, _), own in _judged(checks, roles):
        count, suspect = mask.sum(), any(map(_is_suspect, own))
        if required and count < FEWEST_ROWS:
            rows = f"rows of {name}" if part == "classes" else f"of {name}"
            finding = f"There are too few {rows} to test: {count}, where {FEWEST_ROWS} is the least."
            doubts.append(_Doubt(finding, "Audit several requests together; a few hundred rows give good power."))
        # Rows that need no control must still not look as they did in the original, if that looks like a leak.
        elif _controls(own) or not (required or suspect):
            continue
        elif part == "rows" and not own:
            doubts.append(_Doubt("There are too few holdout rows to attack with.", "Pass a thousand or more."))
        elif not own:
            doubts.append(_Doubt(f"It takes two references to judge {name}.", more_references))
        elif suspect:
            finding = f"On {name}, the model is not clearly different from a retrain, nor from the original."
            doubts.append(_Doubt(finding, "Audit with more forget rows, holdout rows or references."))
        else:
            finding = f"On {name}, no check tells even the original from a retrain, so passing them shows nothing."
            advice = (
                "The original may hold little of these rows. To test the method, audit more rows, or rows that the "
                "model has memorised, such as planted ones with wrong labels."
            )
            doubts.append(_Doubt(finding, more_references if references < ADVISED_REFERENCES else advice))
    return doubts + _other_doubts(checks, settings)


def _other_doubts(checks: Sequence[Check], settings: Settings) -> list[_Doubt]:
    """Figures that prove no failure, and yet are too far from the references' to pass."""
    doubts, figures = [], {check.name: check.figure for check in checks}
    accuracies = [figures[name] for name in ("holdout_accuracy", "balanced_accuracy") if name in figures]
    overdrawn = [_excess(figure, -1) > settings.max_drop for figure in accuracies]
    if loss := figures.get("holdout_loss"):
        budget = settings.max_loss_increase * abs(loss.references or 0)
        overdrawn.append(_excess(loss, 1) > budget)
        if _excess(loss, -1) > budget:
            finding = "The holdout loss is far below the references'. Beside overfitted ones, so is a blank model's."
            doubts.append(
                _Doubt(finding, "Audit a classifier by its logits and integer labels, so that accuracy counts.")
            )
    if not overdrawn or any(overdrawn):
        finding = "The holdout rows are too few to show that the model still works as well as a retrain."
        doubts.append(_Doubt(finding, "Pass more holdout rows of the classes that remain."))
    for check in checks:
        figure = check.figure
        if check.name == "feature_change" and (figure.unlearned or 0) < _BARELY * (figure.references or 0):
            finding = f"The features under the output layer have barely moved, so they may still hold {check.subset}."
            doubts.append(_Doubt(finding, "Use a method that changes the hidden layers too, or retrain."))
        if check.name == "class_recognition" and _excess(figure, 1) > MOST_NAMED:
            finding = (
                f"The model still predicts {check.subset} for some of its rows, though too few to rule out chance."
            )
            doubts.append(_Doubt(finding, "Go on until the class is no longer predicted, or retrain."))
    return doubts


def _excess(figure: Figure, sign: int) -> float:
    """How far the model is above (1) or below (−1) what the references range over."""
    return sign * ((figure.unlearned or 0) - (figure.references or 0)) - 2 * (figure.spread or 0)


def _finding(check: Check) -> str:
    if check.name in _UNMOVED:
        return _UNMOVED[check.name].format(check.subset)
    figure = check.figure
    unlearned, references, original = map(_number, (figure.unlearned, figure.references, figure.original))
    spread = "" if figure.spread is None else f" (give or take {figure.spread:.2g})"
    return (
        f"{check.title[0].upper()}{check.title[1:]} is {unlearned}, against {references}{spread} for the references "
        f"and {original} for the original."
    )


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def _covers(checks: Sequence[Check], roles: Roles, references: int) -> str:
    parts = {
        "rows": (roles.single, f"membership of {roles.single.sum():,} deleted rows"),
        "classes": (roles.in_class, f"what is left of the classes {listed(roles.classes)}"),
        "changes": (~roles.deleted, f"the outputs on {(~roles.deleted).sum():,} changed rows"),
        "utility": (roles.remaining, f"utility on {roles.remaining.sum():,} holdout rows"),
    }
    tested = [text for part, (rows, text) in parts.items() if rows.any() and any(each.part == part for each in checks)]
    opening = f"{len(checks)} checks against {references} references: {'; '.join(tested)}." if checks else "No checks."
    limits = [
        "An audit can find a leak but cannot prove that there is none.",
        "It speaks for each class and each kind of request as a group, not for each row, and not against someone who "
        "also holds the original.",
    ]
    if roles.in_class.any() and not any(check.name == "relearn_steps" for check in checks):
        limits.append("It did not test how quickly the classes can be relearnt.")
    return " ".join([opening, *limits])
