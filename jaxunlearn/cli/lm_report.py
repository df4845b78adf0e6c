"""What `jaxunlearn lm forget` says about each text. The report travels with the model, so it quotes only if asked."""

import argparse
import csv
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxunlearn.checkpoint.staging import publish_files
from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.printing import escape_formula, table
from jaxunlearn.core.unlearn import Result
from jaxunlearn.lm.data.passages import Passage

CSV, JSON = "report.csv", "report.json"
_MOST_ROWS, _WIDEST_ID = 200, 40


def report(
    result: Result, passages: Mapping[str, Passage], earlier: Sequence[Passage], arguments: argparse.Namespace
) -> dict[str, Any]:
    """`passages` are the forget texts, by their ids in the Dataset."""
    diagnostics, method = dict(result.diagnostics), result.method
    assert dataclasses.is_dataclass(method)
    diagnostics.pop("missed_on", None)  # it has the Dataset's ids, and the rows say the same with the user's
    rows = []
    for row in diagnostics.pop("texts"):
        passage = passages[row["id"]]
        quoted = {"prompt": passage.prompt, "text": passage.text} if arguments.quote else {}
        rows.append({"id": None, "place": passage.place} | row | {"id": passage.id or passage.place} | quoted)
    if earlier:
        pairs = zip(earlier, diagnostics["earlier"], strict=True)
        diagnostics["earlier"] = [{"id": each.id or each.place, "place": each.place} | row for each, row in pairs]
    settings = {field.name: getattr(method, field.name) for field in dataclasses.fields(method)}
    if "reference" in settings:
        settings |= {"reference": arguments.reference, "earlier": arguments.earlier and str(arguments.earlier)}
    return {
        "status": result.status,
        "guarantee": result.guarantee.kind,
        "model": arguments.model,
        "method": type(method).__name__,
        "settings": settings,
        "seed": arguments.seed,
        "seconds": result.seconds,
        **diagnostics,
        "texts": rows,
    }


def write(report: dict[str, Any], folder: Path) -> None:
    cells = [[escape_formula(v) if isinstance(v, str) else v for v in row.values()] for row in report["texts"]]
    # JSON has no infinity, which is the perplexity of a ruined model.
    finite = json.loads(json.dumps(report), parse_constant=lambda _: None)
    try:
        with publish_files(folder, last=[JSON]) as draft:
            # Without the byte-order mark, Excel does not read UTF-8.
            with (draft / CSV).open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file).writerows([report["texts"][0], *cells])
            (draft / JSON).write_bytes((json.dumps(finite, indent=2) + "\n").encode())
    except OSError as error:
        fault = (
            "Saved the model, but not its report," if any(folder.glob("*.safetensors")) else "Cannot write the report"
        )
        raise StorageError(f"{fault} in {folder}: {error.strerror}. Check the disk.") from error


def summary(report: dict[str, Any]) -> str:
    texts, thresholds = report["texts"], report["thresholds"]
    # If not all fit, those that need attention come first.
    shown = texts if len(texts) <= _MOST_ROWS else sorted(texts, key=lambda row: bool(row["forgotten"]))[:_MOST_ROWS]
    figures = {"loss before": "span_loss_before", "loss": "span_loss", "if unseen": "expected_loss"}
    extraction = f"EL{report['settings'].get('n')}"
    figures |= (
        {"MA before": "memorization_before", "MA": "memorization", extraction: "extraction"} if thresholds else {}
    )
    columns = {
        "text": [row["id"] if len(row["id"]) <= _WIDEST_ID else row["id"][: _WIDEST_ID - 3] + "..." for row in shown],
        "tokens": [f"{row['tokens']:,}" for row in shown],
        "in spans": [f"{row['span_tokens']:,}" for row in shown],
        **{name: [_figure(row[key], key) for row in shown] for name, key in figures.items()},
        "forgotten": [{True: "yes", False: "NO", None: "cannot tell"}[row["forgotten"]] for row in shown],
    }
    lines = [table(columns, left=["text"])]
    if len(shown) < len(texts):
        lines.append(f"and {len(texts) - len(shown):,} more, in {CSV}")
    lines.append("")
    if thresholds:
        limit = "not needed" if thresholds["extraction"] is None else f"{thresholds['extraction']:.3f}"
        lines.append(f"Thresholds: MA {thresholds['memorization']:.3f}, {extraction} {limit}")
    error, requests = report["perplexity_error"], report["perplexity_requests"]
    lines += [
        f"Validation perplexity: {report['perplexity_before']:.4g} before, {report['perplexity_increase']:+.1%} after"
        + f" {requests:,} requests" * (requests > 1)
        + ("" if error is None else f" (standard error {error:.1%})"),
        f"Steps: {report['steps']:,}" + (", then back to the last model within the budget" * report["rolled_back"]),
        f"Forgotten: {_forgotten(texts)}",
        *([f"Earlier texts that are still forgotten: {_forgotten(report['earlier'])}"] if "earlier" in report else []),
        f"Status: {report['status']}",
    ]
    return "\n".join(lines)


def _figure(value: float | None, key: str) -> str:
    return "-" if value is None else f"{value:.1f}" if "loss" in key else f"{value:.3f}"


def _forgotten(rows: Sequence[Mapping[str, Any]]) -> str:
    return f"{sum(row['forgotten'] is True for row in rows):,} of {len(rows):,}"
