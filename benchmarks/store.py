"""The store's commands as a user runs them, start-up included, on a made-up table shaped like Adult.

Run: python -m benchmarks.store
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.record import RESULTS, RSS_UNIT, record
from jaxunlearn.experiment.timing import timed

CATEGORIES = (9, 16, 7, 15, 6, 5, 2, 42)
NUMBERS = 6
# Linux starts a child's peak memory at its parent's, and this one holds JAX and the table. So a bare one goes between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {"row": np.arange(rows), "person": np.char.add("P", (np.arange(rows) // 3).astype(str))}
    score = rng.logistic(size=rows)
    for number in range(NUMBERS):
        values = rng.standard_normal(rows)
        columns[f"number{number}"], score = np.round(40 + 10 * values, 2), score + values * rng.normal()
    for number, count in enumerate(CATEGORIES):
        codes, names = (
            rng.integers(count, size=rows),
            np.array([f"kind-{chr(97 + at // 26)}{chr(97 + at % 26)}" for at in range(count)]),
        )
        columns[f"category{number}"], score = names[codes], score + rng.normal(size=count)[codes] / 2
    pyarrow.csv.write_csv(pa.table(columns | {"label": np.where(score > 0, "yes", "no")}), path)


def command(*arguments: Any) -> dict[str, float]:
    line = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-m", "jaxunlearn", *map(str, arguments)]
    seconds, printed = timed(lambda: subprocess.check_output(line))
    return {"seconds": seconds, "peak": int(printed) * RSS_UNIT}


def run(folder: Path, rows: int, model: str, repeats: int, replay: bool) -> dict[str, Any]:
    table, people, samples = folder / "table.csv", folder / "people.txt", {}  # type: ignore[var-annotated]
    write_table(table, rows)
    many = min(1000, rows // 30)
    # The first turn fills the compilation cache on disk, as a user's first commands do.
    for turn in range(repeats + 1):
        store = folder / f"{model}-{rows}-{turn}"
        people.write_text("".join(f"P{number}\n" for number in range(10, 10 + many)))
        commands = {
            "fit": (
                "fit",
                table,
                "--store",
                store,
                "--target",
                "label",
                "--id",
                "row",
                "--subject",
                "person",
                "--model",
                model,
            ),
            "forget one": ("forget", store, "--subjects", f"P{turn}"),
            "forget many": ("forget", store, "--from-file", people),
            "log": ("log", store),
            "help": ("--help",),
        }
        for name, arguments in commands.items():
            samples.setdefault(name, []).append(command(*arguments))
    if replay:
        # It ends with an error unless the model is the one that training on the remaining rows gives.
        samples["verify --replay"] = [command("verify", store, "--replay")]
    return {"model": model, "rows": rows, "many": many, "commands": samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--models", nargs="+", default=["logistic", "sisa"])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--replay", action="store_true", help="check the last store against a retrain")
    parser.add_argument("--out", type=Path, default=RESULTS / "store.json")
    args, runs = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for model in args.models:
            for rows in args.rows:
                runs.append(run(Path(folder), rows, model, args.repeats, args.replay))
                print(runs[-1], flush=True)
    record(args.out, {"runs": runs}, "pyarrow")


if __name__ == "__main__":
    main()
