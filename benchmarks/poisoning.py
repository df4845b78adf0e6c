"""Correct a config's poisoned labels, or delete their rows, and measure how much of a retrain's gain comes back.

Run: python -m benchmarks.poisoning configs/poisoning.toml --data FOLDER --seeds 0
"""

import json
import statistics
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxunlearn as ju
from benchmarks.record import RESULTS, arguments, record, write
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.config.file import Config, read_config
from jaxunlearn.experiment.config.methods import DEFAULT, name_of
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.experiment.equal_time import EqualTime
from jaxunlearn.experiment.results.records import scalars
from jaxunlearn.experiment.timing import Timing, timed

REQUESTS = {
    "correct": lambda poisoned: ju.Request.corrections(poisoned.ids, y=poisoned.y),
    "delete": lambda poisoned: ju.Request.rows(poisoned.ids),
}


def trained(recipe: ju.Recipe, data: ju.Dataset, seed: int, folder: Path | None) -> tuple[float, ju.Model]:
    """With the seconds that it took, now or when it was put in the folder."""
    if folder is not None and (folder / "seconds").exists():
        return float((folder / "seconds").read_text()), ju.load(folder / "model", recipe=recipe)
    seconds, model = timed(partial(ju.train, recipe, data, seed=seed))
    if folder is not None:
        ju.save(model, folder / "model")
        write(folder / "seconds", str(seconds))
    return seconds, model


def compared(config: Config, split: Split, name: str, checkpoints: Path | None) -> list[dict[str, Any]]:
    """A record for the original, each method and the retrain. The config's other methods only correct."""
    assert config.model.kind == "network"
    recipe, data, holdout, seed = config.model.recipe(split), split.training, split.holdout, config.seed
    change = (request := REQUESTS[name](split.poisoned)).resolve(data)
    _, original = trained(recipe, data, seed, checkpoints and checkpoints / f"{seed}-original")
    seconds, retrain = trained(recipe, change.after, seed, checkpoints and checkpoints / f"{seed}-{name}")
    before, after = (1.0 * (model.predict(holdout) == holdout.y) for model in (original, retrain))

    def figures(label: str, model: ju.Model) -> dict[str, Any]:
        predicted = model.predict(holdout)
        gains = np.stack([(predicted == holdout.y) - before, after - before])
        return {
            "label": label,
            "accuracy": float(np.mean(predicted == holdout.y)),
            "wrong_labels": float(np.mean(model.predict(change.forget) == change.forget.y)),
            "flipped_holdout": float(np.mean(predicted == holdout.y.max() - holdout.y)),
            # Over the original: this model's and the retrain's, with their covariance over the holdout rows.
            "gains": gains.mean(axis=1).tolist(),
            "covariance": (np.cov(gains) / len(holdout)).tolist(),
        }

    serve = partial(ju.unlearn, original, data, request, validation=split.validation, seed=seed, throw=False)
    full = Timing(seconds, (), ju.Outcome(retrain))
    equal_time, rows = EqualTime(recipe, serve, full, holdout, ()), []
    for entry in config.methods:
        if name == "correct" or entry.name == DEFAULT:
            took, result = timed(partial(serve, entry.build()))
            own = {"method": name_of(result.method), "status": result.status, "seconds": took}
            rows.append(figures(entry.title, result.model) | own | {"diagnostics": scalars(result.diagnostics)})
            if entry.name == DEFAULT:
                rows[-1]["short_retrain"] = equal_time.against(Timing(took, (), result))
    return [figures("original", original), *rows, figures("retrain", retrain) | {"seconds": seconds}]


def regained(rows: list[dict[str, Any]]) -> tuple[float, float]:
    """One method's share of the retrain's gain over several seeds, and its standard error by the delta method."""
    ours, theirs = np.mean([row["gains"] for row in rows], axis=0)
    covariance = np.mean([row["covariance"] for row in rows], axis=0) / len(rows)
    slope = np.array([1, -ours / theirs]) / theirs
    return ours / theirs, float(np.sqrt(max(slope @ covariance @ slope, 0)))


def by_method(runs: list[dict[str, Any]]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    found = defaultdict(list)
    for run in runs:
        for row in run["methods"]:
            found[run["request"], row["label"]].append(row)
    return found


def table(runs: list[dict[str, Any]]) -> str:
    def mean(rows: list[dict[str, Any]], key: str, factor: float = 100, digits: int = 1) -> str:
        return f"{factor * statistics.mean(row[key] for row in rows):.{digits}f}" if key in rows[0] else ""

    headings = ["Request", "Method", "Wrong labels", "Holdout", "Over the retrain", "Regained", "Seconds", "Status"]
    body = [headings, ["---"] * len(headings)]
    for (request, label), rows in by_method(runs).items():
        lead = statistics.mean(row["gains"][0] - row["gains"][1] for row in rows)
        variance = np.mean([np.array([1, -1]) @ row["covariance"] @ [1, -1] for row in rows]) / len(rows)
        share, error = regained(rows)
        statuses = Counter(row["status"] for row in rows if "status" in row)
        body.append(
            [
                request,
                f"{label} ({rows[0]['method'].rpartition('.')[2]})" if label == DEFAULT else label.rpartition(".")[2],
                mean(rows, "wrong_labels"),
                mean(rows, "accuracy"),
                "" if label == "retrain" else f"{100 * lead:+z.1f} ± {100 * np.sqrt(variance):.1f}",
                f"{100 * share:z.0f} ± {100 * error:.0f}" if statuses else "",
                mean(rows, "seconds", 1, 0),
                ", ".join(f"{status} ×{n}" if len(statuses) > 1 else status for status, n in statuses.items()),
            ]
        )
        shorts = [row.get("short_retrain") or {} for row in rows]
        if all(short.get("accuracy") is not None for short in shorts):
            gain, full = np.mean([row["gains"] for row in rows], axis=0)
            gain += statistics.mean(short["lead"] for short in shorts)
            cells = mean(shorts, "accuracy"), f"{100 * (gain - full):+z.1f}", f"{100 * gain / full:z.0f}"
            body.append([request, "short retrain of that time", "", *cells, mean(shorts, "seconds", 1, 0), ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in body)


def main() -> None:
    parser = arguments(__doc__, data="the config's images")
    parser.add_argument("config", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--checkpoints", type=Path, help="a folder that keeps this config's originals and retrains")
    parser.add_argument("--only-default", action="store_true", help="leave out the config's other methods")
    args = parser.parse_args()
    use_compilation_cache()

    config, out = read_config(args.config), args.out or RESULTS / f"{args.config.stem}.json"
    if args.only_default:
        config = config.model_copy(update={"methods": [entry for entry in config.methods if entry.name == DEFAULT]})
    settings = config.model_dump(mode="json", exclude_none=True)
    earlier: dict[str, Any] = json.loads(out.read_text()) if out.exists() else {"config": settings, "runs": []}
    if earlier.get("config") != settings:
        parser.error(f"{out} holds runs of another config. Delete it, or pass --out.")
    runs = earlier["runs"]
    finished = {(run["seed"], run["request"]) for run in runs}
    for seed in args.seeds:
        if not (missing := [name for name in REQUESTS if (seed, name) not in finished]):
            continue
        split = config.seeded(seed).split(args.data, progress=False)
        for name in missing:
            methods = compared(config.seeded(seed), split, name, args.checkpoints)
            runs.append({"seed": seed, "request": name, "methods": methods})
            record(out, {"config": settings, "runs": runs})
    print(table([run for run in runs if run["seed"] in args.seeds]))


if __name__ == "__main__":
    main()
