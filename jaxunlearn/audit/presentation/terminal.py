"""A report as plain ASCII text, which any terminal or log can hold."""

import textwrap
from collections.abc import Collection, Mapping

from jaxunlearn.audit.figures import Figure
from jaxunlearn.audit.presentation import wording
from jaxunlearn.audit.presentation.wording import duration, number, title
from jaxunlearn.audit.report import Report

WIDTH = 100


def account(report: Report) -> str:
    blocks = [
        [paragraph(f"Verdict: {report.verdict}. {report.summary}"), *_items(report.findings)],
        [paragraph(line) for line in (wording.request_text(report.request), _outcome(report)) if line],
        [_figures(report)],
        [paragraph(f"Covers: {report.covers}")],
        *(
            [heading, *_items(items)]
            for heading, items in {"Advice:": report.advice, "Notes:": report.notes}.items()
            if items
        ),
    ]
    if report.not_computed:
        reasons = [f"{', '.join(titles)}: {reason}" for reason, titles in wording.absences(report).items()]
        blocks.append(["Not computed:", *_items(reasons)])
    return "\n\n".join("\n".join(block) for block in blocks if any(block))


def table(cells: Mapping[str, list[str]], left: Collection[str]) -> str:
    """Columns under their headings, aligned to the right except those in `left`."""
    padded = []
    for heading, values in cells.items():
        width = max(map(len, [heading, *values]))
        align = str.ljust if heading in left else str.rjust
        padded.append([align(cell, width) for cell in (heading, "-" * width, *values)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def paragraph(text: str, start: str = "") -> str:
    # Control characters are escaped too, so that a label cannot move the cursor or begin a line of its own.
    plain = "".join(each if " " <= each <= "~" else ascii(each)[1:-1] for each in text)
    return textwrap.fill(plain, WIDTH, initial_indent=start, subsequent_indent=" " * max(len(start), 2))


def _items(sentences: list[str]) -> list[str]:
    return [paragraph(sentence, "  - ") for sentence in sentences]


def _outcome(report: Report) -> str:
    ratio = wording.speedup(report)
    facts = {
        "Method": report.method,
        "Status": report.status,
        "Guarantee": report.guarantee,
        "Time": report.unlearn_seconds and duration(report.unlearn_seconds),
        "Retraining": report.retrain_seconds and duration(report.retrain_seconds),
        "Speed-up": ratio and f"{ratio:,.1f}x",
    }
    return " ".join(f"{name}: {value}." for name, value in facts.items() if value)


def _figures(report: Report) -> str:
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
