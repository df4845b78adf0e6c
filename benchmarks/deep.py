"""Run a network config over several seeds, and tabulate it. Seeds already in the results file are kept.

Run: python -m benchmarks.deep configs/class_removal.toml --data FOLDER --seeds 0 1 2
"""

import json
import logging
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.record import RESULTS, arguments, record
from jaxunlearn.cli.cache import use_compilation_cache
from jaxunlearn.experiment.config.file import read_config
from jaxunlearn.experiment.run import Experiment

# Each figure's heading, and which end of its range over the seeds is the bad one.
FIGURES = {
    "forgotten_class_accuracy": ("Class (worst)", max),
    "other_class_drop": ("Drop on others (worst)", max),
    "retain_accuracy": ("Retain", None),
    "forget_accuracy": ("Forget", None),
    "accuracy": ("Holdout", None),
    "recovered": ("Recovered", None),
}
ATTACKS = {"loss": "Loss", "lira_offline": "LiRA", "rmia": "RMIA", "u_lira": "U-LiRA"}


def missed(row: dict[str, Any]) -> bool:
    """Whether a class removal misses either figure on holdout rows, which no method has seen."""
    return row["forgotten_class_accuracy"] > 0.01 + 1e-9 or row["other_class_drop"] > 0.02 + 1e-9


def line(rows: list[dict[str, Any]]) -> dict[str, str]:
    """One method's cells, from its record at each seed."""
    first, removes_class = rows[0], "other_class_drop" in rows[0]
    cells = {"Method": first["label"] + (f" ({first['method']})" if first["label"] == "default" else "")}
    for key, (heading, worst) in FIGURES.items():
        if first.get(key) is not None and bool(worst) == removes_class:
            values = [100 * row[key] for row in rows]
            cells[heading] = f"{statistics.mean(values):.1f}" + (f" ({worst(values):.1f})" if worst else "")
    if removes_class:
        cells["Seeds met"] = f"{sum(not missed(row) for row in rows)}/{len(rows)}"
    if any(row["attack"] for row in rows):
        cells["Attack"] = f"{statistics.mean(row['attack']['accuracy'] for row in rows if row['attack']):.3f}"
    cells["Status"] = ", ".join(f"{status} ×{n}" for status, n in Counter(row["status"] for row in rows).items())
    if removes_class:
        cells["False ok"] = str(sum(row["status"] == "ok" and missed(row) for row in rows))
    if first["seconds"]:
        cells["Steps"] = " / ".join(str(row["diagnostics"].get("steps", "")) for row in rows).strip(" /")
        cells["Seconds"] = " / ".join(f"{row['seconds']['first']:.0f}" for row in rows)
        cells["Speed-up"] = " / ".join(f"{row['speedup']:.1f}" for row in rows)
    shorts = [row.get("short_retrain", {}) for row in rows]
    if all(each.get("accuracy") is not None for each in shorts):
        accuracy, wins = statistics.mean(each["accuracy"] for each in shorts), sum(each["wins"] for each in shorts)
        cells["Short retrain"] = f"{100 * accuracy:.1f}" + f", wins ×{wins}" * bool(wins)
    return cells


def audited(rows: list[dict[str, Any]]) -> dict[str, str]:
    """The same for a run with references: each attack's mean AUC, and the verdicts."""
    cells, audits = line(rows), [row["audit"] for row in rows]
    for name, heading in ATTACKS.items():
        aucs = [audit["attacks"][name]["unlearned"]["auc"]["value"] for audit in audits if name in audit["attacks"]]
        cells[heading] = f"{statistics.mean(aucs):.2f}" if aucs else ""
    verdicts = Counter(audit["verdict"] for audit in audits)
    return cells | {"Verdict": ", ".join(f"{verdict} ×{n}" for verdict, n in verdicts.most_common())}


def table(runs: list[dict[str, Any]]) -> str:
    cells_of = audited if runs[0]["config"].get("audit", {}).get("references") else line
    lines = [cells_of(list(rows)) for rows in zip(*(run["methods"] for run in runs), strict=True)]
    headings = list(dict.fromkeys(name for cells in reversed(lines) for name in cells))
    body = [headings, ["---"] * len(headings), *([cells.get(name, "") for name in headings] for cells in lines)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in body)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jaxunlearn").setLevel(logging.INFO)
    use_compilation_cache()

    config, out = read_config(args.config), args.out or RESULTS / f"{args.config.stem}.json"
    runs = {run["config"]["seed"]: run for run in json.loads(out.read_text())["runs"]} if out.exists() else {}
    settings = config.model_dump(mode="json", exclude_none=True)
    # A run from a config with no [audit] section did not record one.
    if any({"audit": settings["audit"]} | run["config"] != settings | {"seed": seed} for seed, run in runs.items()):
        parser.error(f"{out} holds runs of another config. Delete it, or pass --out.")
    for seed in args.seeds:
        if seed not in runs:
            runs[seed] = Experiment.load(config, args.data, seed=seed).run().results
            record(out, {"runs": list(runs.values())})
    print(table([runs[seed] for seed in args.seeds]))


if __name__ == "__main__":
    main()
