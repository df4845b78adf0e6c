"""The tables of docs/lm_recovery.md. Each follows a comment that names it."""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.markdown import with_table
from benchmarks.record import ROOT

PAGE = ROOT / "docs" / "lm_recovery.md"
_TITLES = {
    "never_taught": "Never taught, A",
    "never_taught_again": "Never taught, B",
    "never_taught_reordered": "Never taught, C",
    "default": "`SpanEdit`",
    "default_with_reference": "`SpanEdit`, given A",
    "default_on_another_model": "`SpanEdit` on distilgpt2",
    "gradient_ascent": "Gradient ascent",
    "output_block": "Output block",
    "jensun": "JensUn",
    "npo_sam": "NPO with SAM",
    "rep_select": "RepSelect",
}


def page(result: Any) -> str:
    """The page as it stands, with the tables of that result."""
    text, methods = PAGE.read_text(encoding="utf-8"), result["methods"]
    titled = {title: methods[name] for name, title in _TITLES.items() if name in methods}
    tables = {"methods": _methods(titled), "attempts": _attempts(titled), "chance": _chance(result["chance"])}
    for name, rows in tables.items():
        text = with_table(text, name, rows)
    return text


def _methods(methods: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "Model", "Verdict", "Secrets recited", "Their loss over the control's", "Perplexity over the original's"
    for title, own in methods.items():
        ratios = f"{min(own['loss_ratios']):.2f} to {max(own['loss_ratios']):.2f}"
        yield title, f"`{own['verdict']}`", str(own["recited"]), ratios, f"{1 + own['perplexity_increase']:#.3g}"


def _attempts(methods: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "Attempt", *methods, "Original"
    for name, first in next(iter(methods.values()))["attempts"].items():
        cells = (_cell(own["attempts"][name]) for own in methods.values())
        yield f"`{name}`", *cells, f"{first['excess']['original']:.0f}"


def _cell(attempt: Any) -> str:
    return ("**{:.1f}**" if attempt["failed"] else "{:.1f}").format(attempt["excess"]["unlearned"])


def _chance(models: dict[str, Any]) -> Iterator[Sequence[str]]:
    yield "Model", "Secrets in an audit", "Audits", "Over a floor", "False `leak`", "False `over_forgotten`"
    for model, rows in models.items():
        for row in rows:
            yield model, *(str(row[key]) for key in ("secrets", "audits", "over_floor", "leak", "over_forgotten"))
