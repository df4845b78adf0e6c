"""A run's results as plain ASCII text, which any terminal or log can hold."""

import textwrap
from collections.abc import Callable
from typing import Any

from jaxunlearn.audit.reporting.wording import counted, duration, request_text
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.printing import table
from jaxunlearn.experiment import equal_time
from jaxunlearn.experiment.config.methods import DEFAULT, NO_UPDATE

# heading: the figure's key, and how to show it
_Columns = dict[str, tuple[str, Callable[[Any], str]]]
_ONCE: _Columns = {"time": ("seconds", lambda seconds: duration(seconds["first"]))}
_REPEATED: _Columns = {
    "first call": _ONCE["time"],
    "steady": ("seconds", lambda seconds: duration(seconds["median"])),
}
_OUTCOME: _Columns = {
    "speed-up": ("speedup", "{:,.1f}x".format),
    "status": ("status", str),
    "guarantee": ("guarantee", lambda fields: str(Guarantee(**fields))),
}
_CLOSENESS: _Columns = {"distance": ("distance", "{:.1e}".format), "residual": ("residual", "{:.1e}".format)}
_CLASSIFIER: _Columns = {"accuracy": ("accuracy", "{:.4f}".format), "macro-F1": ("macro_f1", "{:.4f}".format)}
_REGRESSION: _Columns = {"RMSE": ("rmse", "{:.5g}".format)}
_NETWORK: _Columns = {
    "retain": ("retain_accuracy", "{:.4f}".format),
    "forget": ("forget_accuracy", "{:.4f}".format),
    "holdout": ("accuracy", "{:.4f}".format),
}
# Each is there only for its kind of request.
_BY_REQUEST: _Columns = {
    "class": ("forgotten_class_accuracy", "{:.4f}".format),
    "others": ("other_class_accuracy", "{:.4f}".format),
    "drop": ("other_class_drop", "{:.4f}".format),
    "recovered": ("recovered", "{:.1%}".format),
}
_ATTACK: _Columns = {"attack (AUC)": ("attack", "{0[accuracy]:.3f} ({0[auc]:.3f})".format)}
_VERDICT: _Columns = {
    "verified": ("audit", lambda report: {True: "yes", False: "no", None: "-"}[report["verified"]]),
    "verdict": ("audit", lambda report: report["verdict"]),
}
_SHORT_RETRAIN: _Columns = {
    "short retrain: epochs": ("short_retrain", lambda short: f"{short['epochs']:,}"),
    "time": ("short_retrain", lambda short: duration(short["seconds"]) if short["seconds"] else "-"),
    "holdout": ("short_retrain", equal_time.quality),
    "wins": ("short_retrain", lambda short: "yes" if short["wins"] else "no"),
}
_LEFT_ALIGNED = ("method", "status", "guarantee", "verified", "verdict")


def summary(results: dict[str, Any]) -> str:
    rows, config = results["methods"], results["config"]
    linear = _CLOSENESS | (_REGRESSION if rows[-1]["accuracy"] is None else _CLASSIFIER)
    by_request = {heading: column for heading, column in _BY_REQUEST.items() if column[0] in rows[-1]}
    by_kind = {"linear": linear, "pretrained": {"distance": _CLOSENESS["distance"]} | _CLASSIFIER}
    quality = by_kind.get(config["model"]["kind"], _NETWORK) | by_request | _ATTACK | _VERDICT
    opening = f"{_training(results)} {request_text(results['request'])} {config.get('note', '')}"
    absent = dict.fromkeys(
        f"{heading}: not computed, because {row['not_computed'][key]}."
        for heading, (key, _) in quality.items()
        for row in rows
        if key in row["not_computed"]
    )
    opposed = [row for row in rows if "short_retrain" in row]
    blocks = [
        textwrap.fill(opening, 100),
        _table(
            [row for row in rows if row["label"] != NO_UPDATE], (_REPEATED if config["repeats"] else _ONCE) | _OUTCOME
        ),
        _table(rows, quality),
        _table(opposed, _SHORT_RETRAIN) if opposed else "",
        textwrap.fill(_short_retrain_wins(results), 100),
        "\n".join(textwrap.fill(note, 100, subsequent_indent="  ") for note in (*_legend(results), *absent)),
    ]
    return "\n\n".join(filter(None, blocks))


def introduction(results: dict[str, Any]) -> str:
    """What the report's page says of the run as a whole."""
    config = results["config"]
    repeats, retrain = config["repeats"], results["methods"][-1]["label"]
    times = f"medians of {counted(repeats, 'call')} after the first" if repeats else "of one call, compilation included"
    remedy = "" if config["audit"]["references"] else " To train references, raise audit.references in the config."
    controls = (
        f"{_training(results)} The controls are “{NO_UPDATE}”, the original weights, and “{retrain}”, which is not one "
        f"of the references. Times are {times}.{remedy}"
    )
    return " ".join(filter(None, (_short_retrain_wins(results), controls, config.get("note"))))


def _short_retrain_wins(results: dict[str, Any]) -> str:
    return equal_time.wins({repr(row["label"]): row.get("short_retrain") for row in results["methods"]})


def _training(results: dict[str, Any]) -> str:
    data, shape = results["data"], results["data"]["row_shape"]
    what = f"images of {' x '.join(map(str, shape))}" if shape[1:] else f"rows of {data['columns']:,} columns"
    poison = f", {data['poisoned_rows']:,} of them mislabelled," if data["poisoned_rows"] else ""
    if "embedding_seconds" in results:
        return (
            f"Embedded {data['training_rows']:,} {results['config']['data']['kind']}{poison} in "
            f"{duration(results['embedding_seconds'])}, and fitted a head on their {data['columns']:,} features in "
            f"{duration(results['training_seconds'])}. The retrain and the references reuse those features, so "
            "speed-ups leave out the embedding. No guarantee covers what the encoder learnt in pretraining."
        )
    return (
        f"Trained on {data['training_rows']:,} {what}{poison} in {duration(results['training_seconds'])}, with "
        "compilation and caches."
    )


def _legend(results: dict[str, Any]) -> list[str]:
    loaded = results["programs_from_disk_cache"]
    cache = f" It is longer without the cache on disk (programs loaded from it: {loaded})." if loaded else ""
    config, rows, scored = results["config"], results["methods"], results["scored_rows"]
    compiles = f"also compiles whatever the training and the methods above it have not.{cache}"
    if config["repeats"]:
        notes = [
            f"first call: {compiles}",
            f"steady: the median of {config['repeats']} more calls of ju.unlearn, which the speed-up compares.",
        ]
    else:
        notes = [f"time: each method ran once, and the speed-up compares those single calls. A call {compiles}"]
    entries = zip(config["methods"], rows[1:], strict=False)
    notes += [f"{row['label']}: ran {row['method']}." for entry, row in entries if entry["name"] == DEFAULT]
    if config["model"]["kind"] == "linear":
        notes.append(
            "distance: from the retrained weights, relative to their size. residual: the norm of the training "
            "gradient after the request. Both are near 0 for the retrained model."
        )
    elif config["model"]["kind"] == "pretrained":
        notes.append("distance: from the retrained head's weights, relative to their size.")
    else:
        notes.append(
            f"retain, forget, holdout: the accuracy on {scored['retain']:,}, {scored['forget']:,} and "
            f"{results['data']['holdout_rows']:,} rows. Forget rows have the labels that they had in training."
        )
    if "other_class_drop" in rows[-1]:
        notes.append(
            "class, others: the holdout accuracy on the forgotten classes and on the rest. drop: what the rest lost."
        )
    if "recovered" in rows[-1]:
        notes.append(f"recovered: the gain in holdout accuracy over {NO_UPDATE!r}, as a share of the retrain's gain.")
    if any("short_retrain" in row for row in rows):
        notes.append(
            f"short retrain: the recipe's {counted(config['model']['epochs'], 'epoch')} cut to the time that the "
            "method took. It is exact, so it wins if it is as accurate, to within a standard error. Its holdout rows "
            "leave out any forgotten classes."
        )
    if any(row["attack"] for row in results["methods"]):
        notes.append(
            "attack: how well the loss tells forgotten rows from holdout rows; 0.5 is chance. It shows forgetting "
            f"only if {NO_UPDATE!r}, the original model, scores clearly above the retrain."
        )
    notes.append("verified: whether an exact guarantee held when it was checked directly, which settles the verdict.")
    if references := config["audit"]["references"]:
        notes.append(
            f"verdict: the audit's, against {counted(references, 'reference')}. Unless it is verified, a model gets "
            f"no_leak_detected only if the same checks catch {NO_UPDATE!r}."
        )
    else:
        notes.append("verdict: with audit.references = 0, only an exact model can be shown to have forgotten.")
    return notes


def _table(rows: list[dict[str, Any]], columns: _Columns) -> str:
    cells = {"method": [row["label"] for row in rows]}
    for heading, (key, show) in columns.items():
        cells[heading] = ["not computed" if row[key] is None else show(row[key]) for row in rows]
    return table(cells, left=_LEFT_ALIGNED)
