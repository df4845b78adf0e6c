"""SIGKILL at random moments of `add`, `forget` and the migration from format 1, and what the store is afterwards.

Run: python -m benchmarks.store_kills
The stores to migrate are the small samples in tests/store/format_1. For larger ones, let the release write them:
git archive --prefix=release/ 2b2b0c2 jaxunlearn | tar -x, and then add --release release
"""

import contextlib
import dataclasses
import json
import logging
import multiprocessing
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pandas as pd

from benchmarks import store_oracle as oracle
from benchmarks.record import ROOT, arguments, positive, record
from jaxunlearn.core.errors import UnlearningError
from jaxunlearn.store import store as stores
from jaxunlearn.store.store import Store

ACTIONS = ("add", "forget", "migration")
PHASES = ("computing", "writing", "moving files in", "erasing the earlier files", "finished")
SEGMENTS = 4

_OPTIONS: dict[str, dict[str, int]] = {"logistic": {}, "sisa": {"shards": 3, "slices": 2, "epochs": 2}}
# The share of the kills that is aimed at each phase. By time alone, most would come before the first write.
_AIMS = (0.08, 0.32, 0.25, 0.33, 0.02)
_REQUEST = "killed"
_PATIENCE = 300
# The victims are forked from a process that has imported these, and has started none of JAX's threads.
_WARM = [
    *(
        f"jaxunlearn.store.{name}"
        for name in ("requests.additions", "requests.erasures", "models.linear", "models.sisa")
    ),
    *("benchmarks.record", "benchmarks.store_oracle", "unittest.mock"),
    *("jaxunlearn.linear.model", "jaxunlearn.checkpoint.storage", "orbax.checkpoint"),
]


@dataclasses.dataclass
class Case:
    """A store, a request to it, and what that should leave.

    Attributes:
        asked: The name of the store's method, and its arguments.
        marks: Of those who have a receipt: before the request, and after it.
        seconds: How long each phase takes.
    """

    folder: Path
    asked: tuple[str, dict[str, Any]]
    rows: pd.DataFrame
    probabilities: np.ndarray
    tolerance: float
    marks: tuple[list[Any], list[Any]]
    seconds: list[float] = dataclasses.field(default_factory=list)


def serve(folder: Path, asked: tuple[str, dict[str, Any]], rows: int) -> Any:
    with _in_segments(rows):
        return getattr(Store(folder), asked[0])(**asked[1], request_id=_REQUEST)


def victim(folder: Path, asked: tuple[str, dict[str, Any]], rows: int, pipe: Any) -> None:
    """It says when each phase begins, the last by its receipt's hash, and then waits to be killed."""
    awaited = [("os.mkdir", "arrays-"), ("os.rename", "sealed-"), ("os.rename", "manifest.json")]

    def watch(event: str, values: tuple[Any, ...]) -> None:
        if awaited and event == awaited[0][0] and Path(values[0]).name.startswith(awaited[0][1]):
            pipe.send(awaited.pop(0)[1])

    jax.config.update("jax_compilation_cache_dir", str(folder.parent / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    sys.addaudithook(watch)
    pipe.send("started")
    pipe.send(serve(folder, asked, rows).hash)
    time.sleep(_PATIENCE)


def killed(case: Case, folder: Path, phase: int, delay: float) -> tuple[list[str], list[float]]:
    """Kill the request so long after that phase begins. Returns all that it said, and when up to then."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(case.folder, folder)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_WARM)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=victim, args=(folder, case.asked, len(case.rows), theirs))
    process.start()
    theirs.close()
    heard, times = list[str](), []
    try:
        while len(heard) <= phase:
            if not ours.poll(_PATIENCE):
                raise TimeoutError(f"The request has not got past {PHASES[len(heard) - 1]}.")
            heard.append(ours.recv())
            times.append(time.perf_counter())
        time.sleep(delay)
    finally:
        process.kill()
        process.join()
    if process.exitcode != -signal.SIGKILL:
        raise RuntimeError(f"The request ended by itself, with the status {process.exitcode}.")
    with ours, contextlib.suppress(EOFError):
        while True:
            heard.append(ours.recv())
    return heard, times


def phase_of(case: Case, folder: Path) -> str:
    """From the files that the kill left."""
    before, now = (set(_files(each)) for each in (case.folder, folder))
    if _manifest(folder) != _manifest(case.folder):
        return PHASES[3] if _strays(folder) or len(list(folder.glob("arrays-*"))) > 1 else PHASES[4]
    if any(path.parts[0] == "parts" for path in now - before):
        return PHASES[2]
    return PHASES[1] if len(list(folder.glob("arrays-*"))) > 1 else PHASES[0]


def faults(case: Case, folder: Path, acknowledged: str | None, recover: Callable[[Store], Any]) -> Iterator[str]:
    """What is wrong after one command that only reads, and after the request has been sent again."""
    store, earlier = Store(folder), Store(case.folder).log()
    swapped = _manifest(folder) != _manifest(case.folder)
    recover(store)
    if found := oracle.traces(folder, case.marks[swapped]):
        yield f"traces remain of {found}"
    if not swapped and _files(folder) != _files(case.folder):
        yield "the files are not as before"
    yield from store.verify()
    last = store.log()[-1]
    if acknowledged not in (None, last.hash):
        yield "an acknowledged request is lost"
    receipt = serve(folder, case.asked, len(case.rows))
    if store.log() != [*earlier, receipt] or (swapped and receipt != last):
        yield "the receipts are not the earlier ones and one more"
    if not oracle.stored_rows(folder).equals(case.rows):
        yield "the rows are not those that were asked for"
    if (error := abs(store.predict(case.rows[::7][:100]).probabilities - case.probabilities).max()) > case.tolerance:
        yield f"the probabilities are off by {error:.1e}"
    if not swapped:
        yield from store.verify()
        yield from (f"the retry left a trace of {each}" for each in oracle.traces(folder, case.marks[True]))
    yield from (f"{each} is left over" for each in _strays(folder))


def cases(work: Path, model: str, action: str, rows: int, count: int, release: Path | None) -> Iterator[Case]:
    folder, erased = work / f"{model}-{action}", list[Any]()
    if action != "migration":
        table, erased = _served(folder, model, rows)
    elif release is not None:
        table, erased = _served_by_release(folder, model, rows, release)
    else:
        table = oracle.stored_rows(shutil.copytree(ROOT / "tests/store/format_1" / model, folder))
    # First those who have the most that is theirs alone, from every segment and from the rows that came later.
    odd = table["customer"][table["city"].map(table["city"].value_counts()) <= 2].unique()[::-1].tolist()
    expected: Any
    for number in range(count):
        if action == "add" or (action == "migration" and number % 3 == 2):
            # The last is so large that all rows are dealt into segments again.
            new = oracle.loans(rows // 10 if 0 < number == count - 1 else 2 + 2 * number, 2 * rows * (number + 1))
            asked, after, marks = {"table": new[table.columns], "allow_new": True}, pd.concat([table, new]), []
        else:
            gone = table["customer"].isin(people := odd[number % len(odd) :: max(count, len(odd) // (number + 1))])
            asked, after = {"subjects": people}, table[~gone]
            marks = oracle.marks_of(table[gone], after)
            if oracle.traces(folder, marks) != marks or not marks:
                raise RuntimeError("The search for traces does not find the rows while they are in the store.")
        after = oracle.in_order(after[table.columns])
        if model == "logistic":
            expected, tolerance = oracle.probabilities(after, after[::7][:100]), 1e-6
        else:
            saved = json.loads(next(folder.glob("arrays-*/settings.json")).read_bytes())
            # A network's first weights go by the order of the columns.
            ordered = after[[*oracle.ROLES.values(), *saved["coding"]["encoder"]["columns"]]]
            fresh = _fit(ordered, work / f"fresh-{action}-{number}", model, saved["settings"]["options"])
            expected, tolerance = fresh.predict(after[::7][:100]).probabilities, 0
        name = "add" if "table" in asked else "forget"
        yield Case(folder, (name, asked), after, expected, tolerance, (erased, erased + marks))


def run(work: Path, model: str, action: str, kills: int, rows: int, seed: int, release: Path | None) -> dict[str, Any]:
    rng, folder = np.random.default_rng([seed, ACTIONS.index(action)]), work / "killed"
    own = list(cases(work, model, action, rows, min(-(-kills // 4), 6 if model == "logistic" else 3), release))
    recoveries: list[Callable[[Store], Any]] = [
        Store.log,
        Store.verify,
        lambda store: store.erased(id="any"),
        lambda store: store.preview(subjects=own[0].rows["customer"].iloc[-1:], skip_unknown=True),
    ]
    for case in own:
        case.seconds = [*np.diff(killed(case, folder, len(PHASES) - 1, 0)[1]), 0]
    segments, phases, found = len(_manifest(folder)["segments"]), Counter[str](), []
    for number in range(kills):
        case, aim = own[number % len(own)], rng.choice(len(PHASES), p=_AIMS)
        heard, _ = killed(case, folder, aim, rng.random() * case.seconds[aim])
        acknowledged = heard[-1] if len(heard) == len(PHASES) else None
        phases[phase := phase_of(case, folder)] += 1
        # The timed request may have been slower or quicker. If a few kills overshoot, they cover the whole phase.
        case.seconds[aim] *= 0.7 if len(heard) > aim + 1 else 1.05
        try:
            problems = list(faults(case, folder, acknowledged, recoveries[rng.integers(len(recoveries))]))
        except UnlearningError as error:
            problems = [str(error)]
        found += [{"kill": number, "phase": phase, "problems": problems}] if problems else []
    counts = {phase: phases[phase] for phase in PHASES}
    sizes = {"rows": len(own[-1].rows), "segments": segments}
    return {"model": model, "action": action, **sizes, "kills": kills, "phases": counts, "faults": found}


def _served(folder: Path, model: str, rows: int) -> tuple[pd.DataFrame, list[Any]]:
    """The rows of a store that has served an erasure and an addition, and the marks of those whom it erased."""
    table, new = oracle.loans(rows), oracle.loans(2, rows + 20 - rows % 20)
    store = _fit(table, folder, model, _OPTIONS[model])
    store.forget(subjects=table["customer"][0])
    with _in_segments(rows):
        store.add(new, allow_new=True)
    return pd.concat([table[2:], new], ignore_index=True), oracle.marks_of(table[:2], table[2:])


def _served_by_release(folder: Path, model: str, rows: int, release: Path) -> tuple[pd.DataFrame, list[Any]]:
    table = oracle.loans(rows).drop(columns="note")
    table.to_parquet(path := folder.with_suffix(".parquet"))
    code = (
        "import jaxunlearn as ju; "
        f"store = ju.store.fit({str(path)!r}, {str(folder)!r}, model={model!r}, **{oracle.ROLES | _OPTIONS[model]}); "
        f"store.forget(subjects=[{table['customer'][0]!r}])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=release, check=True)
    if _manifest(folder)["store_format"] != 1:
        raise SystemExit(f"{release} does not hold the release's package, which writes format 1.")
    return table[2:], oracle.marks_of(table[:2], table[2:])


def _fit(table: pd.DataFrame, folder: Path, model: Any, options: dict[str, Any]) -> Store:
    keywords: dict[str, Any] = oracle.ROLES | options | {"text": ["note"] if "note" in table else []}
    with _in_segments(len(table)):
        return stores.fit(table, folder, model=model, **keywords)


def _in_segments(rows: int) -> Any:
    """So that even a small store has several. At the default size this is about what the library does anyway."""
    return mock.patch("jaxunlearn.store.data.segments.LEAST_ROWS", int(rows / (SEGMENTS + 0.2)))


def _manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "manifest.json").read_bytes())


def _files(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _strays(folder: Path) -> list[str]:
    """The files that the manifest does not list."""
    manifest = _manifest(folder)
    known = {"manifest.json", ".jaxunlearn.lock", *(f"{manifest['folder']}/{name}" for name in manifest["files"])}
    known |= {f"parts/{name}" for name in manifest.get("parts", ())}
    return sorted({path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - known)


def main() -> None:
    parser = arguments(__doc__, "store_kills")
    parser.add_argument("--kills", type=positive, default=1000)
    parser.add_argument("--sisa", type=float, default=0.06, help="the share of them that hit a SISA store")
    parser.add_argument("--rows", type=positive, default=12_600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--release", type=Path, help="a folder with the package as it was released")
    args, runs = parser.parse_args(), []
    logging.getLogger("jaxunlearn").setLevel(logging.ERROR)
    sisa = round(args.sisa * args.kills)
    with tempfile.TemporaryDirectory() as work:
        for model, total in (("logistic", args.kills - sisa), ("sisa", sisa)):
            for action, kills in zip(ACTIONS, map(len, np.array_split(np.arange(total), len(ACTIONS))), strict=True):
                if kills:
                    runs.append(run(Path(work).resolve(), model, action, kills, args.rows, args.seed, args.release))
                    print(runs[-1], flush=True)
    record(args.out, {"runs": runs}, "pyarrow", "scikit-learn")
    if any(each["faults"] for each in runs):
        raise SystemExit("Some kills left a fault.")


if __name__ == "__main__":
    main()
