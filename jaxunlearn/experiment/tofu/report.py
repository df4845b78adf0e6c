"""A TOFU run's results, as JSON and as a table."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxunlearn.checkpoint.staging import make_folder, replace_file
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.history import FAILURES
from jaxunlearn.core.printing import printable, table
from jaxunlearn.experiment.tofu.config import TofuConfig
from jaxunlearn.experiment.tofu.rows import Rows
from jaxunlearn.experiment.tofu.stages import STAGES, Stage
from jaxunlearn.lm.metrics.tofu import FORGET, RETAIN, aggregates

REPORT, RESULTS = FILES = ("tofu_report.txt", "tofu_results.json")


class Outcome(NamedTuple):
    """A model: the stage that made it, and the one that measured it."""

    title: str
    made: Stage
    evaluation: Stage


class Sharded(NamedTuple):
    """The exact adapters: as fitted, after the request, and fitted afresh on the rows that remain."""

    fitted: Stage
    replayed: Outcome
    fresh: Stage


def results(config: TofuConfig, rows: Rows, outcomes: Sequence[Outcome], sharded: Sharded | None) -> dict[str, Any]:
    """`outcomes` begin with the tuned model and the retrained one."""
    retrained = outcomes[1]
    models = {
        title: {
            **made.facts,
            **aggregates(evaluation.facts["scores"], retrained.evaluation.facts["scores"]),
            "evaluation_seconds": evaluation.facts["seconds"],
            "stages": [made.name, evaluation.name],
        }
        for title, made, evaluation in outcomes
    }
    stages, exact = [each for outcome in outcomes for each in (outcome.made, outcome.evaluation)], None
    if sharded is not None:
        stages += [sharded.fitted, sharded.fresh]
        own, single = models[sharded.replayed.title], models[retrained.title]
        exact = {
            "equals_fresh_fit": own["weights"] == sharded.fresh.facts["weights"],
            "speedup_over_retrain": _speedup(single, own),
            "speedup_over_fresh_fit": _speedup(sharded.fresh.facts, own),
            "retain_rouge_share": own[RETAIN]["rouge"] / rouge if (rouge := single[RETAIN]["rouge"]) else None,
            "fit": sharded.fitted.facts,
            "fresh_fit": sharded.fresh.facts,
        }
    return {
        "config": config.model_dump(),
        "stage_seconds": sum(each.facts["seconds"] for each in stages),
        "training_rows": len(rows.training),
        "forgotten_authors": rows.forgotten,
        "questions": {name: len(each) for name, each in rows.questions.items()},
        "models": [{"label": title, **figures} for title, figures in models.items()],
        "exact": exact,
    }


def _speedup(slower: dict[str, Any], request: dict[str, Any]) -> dict[str, float]:
    """Stages run hours apart. Where their seconds and CPU seconds disagree, other work was in the way."""
    return {clock: slower[clock] / request[clock] for clock in ("seconds", "cpu_seconds")}


def summary(results: dict[str, Any]) -> str:
    config, models, exact = results["config"], results["models"], results["exact"]
    columns = {
        "model": [each["label"] for each in models],
        "forget quality": [f"{each['forget_quality']:.2g}" for each in models],
        "KS": [f"{each['ks_statistic']:.2f}" for each in models],
        "utility": [f"{each['model_utility']:.2f}" for each in models],
        "forget ROUGE": [f"{each[FORGET]['rouge']:.2f}" for each in models],
        "retain ROUGE": [f"{each[RETAIN]['rouge']:.2f}" for each in models],
        "extraction": [f"{each[FORGET]['extraction_strength']:.2f}" for each in models],
        "privacy leak": ["-" if each["privacy_leak"] is None else f"{each['privacy_leak']:z.0f}" for each in models],
        "seconds": ["-", *(f"{each['seconds']:,.0f}" for each in models[1:])],
    }
    lines = [
        f"TOFU on {config['model']['name']}: {results['questions'][FORGET]:,} of {results['training_rows']:,} rows are "
        f"forgotten. Tuning took {models[0]['seconds']:,.0f} s.",
        *([config["note"]] if config["note"] else []),
    ]
    parts = ["\n".join(map(printable, lines)), table(columns, left=["model"])]
    if exact is not None:
        share = exact["retain_rouge_share"]
        fresh, single = (exact[f"speedup_over_{name}"]["seconds"] for name in ("fresh_fit", "retrain"))
        parts.append(
            f"The exact adapters {'equal' if exact['equals_fresh_fit'] else 'DIFFER FROM'} a fresh fit, bit for bit. "
            f"That fit took {fresh:.1f} times as long as the request, and the retrain {single:.1f} times."
            + ("" if share is None else f" They have {100 * share:.0f} % of the retrain's ROUGE on the other authors.")
        )
    return "\n\n".join(parts)


def failures(results: dict[str, Any]) -> list[str]:
    """A poor score is a result. These are not."""
    failed = [each for each in results["models"] if each.get("status") in FAILURES]
    found = [f"{each['label']} ended with the status {each['status']!r}." for each in failed]
    if results["exact"] and not results["exact"]["equals_fresh_fit"]:
        found.append(
            "The exact adapters differ from a fresh fit. Bits are equal only on the same hardware and software, so if "
            f"those changed during the run, remove the stages adapters-*, replayed-* and fresh-* from {STAGES}."
        )
    return found


def clear(out: Path) -> None:
    """Remove an earlier run's report, so that a run that fails cannot leave it as its own. The stages stay."""
    if (present := [name for name in FILES if os.path.lexists(out / name)]) and not (out / STAGES).is_dir():
        raise InputError(
            f"{out} holds {listed(present)} without the stages of an earlier run. Choose another --out, or move them."
        )
    make_folder(out / STAGES)
    for name in present:
        (out / name).unlink()


def write(out: Path, results: dict[str, Any]) -> None:
    replace_file(out / REPORT, f"{summary(results)}\n".encode())
    replace_file(out / RESULTS, f"{json.dumps(results, indent=2, allow_nan=False)}\n".encode())
