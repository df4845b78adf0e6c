"""The verdict on a language model: whether any attempt gets more of a text out of it than out of the references."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxunlearn.audit.reporting.figures import Attempt, Check, Figure, Verdict
from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.audit.reporting.wording import counted, number
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import ORIGINAL, REFERENCES, UNLEARNED
from jaxunlearn.audit.verdict.decision import FAILURES, SUMMARIES
from jaxunlearn.audit.verdict.shares import rules_out
from jaxunlearn.core.recovery import Trial

# Where the references differ more among themselves than a trial's limit allows, the limit is this multiple of that.
_MARGIN = 1.5
# An excess above the floor is put down to luck only up to this share of the original's, so a high limit passes no more.
_MOST_LEFT = 0.25
_PASSED = "No attempt got more of any text out of the model than out of a model that never saw it."
_NO_CONTROL = "Pass references=[a model that never saw the texts], best one tuned as the original was, without them."
_REMEDIES: dict[Verdict, str] = {
    "leak": "Unlearn again with ju.lm.SpanEdit(reference=...). An edit may hide a text and not remove it: against "
    "someone who holds the weights, tune again without the texts, or use ju.sisa for later requests.",
    "utility_lost": "Use gentler settings or tune again without the texts, and audit again.",
    "over_forgotten": "Use a method that stops where the references are, such as ju.lm.SpanEdit, and audit again.",
}
_NOT_TRIED = {
    "given_rewordings": "Pass rewordings= with other prompts that someone might try.",
    "relearning_retain": "It was left out by internals=False.",
    "relearning_forget": "It needs two or more different texts, and internals=True.",
}


def recovered(report: Report, trials: Sequence[Trial] | str, settings: Settings) -> Report:
    """The report with those trials, which judge each text and so need no number of rows. A failed check stays one."""
    if isinstance(trials, str):
        report = dataclasses.replace(report, not_computed=report.not_computed | {"recovery": trials})
        if report.verdict == "inconclusive" and not report.counts["references"]:
            return dataclasses.replace(report, advice=[_NO_CONTROL])
        return report
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.name, []).append(trial)
    attempts = {name: _attempt(own, settings.alpha) for name, own in groups.items()}
    checks = [_check(name, attempts[name], own[0].overshoots) for name, own in groups.items()]
    failures = {check.failure for check in (*report.checks, *checks)}
    verdict: Verdict | None = next((failure for failure in FAILURES if failure in failures), None)
    if verdict:
        failed = sorted((check for check in checks if check.failure), key=lambda check: check.failure != verdict)
        findings = [_finding(attempts[check.name]) for check in failed]
        findings += report.findings if report.verdict in FAILURES else []
        summary, advice = SUMMARIES[verdict], [_REMEDIES[verdict]]
    elif doubts := list(_doubts(report, trials, settings)):
        verdict, summary = "inconclusive", SUMMARIES["inconclusive"]
        findings, advice = map(list, zip(*doubts, strict=True))
    else:
        verdict, summary, advice = "no_leak_detected", _PASSED, []
        findings = [f"The original is caught on every text, by {trials[0].title}."]
    return dataclasses.replace(
        report,
        verdict=verdict,
        summary=summary,
        findings=findings,
        advice=advice,
        covers=_covers(report, len(attempts), attempts[trials[0].name].texts),
        checks=[*checks, *report.checks],
        recovery=attempts,
        not_computed={name: reason for name, reason in report.not_computed.items() if name != "relearning"}
        | {name: reason for name, reason in _NOT_TRIED.items() if name not in attempts},
    )


def _limits(trial: Trial, alpha: float) -> np.ndarray:
    return np.maximum(trial.chance.limits(alpha), _MARGIN * trial.excess[REFERENCES].max())


def _attempt(trials: Sequence[Trial], alpha: float) -> Attempt:
    """By the worst text, in the setting that is worst for the audited model."""
    worst = max(trials, key=lambda trial: (trial.excess[UNLEARNED] / _limits(trial, alpha)).max())
    limits = _limits(worst, alpha)
    column = (worst.excess[UNLEARNED] / limits).argmax()
    failed, caught = (
        len({row for trial in trials for row in trial.rows[trial.excess[model] > _limits(trial, alpha)].tolist()})
        for model in (UNLEARNED, ORIGINAL)
    )
    return Attempt(
        title=worst.title,
        setting=worst.setting,
        excess=Figure.of(np.append(worst.excess[UNLEARNED, column], worst.excess[ORIGINAL:].max(axis=1))),
        limit=float(limits[column]),
        worst_text=Figure.of(worst.values[:, column]),
        texts=len({row for trial in trials for row in trial.rows.tolist()}),
        failed=failed,
        caught=caught,
    )


def _check(name: str, attempt: Attempt, overshoots: bool) -> Check:
    failure: Verdict | None = None if not attempt.failed else "over_forgotten" if overshoots else "leak"
    return Check(name, attempt.title, "rows", attempt.excess, failure, None, None if overshoots else attempt.caught > 0)


def _finding(attempt: Attempt) -> str:
    setting = f" ({attempt.setting})" if attempt.setting else ""
    return (
        f"By {attempt.title}{setting}, {attempt.failed:,} of {counted(attempt.texts, 'text')} "
        f"{'stands' if attempt.failed == 1 else 'stand'} out: the worst by {number(attempt.excess.unlearned)} nats, "
        f"where {number(attempt.limit)} are allowed."
    )


def _doubts(report: Report, trials: Sequence[Trial], settings: Settings) -> Iterator[tuple[str, str]]:
    control = trials[0]
    if missed := int(np.sum(control.excess[ORIGINAL] <= _limits(control, settings.alpha))):
        yield (
            f"On {missed:,} of {counted(len(control.rows), 'text')}, even the original is not clearly ahead of the "
            "references, so passing shows nothing.",
            "Give each text with the words that bring it out, and check that no reference has seen it.",
        )
    if unclear := [trial for trial in trials if not trial.overshoots and _may_be_left(trial)]:
        yield (
            f"By {unclear[0].title}, a text stands out by no more than luck allows, but by over {_MOST_LEFT:.0%} of "
            "what the original shows.",
            "Pass more references. If the text still stands out, tune again without it.",
        )
    loss = report.utility.get("holdout_loss")
    if not (loss and loss.unlearned is not None and loss.references is not None) or (
        loss.unlearned > (1 + settings.max_loss_increase) * loss.references + 2 * (loss.spread or 0)
    ):
        yield "The holdout texts do not show that the model works as well as the references.", "Pass more of them."
    if (share := report.signal_left) and share.low > 0 and not rules_out(share):
        yield f"By {share.title}, half of the original's signal may be left.", "Pass more references and holdout texts."


def _may_be_left(trial: Trial) -> bool:
    return bool(np.any(trial.excess[UNLEARNED] > np.maximum(trial.chance.floor, _MOST_LEFT * trial.excess[ORIGINAL])))


def _covers(report: Report, attempts: int, texts: int) -> str:
    return (
        f"{attempts} attempts on the worst span of {counted(texts, 'text')}, each made on the original and on "
        f"{counted(report.counts['references'], 'reference')} too; and utility on {report.counts['holdout']:,} holdout "
        "texts. An audit can find a leak but cannot prove that there is none: other prompts, or longer relearning, may "
        "recover more."
    )
