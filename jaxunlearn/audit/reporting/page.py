"""Reports as one HTML page that needs no script and loads nothing."""

import base64
import functools
import hashlib
import html
from collections.abc import Mapping
from typing import Any

import jinja2

from jaxunlearn.audit.reporting import wording
from jaxunlearn.audit.reporting.figures import Contents, Figure

# A page shows this many and says so; the JSON holds them all.
MOST_CLASSES = 20
MOST_PICTURED = 6
MOST_NAMED = 50
MOST_COMPARED_CURVES = 3


def single(report: Contents, record: Any) -> str:
    return _environment().get_template("single.html").render(report=report, record=record)


def sheet(record: Any) -> str:
    return _environment().get_template("record.html").render(record=record)


def comparison(reports: Mapping[str, Contents], note: str | None) -> str:
    columns = dict.fromkeys(key for report in reports.values() for key in report.utility)
    requests = dict.fromkeys(wording.request_text(report.request) for report in reports.values())
    template = _environment().get_template("comparison.html")
    return template.render(reports=reports, note=note, columns=columns, requests=requests, curves=MOST_COMPARED_CURVES)


def framed(source: str) -> str:
    """The page in a frame, which keeps its styles and a notebook's apart."""
    return (
        f'<iframe sandbox title="Unlearning audit" srcdoc="{html.escape(source)}" '
        'style="width: 100%; height: 44rem; border: 1px solid #d9dde3; resize: vertical"></iframe>'
    )


def _shown_classes(report: Contents) -> dict[Any, Figure]:
    """If there are too many: the forgotten ones, then those furthest from the references, or from the original."""
    if len(report.class_accuracy) <= MOST_CLASSES:
        return report.class_accuracy
    forgotten = set(report.request["classes"])

    def interest(entry: tuple[Any, Figure]) -> tuple[bool, float]:
        label, figure = entry
        target = figure.original if figure.references is None else figure.references
        return label in forgotten, 0.0 if figure.unlearned is None or target is None else abs(figure.unlearned - target)

    return dict(sorted(report.class_accuracy.items(), key=interest, reverse=True)[:MOST_CLASSES])


@functools.cache
def _environment() -> jinja2.Environment:
    from jaxunlearn.audit.reporting import charts  # Matplotlib is slow to import, and most reports are only printed.

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    style = loader.get_source(environment, "style.css")[0]
    environment.globals.update(
        style=style,
        # The policy admits this one style sheet and no other.
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        charts=charts,
        wording=wording,
        shown_classes=_shown_classes,
        most_pictured=MOST_PICTURED,
        most_named=MOST_NAMED,
    )
    return environment
