"""From the checks to a verdict, in plain words."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from jaxunlearn.audit.reporting.figures import Check, Figure, Share, Verdict
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles, Subset
from jaxunlearn.audit.scoring.stand_ins import shown
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import Evidence, near_miss
from jaxunlearn.audit.verdict.classes import MOST_NAMED
from jaxunlearn.audit.verdict.people import Tested
from jaxunlearn.audit.verdict.settling import ADVISED_REFERENCES, what_would_settle
from jaxunlearn.audit.verdict.shares import deciding, most_left, overshoots, rules_out
from jaxunlearn.core.errors import listed

# As a share of the references' change. A retrain with the original's seed can move as little, so it is no failure.
_BARELY = 0.1
_MOST_CONTROLS_SHOWN = 5
_SUSPECT = 0.01

_Test = TypeVar("_Test", Check, Evidence)

SUMMARIES: dict[Verdict, str] = {
    "leak": "The model still shows what it was meant to forget.",
    "utility_lost": "The model no longer works as well as it should.",
    "over_forgotten": "The model was pushed past a retrain, which gives away what it forgot.",
    "inconclusive": "This audit cannot tell whether the model forgot.",
    "no_leak_detected": "No check surely tells the model from a retrain, and most of the original's signal is gone.",
}
FAILURES: tuple[Verdict, ...] = ("leak", "utility_lost", "over_forgotten")
_UNMOVED = {
    "output_change": "The model has at most masked {} at the output: the odds among the other classes are exactly the "
    "original's.",
    "feature_change": "Nothing under the output layer has changed: the features of {} are the original's.",
}
_ALONE = " To test each person alone, pass references and shadows=ju.audit.shadows(..., count=16)."
_REMEDIES: dict[Verdict, str] = {
    "leak": "Train from fresh weights: ju.deep.Restart or ju.Retrain now, or ju.sisa to make later requests cheap. No "
    "edit of the old weights has passed this audit reliably on rows that a network memorised.",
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
    checks: Sequence[Check],
    evidence: Sequence[Evidence],
    roles: Roles,
    references: int,
    settings: Settings,
    people: Tested | None,
    *,
    tied: bool,
) -> Words:
    covers, share = _covers(checks, roles, references), signal_left(checks, roles)
    left = [] if isinstance(share, str) else [_share_finding(share)]
    left += [people.finding()] if people else []
    failed = [check for failure in FAILURES for check in checks if check.failure == failure]
    if failed and (verdict := failed[0].failure):
        failed.sort(key=lambda check: (check.failure != verdict, check.p_value or 0))
        findings = list(map(_finding, failed)) + (left if verdict == "leak" else [])
        return Words(verdict, SUMMARIES[verdict], findings, covers, [_REMEDIES[verdict]])
    if doubts := _doubts(checks, evidence, roles, references, settings, people) + ([_TIED] if tied else []):
        findings, advice = (list(dict.fromkeys(texts)) for texts in zip(*doubts, strict=True))
        return Words("inconclusive", SUMMARIES["inconclusive"], findings, covers, advice)
    caught = [_catching(own) for each, own in parts(checks, roles) if each.required]
    controls = [max(own, key=_original_gap) for own in caught if own]
    findings, advice = [*map(_finding, controls[:_MOST_CONTROLS_SHOWN]), *left], []
    if near := near_miss(evidence, settings.alpha):
        findings.append(near)
        advice.append("To tell whether that gap is chance, audit again with more references or more rows.")
    if roles.single.any() and not any(check.name == "u_lira" for check in checks):
        advice.append("For the strongest attack, U-LiRA, pass shadows=ju.audit.shadows(..., method=your method).")
    return Words("no_leak_detected", SUMMARIES["no_leak_detected"], findings, covers, advice)


def signal_left(checks: Sequence[Check], roles: Roles) -> Share | str:
    """The share that the verdict rests on, for the part of the request where it could be largest; or why none is."""
    caught = [_catching(tests) for each, tests in parts(checks, roles) if each.required]
    worst = max((deciding(tests) for tests in caught if tests), key=most_left, default=None)
    if worst and not worst.share:
        return "The original's signal is too uncertain to take a share of. It needs more references or more rows."
    # A leak elsewhere must not stand beside a share that looks harmless, or that is surely too small.
    own = worst and worst.share
    leaks = [check.share for check in checks if check.failure == "leak" and check.share]
    larger = [each for each in leaks if not own or each.low > own.high or (rules_out(own) and each.low > 0)]
    shares = larger + ([own] if own else [])
    if not shares:
        return "It needs a check that tells the original from the references."
    return max(shares, key=lambda share: share.high)


def parts(tests: Sequence[_Test], roles: Roles) -> list[tuple[Subset, list[_Test]]]:
    """Each part of the request and each subset, with the tests that speak for it. Classes go only one by one."""
    wholes = (
        Subset("rows", "the deleted rows", roles.single, required=True),
        Subset("changes", "the changed rows", ~roles.deleted, required=True),
    )
    found = [(each, [test for test in tests if test.part == each.part and not test.subset]) for each in wholes]
    found += [(each, [test for test in tests if test.subset == each.name]) for each in roles.subsets]
    return [(each, own) for each, own in found if each.rows.any()]


def _catching(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.detects_original]


def _is_cleared(subset: Subset, checks: Sequence[Check]) -> bool:
    if subset.required:
        return bool(catching := _catching(checks)) and rules_out(deciding(catching).share)
    # Rows that need no control must still not look as they did in the original, if that looks like a leak.
    return any(check.below_original for check in _catching(checks)) or not any(map(_is_suspect, checks))


def _is_suspect(check: Check) -> bool:
    stands_out = not check.below_original and (check.p_value or 1) < _SUSPECT and _excess(check.figure, 1) > 0
    return check.detects_original or stands_out


def _original_gap(check: Check) -> float:
    figure = check.figure
    return abs((figure.original or 0) - (figure.references or 0)) if check.name != "relearn_steps" else 0


def _doubts(
    checks: Sequence[Check],
    evidence: Sequence[Evidence],
    roles: Roles,
    references: int,
    settings: Settings,
    people: Tested | None,
) -> list[_Doubt]:
    more_references = f"Pass references=ju.audit.references(trainer, data, request, count={ADVISED_REFERENCES})."
    if not references:
        return [_Doubt("There are no references, so nothing says what an honest retrain would show.", more_references)]
    doubts = []
    for (subset, own), (_, tested) in zip(parts(checks, roles), parts(evidence, roles), strict=True):
        part, name, count = subset.part, subset.name, subset.rows.sum()
        few = subset.required and count < FEWEST_ROWS
        if people and part == "rows" and people.clears(subset.rows) and not any(map(_is_suspect, own)):
            continue
        if people and part == "rows" and few:
            doubts.append(_Doubt(people.finding(), people.advice))
        elif few:
            rows = f"rows of {name}" if part == "classes" else f"of {name}"
            finding = f"There are too few {rows} to test: {count}, where {FEWEST_ROWS} is the least."
            advice = "Audit several requests together; a few hundred rows give good power."
            doubts.append(_Doubt(finding, advice + _ALONE * (part == "rows")))
        elif _is_cleared(subset, own):
            if subset.required and (past := _overshot(own, tested)):
                finding = f"On {name}, the model may have been pushed past a retrain, which can mask what it kept."
                advice = what_would_settle(tested, subset, references, roles.holdout_rows)
                doubts.append(_Doubt(f"{finding} {_share_finding(past)}", advice))
        elif part == "rows" and not own:
            doubts.append(_Doubt("There are too few holdout rows to attack with.", "Pass a thousand or more."))
        elif references < 2:
            doubts.append(_Doubt(f"It takes two references to judge {name}.", more_references))
        else:
            advice = what_would_settle(tested, subset, references, roles.holdout_rows)
            doubts.append(_Doubt(_why_not_cleared(name, own), advice))
    return doubts + _other_doubts(checks, settings)


def _overshot(checks: Sequence[Check], evidence: Sequence[Evidence]) -> Share | None:
    shares = {check.name: check.share for check in checks}
    return next((shares[each.name] for each in evidence if overshoots(each, shares[each.name])), None)


def _why_not_cleared(name: str, checks: Sequence[Check]) -> str:
    if catching := _catching(checks):
        worst = deciding(catching)
        detail = _share_finding(worst.share) if worst.share else _finding(worst)
        return f"On {name}, the audit cannot rule out that half of the original's signal is left. {detail}"
    if any(map(_is_suspect, checks)):
        return f"On {name}, the model is not clearly different from a retrain, nor from the original."
    return f"On {name}, no check tells even the original from a retrain, so passing them shows nothing."


def _share_finding(share: Share) -> str:
    return (
        f"By {share.title}, {share.value:z.0%} of the original's signal is left (between {share.low:z.0%} and "
        f"{share.high:z.0%})."
    )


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
        if check.name == "relearn_steps" and 2 * (1 + (figure.unlearned or 0)) < 1 + (figure.references or 0):
            finding = f"The model relearns {check.subset} in under half the references' steps, though they vary widely."
            doubts.append(_Doubt(finding, "Pass more references, or retrain."))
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
    honest = "" if check.name in ("people", "epsilon") else f"{references}{spread} for the references and "
    return f"{check.title[0].upper()}{check.title[1:]} is {unlearned}, against {honest}{original} for the original."


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def _covers(checks: Sequence[Check], roles: Roles, references: int) -> str:
    parts = {
        "rows": (roles.single, f"membership of {roles.single.sum():,} deleted rows"),
        "classes": (roles.in_class, f"what is left of the classes {listed(shown(roles.classes, roles.stand_ins))}"),
        "changes": (~roles.deleted, f"the outputs on {(~roles.deleted).sum():,} changed rows"),
        "utility": (roles.remaining, f"utility on {roles.remaining.sum():,} holdout rows"),
    }
    tested = [text for part, (rows, text) in parts.items() if rows.any() and any(each.part == part for each in checks)]
    opening = f"{len(checks)} checks against {references} references: {'; '.join(tested)}." if checks else "No checks."
    alone = any(check.name == "people" for check in checks)
    whom = f"each class and each kind of request as a group, {'for each person' if alone else 'not for each row'}"
    limits = [
        "An audit can find a leak but cannot prove that there is none.",
        f"It speaks for {whom}, and not against someone who also holds the original.",
    ]
    if roles.in_class.any() and not any(check.name == "relearn_steps" for check in checks):
        limits.append("It did not test how quickly the classes can be relearnt.")
    return " ".join([opening, *limits])
