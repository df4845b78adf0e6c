"""The store's fit and requests, in a process and as whole commands, beside the release's and a refit by scikit-learn.

Run: python -m benchmarks.store
For the release: git archive --prefix=release/ 2b2b0c2 jaxunlearn | tar -x, and then add --release release
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.record import ROOT, RSS_UNIT, arguments, positive, record

ROLES = {"target": "label", "id": "row", "subject": "person"}
LATER_ROWS, MANY = 100, 1000
# A request of the release needs 2 GB for each million rows.
MOST_RELEASE_ROWS = 2_000_000
# Linux starts a child's peak memory at its parent's, and this one holds JAX and the table. So a bare one goes between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
_ROWS_AT_ONCE = 500_000
_WORDS = 20_000


def generated(numbers: int, categories: tuple[int, ...], classes: int, words: int = 0) -> Callable[..., dict[str, Any]]:
    """A maker of columns whose label follows from all of them. With `words`, one is a text of so many."""

    def columns(rows: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        effects, made = np.random.default_rng(0), {}
        scores = rng.gumbel(size=(len(rows), classes))
        for number in range(numbers):
            values = rng.standard_normal(len(rows))
            made[f"number{number}"] = np.round(40 + 10 * values, 2)
            scores += values[:, None] * effects.normal(size=classes) * (3 / numbers) ** 0.5
        for number, count in enumerate(categories):
            codes = rng.integers(count, size=len(rows))
            made[f"category{number}"] = pa.array([f"kind-{_spelt(at)}" for at in range(count)]).take(codes)
            scores += effects.normal(size=(count, classes))[codes] / 3
        if words:
            drawn = (_WORDS ** rng.random((words, len(rows)))).astype(int)  # Zipf's law
            spellings = pa.array([_spelt(at) for at in range(_WORDS)])
            made["note"] = pc.binary_join_element_wise(*map(spellings.take, drawn), " ")
            scores += effects.normal(size=(_WORDS, classes))[drawn].sum(axis=0) / 3
        return made | {"label": pa.array([f"class-{_spelt(at)}" for at in range(classes)]).take(scores.argmax(axis=1))}

    return columns


def _spelt(number: int) -> str:
    return "".join(chr(97 + number // 26**place % 26) for place in (3, 2, 1, 0))


# With the rows of a person, and whether those stand together.
SHAPES = {
    "census": (generated(6, (9, 16, 7, 15, 6, 5, 2, 42), 2), 3, True),
    "orders": (generated(30, (400, 60, 4), 4), 20, False),
    "notes": (generated(4, (5, 12), 2, words=12), 3, True),
}


def write_table(path: Path, rows: int, shape: str = "census", first: int = 0) -> None:
    columns, each, together = SHAPES[shape]

    def pieces() -> Iterator[Any]:
        for start in range(first, first + rows, _ROWS_AT_ONCE):
            ids = np.arange(start, min(start + _ROWS_AT_ONCE, first + rows))
            people = ids // each if together or first else ids % (rows // each)
            keys = {"row": ids, "person": np.char.add("P", people.astype(str))}
            yield pa.table(keys | columns(ids, np.random.default_rng([1, start])))

    with path.open("wb") as file:
        for number, piece in enumerate(pieces()):
            pyarrow.csv.write_csv(piece, file, pyarrow.csv.WriteOptions(include_header=not number))


def launched(library: Path, *words: Any) -> tuple[dict[str, float], list[str]]:
    """Python with that copy of jaxunlearn: its time and memory, and the lines that it printed."""
    line = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, "-P", *map(str, words)]
    variables = os.environ | {"PYTHONPATH": str(library.absolute())}
    *printed, last = subprocess.check_output(line, env=variables, text=True).splitlines()
    seconds, used, peak = last.split()
    return {"seconds": float(seconds), "processor_seconds": float(used), "peak": int(peak) * RSS_UNIT}, printed


def in_process(library: Path, job: str, **given: Any) -> dict[str, Any]:
    whole, printed = launched(library, Path(__file__).with_name("store_process.py"), job, json.dumps(given))
    return json.loads(printed[-1]) | {"whole": [whole]}


def served(library: Path, folder: Path, options: dict[str, Any], args: Namespace, many: list[str]) -> dict[str, Any]:
    """`many` is empty for the release, which is asked only for a fit and for single people."""
    table, later, store = folder / "table.csv", folder / "later.csv", folder / "stores" / "store"
    people = [f"P{number}" for number in range(args.repeats + 1)]
    paths = {"table": str(table), "later": str(later), "folder": str(store)}
    process = in_process(library, "store", **paths, people=people, many=many, **options)
    shutil.rmtree(store.parent)
    flags = [word for name, value in options.items() for word in (f"--{name}", *np.atleast_1d(value))]
    asked: list[tuple[Any, ...]] = [("fit", "fit", table, "--store", store, *flags)]
    asked += [("forget one", "forget", store, "--subjects", name) for name in people]
    if many:
        asked += [("add", "add", store, later), ("forget many", "forget", store, "--subjects", *many)]
        # It ends with an error unless the model is the one that training on the remaining rows gives.
        asked += [("log", "log", store), *[("verify --replay", "verify", store, "--replay")] * args.replay]
    commands: dict[str, list[Any]] = {}
    for name, *words in asked:
        commands.setdefault(name, []).append(launched(library, "-m", "jaxunlearn", *words)[0])
    shutil.rmtree(store.parent)
    return {"process": process, "commands": commands}


def run(folder: Path, model: str, shape: str, rows: int, args: Namespace) -> dict[str, Any]:
    write_table(folder / "table.csv", rows, shape)
    write_table(folder / "later.csv", LATER_ROWS, shape, first=rows)
    text = ["note"] if shape == "notes" else []
    options = ROLES | {"model": model} | ({"text": text} if text else {})
    many = [f"P{args.repeats + 1 + at}" for at in range(min(MANY, rows // 100))]
    found = {"model": model, "shape": shape, "rows": rows, "many": len(many), "added": LATER_ROWS}
    found |= served(ROOT, folder, options, args, many)
    if args.release is not None and not text and rows <= MOST_RELEASE_ROWS:  # it has no text columns
        found["release"] = served(args.release, folder, options, args, [])
    if model == "logistic":
        found["refit"] = in_process(ROOT, "refit", table=str(folder / "table.csv"), person="P0", text=text, **ROLES)
    return found


def case(text: str) -> tuple[str, str, int]:
    model, shape, rows = text.split(":")
    if shape not in SHAPES:
        raise ValueError(shape)
    return model, shape, positive(rows)


def main() -> None:
    parser = arguments(__doc__, "store", repeats=3)
    cases = [*(f"logistic:census:{10**power}" for power in (5, 6, 7)), "logistic:orders:1000000"]
    cases += ["logistic:notes:1000000", "sisa:census:1000000"]
    parser.add_argument("--cases", type=case, nargs="+", default=list(map(case, cases)), metavar="MODEL:SHAPE:ROWS")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="holds the release's package, to compare with")
    parser.add_argument("--replay", action="store_true", help="check the last store against a retrain")
    parser.add_argument("--resume", action="store_true", help="keep the runs that the result file has")
    args = parser.parse_args()
    runs = json.loads(args.out.read_text())["runs"] if args.resume and args.out.exists() else []
    done = {(each["model"], each["shape"], each["rows"]) for each in runs}
    for model, shape, rows in [each for each in args.cases if each not in done]:
        start = perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            # The run in a process fills this, so that the commands compile nothing, as a user's later ones do not.
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "compiled"))
            os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            runs.append(run(Path(folder), model, shape, rows, args))
        print(f"{model}, {rows:,} rows of {shape}: {perf_counter() - start:.0f} s", flush=True)
        record(args.out, {"runs": runs}, "pyarrow", "pandas")


if __name__ == "__main__":
    main()
