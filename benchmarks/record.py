"""What every benchmark does with its figures."""

import json
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from jaxunlearn.experiment.environment import environment

RESULTS = Path(__file__).parent / "results"


def record(path: Path, figures: dict[str, Any], *packages: str) -> None:
    """Write the figures with the hardware and the versions, those of further `packages` included."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**environment(*packages), **figures}, indent=1, allow_nan=False) + "\n")


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return bytes_of(resource.getrusage(resource.RUSAGE_SELF))


def bytes_of(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a fresh process, whose peak memory and compiled programs are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def against(name: str, figure: float, must: float, aim: float) -> dict[str, Any]:
    """Print a speed-up beside its targets."""
    verdict = "reaches the aim" if figure >= aim else "reaches the minimum" if figure >= must else "FALLS SHORT"
    print(f"{name}: {figure:.1f}x (minimum {must:g}, aim {aim:g}): {verdict}")
    return {"name": name, "speed_up": figure, "minimum": must, "aim": aim}
