"""Checks of the sizes that files and settings claim, made before anything is allocated."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxunlearn.core.errors import InputError

MOST_NESTING = 100
# Of anything that is done in turn: epochs, rounds or the steps of a search.
MOST_REPEATS = 1_000_000
# Along one axis: a layer's units, a model's classes, a vocabulary.
MOST_WIDTH = 2**24

# A container's share of memory, in version 2 and in version 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory() -> int:
    """The most bytes that this process could hold: the machine's memory, its container's, or what `ulimit` leaves."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        process = psutil.Process()
        held = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(cap - used)
    return min(limits)


def require_memory(what: str, size: int, remedy: str, *, error: type[Exception] = InputError) -> None:
    """Refuse `what`, of `size` bytes, if it could not be held in memory."""
    if size > (most := memory()):
        raise error(f"{what} would take {size:,} bytes, over the limit of {most:,}, which is the memory here. {remedy}")


def parsed(text: Any, loads: Callable[[Any], Any] = json.loads) -> Any:
    """`loads(text)`, but a ValueError if lists and tables nest so deeply that code which walks them would overflow."""
    with contextlib.suppress(RecursionError):
        level = [document := loads(text)]
        for _ in range(MOST_NESTING + 1):
            if not (nested := [each for each in level if isinstance(each, dict | list)]):
                return document
            level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"it is nested more deeply than the limit of {MOST_NESTING} levels")
