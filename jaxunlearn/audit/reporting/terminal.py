"""A report as plain ASCII text, which any terminal or log can hold."""

import textwrap
from collections.abc import Iterator
from typing import Any

from jaxunlearn.audit.reporting import wording
from jaxunlearn.audit.reporting.figures import Contents, Figure
from jaxunlearn.audit.reporting.wording import duration, number, title
from jaxunlearn.core.printing import in_ascii, table

WIDTH = 100
_TYPED = str.maketrans({"’": "'", "“": '"', "”": '"', "…": "..."})


def account(report: Contents) -> str:
    absences = [f"{', '.join(titles)}: {reason}" for reason, titles in wording.absences(report).items()]
    lists = {"Advice:": report.advice, "Notes:": report.notes, "Not computed:": absences}
    blocks = [
        [paragraph(f"Verdict: {report.verdict}. {report.summary}"), *_items(report.findings)],
        [paragraph(line) for line in (wording.request_text(report.request), _outcome(report)) if line],
        [_attempts(report)],
        [_figures(report)],
        list(map(paragraph, _measures(report))),
        [paragraph(f"Covers: {report.covers}")],
        *([heading, *_items(items)] for heading, items in lists.items() if items),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if any(block))


def sheet(record: Any) -> str:
    lines = [f"{record.question} {record.headline}", " ".join(record.explanation), ""]
    for heading, value in wording.sheet_lines(record).items():
        text = " ".join(value) if isinstance(value, list) else value
        lines.append(f"{heading}: {text or wording.UNRECORDED}")
    return "\n".join(paragraph(line.translate(_TYPED)) for line in lines)


def paragraph(text: str, start: str = "") -> str:
    return textwrap.fill(in_ascii(text), WIDTH, initial_indent=start, subsequent_indent=" " * max(len(start), 2))


def _items(sentences: list[str]) -> list[str]:
    return [paragraph(sentence, "  - ") for sentence in sentences]


def _outcome(report: Contents) -> str:
    ratio, standing = wording.speedup(report), wording.guarantee_standing(report)
    facts = {
        "Method": report.method,
        "Status": report.status,
        "Guarantee": f"{report.guarantee}, {standing}" if standing else report.guarantee,
        "Time": report.unlearn_seconds and duration(report.unlearn_seconds),
        "Retraining": report.retrain_seconds and duration(report.retrain_seconds),
        "Speed-up": ratio and f"{ratio:,.1f}x",
    }
    return " ".join(f"{name}: {value}." for name, value in facts.items() if value)


def _measures(report: Contents) -> Iterator[str]:
    if report.verified is not None:
        yield f"Direct check: {'passed' if report.verified else 'failed'}. {report.verification}"
    if share := report.signal_left:
        yield f"Signal left: {share.value:z.0%} of the original's ({wording.share_range(share)}), by {share.title}."
    for heading, people in wording.tested_alone(report).items():
        counts = ", ".join(f"{count:,} {name.lower()}" for name, count in wording.standings(people).items())
        yield f"{heading}: {counts}. False-alarm rate {people.false_alarm_rate:.1%}, power {people.power:.0%}."
    if bound := report.epsilon:
        bounds = {"the method": bound.lower_bound, "the original": bound.original}
        shown = " and ".join(f"{value:.2f} for {name}" for name, value in bounds.items() if value is not None)
        certified = "" if bound.certified is None else f" The certificate claims {bound.certified:g}."
        yield f"Epsilon: at least {shown}, with {bound.confidence:.0%} confidence.{certified}"
    for each in (report.relearning or {}).values():
        ours, theirs = (
            f"from {number(getattr(each.before, model))} to {number(getattr(each.after, model))}"
            for model in ("unlearned", "references")
        )
        yield f"Relearning: in {each.steps:,} steps on retain rows, {each.title} goes {ours}; the references' {theirs}."


def _attempts(report: Contents) -> str:
    if not (attempts := list((report.recovery or {}).values())):
        return ""
    columns = {
        "excess in nats, by": [each.title for each in attempts],
        "unlearned": [number(each.excess.unlearned) for each in attempts],
        "original": [number(each.excess.original) for each in attempts],
        "limit": [number(each.limit) for each in attempts],
        "texts over it": [f"{each.failed:,} of {each.texts:,}" for each in attempts],
    }
    return table(columns, left=list(columns)[:1])


def _figures(report: Contents) -> str:
    rows = {title(key): (key, figure) for key, figure in report.utility.items()}
    for name in wording.strongest_first(report)[:1]:
        attack = report.attacks[name]
        # The attack keeps the first reference only, and this column is for the mean of all.
        mean = next((check.figure.references for check in report.checks if check.name == name), None)
        figure = Figure(attack.unlearned.auc.value, attack.original.auc.value, mean)
        rows[f"AUC of the strongest attack ({title(name)})"] = ("auc", figure)
    models = ("unlearned", "original", "references")[: 3 if report.counts["references"] else 2]
    cells = {model: [number(getattr(figure, model), key) for key, figure in rows.values()] for model in models}
    return table({"figure": list(rows), **cells}, left=["figure"]) if rows else ""
