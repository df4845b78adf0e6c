"""The parts of results.json."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.audit.reporting.report import Report
from jaxunlearn.core.unlearn import Result
from jaxunlearn.experiment.config.file import Config
from jaxunlearn.experiment.config.methods import name_of
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.experiment.results.scores import NotComputed
from jaxunlearn.experiment.timing import Timing


class Comparison(NamedTuple):
    """The contents of results.json, each model's loss on each holdout row, and its audit."""

    results: dict[str, Any]
    losses: dict[str, np.ndarray]
    reports: dict[str, Report]


def config_record(config: Config) -> dict[str, Any]:
    """The config, with the ids and subjects that its requests list replaced by their number unless it names rows."""
    record = config.model_dump(mode="json", exclude_none=True)
    for request in () if config.audit.name_rows else record["requests"]:
        for key in ("ids", "names"):
            if isinstance(request.get(key), list):
                request[f"{key}_withheld"] = len(request.pop(key))
    return record


def data_record(split: Split) -> dict[str, Any]:
    shape = split.training.x.shape[1:]
    return {
        "training_rows": len(split.training),
        "validation_rows": 0 if split.validation is None else len(split.validation),
        "holdout_rows": len(split.holdout),
        "poisoned_rows": 0 if split.poisoned is None else len(split.poisoned),
        "columns": math.prod(shape),
        "row_shape": list(shape),
    }


def speed(timing: Timing | None, retrain: Timing) -> dict[str, Any]:
    if timing is None:
        return dict.fromkeys(("seconds", "speedup"), NotComputed("nothing is run"))
    return {"seconds": timing.as_json(), "speedup": retrain.typical / timing.typical}


def method_record(title: str, result: Result, report: Report, figures: dict[str, Any]) -> dict[str, Any]:
    reasons = {key: value.reason for key, value in figures.items() if isinstance(value, NotComputed)}
    # JSON has no NaN or infinity.
    overflowed = [key for key, value in figures.items() if isinstance(value, float) and not np.isfinite(value)]
    reasons |= {key: f"it came out as {figures[key]}" for key in overflowed}
    return {
        "label": title,
        "method": name_of(result.method),
        "settings": scalars(getattr(result.method, "__dict__", {})),
        "status": result.status,
        "guarantee": {key: value for key, value in dataclasses.asdict(result.guarantee).items() if value is not None},
        **{key: None if key in reasons else value for key, value in figures.items()},
        "diagnostics": scalars(result.diagnostics),
        "not_computed": reasons,
        "audit": audit_record(report),
    }


def audit_record(report: Report) -> dict[str, Any]:
    """The report without its ROC points and pixels, which are most of its size."""
    record = report.to_dict()
    for attack in record["attacks"].values():
        for separation in filter(None, attack.values()):
            del separation["roc"]
    for picture in record["pictures"]:
        del picture["pixels"]
    return record


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are one JSON number, boolean or text."""
    plain = {
        key: value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0 else value
        for key, value in values.items()
    }
    return {
        key: value
        for key, value in plain.items()
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    }
