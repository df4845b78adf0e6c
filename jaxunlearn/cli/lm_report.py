"""What `jaxunlearn lm forget` says about each text. The report travels with the model, so it quotes only if asked."""

import csv
import dataclasses
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import StorageError
from jaxunlearn.core.unlearn import Result
from jaxunlearn.lm.metrics.spans import MOST_BITS
from jaxunlearn.lm.passages import Passage

CSV, JSON = "report.csv", "report.json"
_MOST_ROWS, _WIDEST_ID = 200, 40
_FORMULA_MARKS = ("=", "+", "-", "@")


def report(result: Result, passages: Mapping[str, Passage], *, model: str, seed: int, quote: bool) -> dict[str, Any]:
    """`passages` are the forget texts, by their ids in the Dataset."""
    diagnostics, method = dict(result.diagnostics), result.method
    assert dataclasses.is_dataclass(method)
    rows = []
    for row in diagnostics.pop("texts"):
        passage = passages[row["id"]]
        quoted = {"prompt": passage.prompt, "text": passage.text} if quote else {}
        rows.append({"id": None, "place": passage.place} | row | {"id": passage.id or passage.place} | quoted)
    return {
        "status": result.status,
        "guarantee": result.guarantee.kind,
        "model": model,
        "method": type(method).__name__,
        "settings": {field.name: getattr(method, field.name) for field in dataclasses.fields(method)},
        "seed": seed,
        "seconds": result.seconds,
        **diagnostics,
        "texts": rows,
    }


def write(report: dict[str, Any], folder: Path) -> None:
    table = io.StringIO()
    writer = csv.DictWriter(table, report["texts"][0])
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in report["texts"])
    # JSON has no infinity, which is the perplexity of a ruined model.
    finite = json.loads(json.dumps(report), parse_constant=lambda _: None)
    files = {
        CSV: table.getvalue().encode("utf-8-sig"),  # without the mark, Excel does not read UTF-8
        JSON: (json.dumps(finite, indent=2) + "\n").encode(),  # last, so it is there only when all the rest is
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (draft := folder / f".{name}.draft").write_bytes(content)
            draft.replace(folder / name)
    except OSError as error:
        fault = (
            "Saved the model, but not its report," if any(folder.glob("*.safetensors")) else "Cannot write the report"
        )
        raise StorageError(f"{fault} in {folder}: {error.strerror}. Check the disk.") from error


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, even in quotes. An apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_MARKS) else value


def summary(report: dict[str, Any]) -> str:
    texts, thresholds, extraction = report["texts"], report["thresholds"], f"EL{report['settings']['n']}"
    # If not all fit, those that need attention come first.
    shown = texts if len(texts) <= _MOST_ROWS else sorted(texts, key=lambda row: bool(row["forgotten"]))[:_MOST_ROWS]
    cells = [("text", "tokens", "MA before", "MA", extraction, "worst span", "forgotten"), *map(_cells, shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in cells]
    if len(shown) < len(texts):
        lines.append(f"and {len(texts) - len(shown):,} more, in {CSV}")
    limit = "not needed" if thresholds["extraction"] is None else f"{thresholds['extraction']:.3f}"
    lines += [
        "",
        f"Thresholds: MA {thresholds['memorization']:.3f}, {extraction} {limit}, worst span {MOST_BITS:g} bits",
        f"Validation perplexity: {report['perplexity_before']:.4g} before, {report['perplexity_increase']:+.1%} after",
        f"Steps: {report['steps']:,}" + (", then back to the last model within the budget" * report["rolled_back"]),
        f"Forgotten: {sum(row['forgotten'] is True for row in texts):,} of {len(texts):,}",
        f"Status: {report['status']}",
    ]
    return "\n".join(lines)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    name = "".join(each if each.isprintable() else " " for each in row["id"])
    return (
        name if len(name) <= _WIDEST_ID else name[: _WIDEST_ID - 3] + "...",
        f"{row['tokens']:,}",
        *(
            "-" if row[key] is None else f"{row[key]:.3f}"
            for key in ("memorization_before", "memorization", "extraction")
        ),
        f"{row['ranked_span_bits']:.1f}",
        {True: "yes", False: "NO", None: "cannot tell"}[row["forgotten"]],
    )
