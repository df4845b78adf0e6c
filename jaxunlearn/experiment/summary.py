"""A run's results as plain ASCII text, which any terminal or log can hold."""

import textwrap
from collections.abc import Callable
from typing import Any

from jaxunlearn.core.errors import listed
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.experiment.methods import NO_UPDATE


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


# heading: the figure's key, and how to show it
_Columns = dict[str, tuple[str, Callable[[Any], str]]]
_COST: _Columns = {
    "first call": ("seconds", lambda seconds: _duration(seconds["first"])),
    "steady": ("seconds", lambda seconds: _duration(seconds["median"])),
    "speed-up": ("speedup", "{:,.1f}x".format),
    "status": ("status", str),
    "guarantee": ("guarantee", lambda fields: str(Guarantee(**fields))),
}
_CLOSENESS: _Columns = {"distance": ("distance", "{:.1e}".format), "residual": ("residual", "{:.1e}".format)}
_CLASSIFIER: _Columns = {"accuracy": ("accuracy", "{:.4f}".format), "macro-F1": ("macro_f1", "{:.4f}".format)}
_REGRESSION: _Columns = {"RMSE": ("rmse", "{:.5g}".format)}
_ATTACK: _Columns = {"attack (AUC)": ("attack", "{0[accuracy]:.3f} ({0[auc]:.3f})".format)}
_LEFT_ALIGNED = ("method", "status", "guarantee")


def summary(results: dict[str, Any]) -> str:
    rows, data = results["methods"], results["data"]
    utility = _REGRESSION if rows[-1]["accuracy"] is None else _CLASSIFIER
    quality = _CLOSENESS | utility | _ATTACK
    opening = (
        f"Trained on {data['training_rows']:,} rows of {data['columns']:,} columns in "
        f"{_duration(results['training_seconds'])}, with compilation and caches. {_request(results['request'])}"
    )
    absent = dict.fromkeys(
        f"{heading}: not computed where {row['not_computed'][key]}."
        for heading, (key, _) in quality.items()
        for row in rows
        if key in row["not_computed"]
    )
    blocks = [
        textwrap.fill(opening, 100),
        _table([row for row in rows if row["label"] != NO_UPDATE], _COST),
        _table(rows, quality),
        "\n".join(textwrap.fill(note, 100, subsequent_indent="  ") for note in (*_legend(results), *absent)),
    ]
    return "\n\n".join(blocks)


def _request(request: dict[str, Any]) -> str:
    parts = {
        f"delete {request['deleted_rows']:,} rows": request["deleted_rows"],
        f"drop the classes {listed(request['classes'])}": request["classes"],
        f"revoke {len(request['columns']):,} columns": request["columns"],
        f"change {request['changed_rows']:,} rows": request["changed_rows"],
    }
    text = f"Request: {', '.join(part for part, present in parts.items() if present)}."
    copies = request["remaining_copies"]
    return f"{text} Exact copies of forgotten rows that stay in the data: {copies:,}." if copies else text


def _legend(results: dict[str, Any]) -> list[str]:
    loaded = results["programs_from_disk_cache"]
    cache = f" It is longer without the cache on disk (programs loaded from it: {loaded})." if loaded else ""
    notes = [
        f"first call: also compiles whatever the training and the methods above it have not.{cache}",
        f"steady: the median of {results['config']['repeats']} more calls of ju.unlearn, which the speed-up compares.",
        "distance: from the retrained weights, relative to their size. residual: the norm of the training gradient "
        "after the request. Both are near 0 for the retrained model.",
    ]
    if any(row["attack"] for row in results["methods"]):
        notes.append(
            "attack: how well the loss tells forgotten rows from holdout rows; 0.5 is chance. It shows forgetting "
            f"only if {NO_UPDATE!r}, the original model, scores clearly above the retrain."
        )
    return notes


def _table(rows: list[dict[str, Any]], columns: _Columns) -> str:
    cells = {"method": [row["label"] for row in rows]}
    for heading, (key, show) in columns.items():
        cells[heading] = ["not computed" if row[key] is None else show(row[key]) for row in rows]
    padded = []
    for heading, values in cells.items():
        width = max(map(len, [heading, *values]))
        align = str.ljust if heading in _LEFT_ALIGNED else str.rjust
        padded.append([align(cell, width) for cell in (heading, "-" * width, *values)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
