"""What every benchmark shares: its arguments, its processes, its memory, and the file that holds its figures."""

import argparse
import json
import multiprocessing
import resource
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import jax

from benchmarks import STARTED
from jaxunlearn.checkpoint.staging import replace_file
from jaxunlearn.experiment.results.environment import environment

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_FOLDER_OPTIONS = ("--data", "--model", "--checkpoints", "--release")
# Of the processes that `alone` has run.
_device_peaks: list[int] = []


def arguments(
    about: str | None, name: str | None = None, *, data: str | None = None, repeats: int | None = None
) -> argparse.ArgumentParser:
    """A parser with `--out`, whose default is the result called `name`; and with `--data` and `--repeats` if given."""
    parser = argparse.ArgumentParser(description=about, allow_abbrev=False)
    default = RESULTS / f"{name}.json" if name else None
    parser.add_argument("--out", type=Path, default=default, help="by default, a file in benchmarks/results")
    if data is not None:
        parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help=f"the folder that holds {data}")
    if repeats is not None:
        parser.add_argument("--repeats", type=positive, default=repeats, help="warm calls, after the first")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def record(path: Path, figures: dict[str, Any], *packages: str) -> None:
    """Write the figures with the command, its cost, the hardware and the versions, those of `packages` included."""
    spec = sys.modules["__main__"].__spec__
    run = {
        "command": command_line(spec.name, sys.argv[1:]) if spec else None,
        "seconds": perf_counter() - STARTED,
        "peak_host_bytes": max(peak_bytes(), peak_bytes(resource.RUSAGE_CHILDREN)),
        "peak_device_bytes": max([peak_device_bytes(), *_device_peaks]) or None,
    }
    write(path, json.dumps({**environment(*packages), "run": run, **figures}, indent=1, allow_nan=False) + "\n")


def write(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, text.encode())


def command_line(module: str, given: Sequence[str]) -> str:
    """The command as anyone could type it: with no `--out`, and no path of this machine."""
    words = iter([part for word in given for part in (word.split("=", 1) if word.startswith("--") else [word])])
    kept = []
    for word in words:
        if word in ("--out", *_FOLDER_OPTIONS):
            next(words)
            kept += [] if word == "--out" else [word, "FOLDER"]
        elif (path := Path(word)).is_absolute():
            kept.append(str(path.relative_to(ROOT)) if path.is_relative_to(ROOT) else path.name)
        else:
            kept.append(word)
    return shlex.join(["python", "-m", module, *kept])


def peak_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """The most memory that this process has held, or else the largest of its children."""
    return resource.getrusage(who).ru_maxrss * RSS_UNIT


def peak_device_bytes() -> int:
    """The most that JAX has held on any one device; 0 where it keeps no count, as on a CPU."""
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices())


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a fresh process, whose peak memory and compiled programs are its own.

    Do so before this process has grown or used JAX: Linux starts a child's peak at its parent's, and the first
    process to reach an accelerator keeps it.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        value, peak = pool.submit(_with_device_peak, function, *arguments).result()
    _device_peaks.append(peak)
    return value


def _with_device_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    return function(*arguments), peak_device_bytes()


def verdict(figure: float, must: float, aim: float) -> str:
    return "reaches the aim" if figure >= aim else "reaches the minimum" if figure >= must else "falls short"


def against(name: str, figure: float, must: float, aim: float) -> dict[str, Any]:
    """Print a speed-up beside its targets."""
    print(f"{name}: {figure:.1f}x (minimum {must:g}, aim {aim:g}): {verdict(figure, must, aim)}")
    return {"name": name, "speed_up": figure, "minimum": must, "aim": aim}
