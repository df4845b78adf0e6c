"""The one stopwatch, for experiments and benchmarks alike."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import jax

from jaxunlearn.core.errors import require_count


@dataclasses.dataclass(frozen=True)
class Timing:
    """Wall-clock seconds of one callable.

    Attributes:
        first: The first call, which pays for whatever it is the first to compile or cache.
        samples: Every later call, in order.
        value: What the first call returned.
    """

    first: float
    samples: tuple[float, ...]
    value: Any = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> tuple[float, float]:
        """The quickest and the slowest sample."""
        return min(self.samples), max(self.samples)

    @property
    def typical(self) -> float:
        """The median, or the first call if it was the only one."""
        return self.median if self.samples else self.first

    def as_json(self) -> dict[str, Any]:
        if not self.samples:
            return {"first": self.first, "median": None, "spread": None, "samples": []}
        return {"first": self.first, "median": self.median, "spread": [*self.spread], "samples": [*self.samples]}


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its value.

    The clock stops when the device has finished every array in the value, taken as a pytree.
    `ju.unlearn` does its own waiting.
    """
    start = perf_counter()
    value = jax.block_until_ready(call())
    return perf_counter() - start, value


def measure(
    calls: Mapping[str, Callable[[int], Any]],
    *,
    repeats: int,
    around: Callable[[str, int], contextlib.AbstractContextManager[Any]] = lambda *_: contextlib.nullcontext(),
) -> dict[str, Timing]:
    """Time each callable `repeats + 1` times, passing 0 for the first call and then 1 to `repeats`.

    The callables take turns, so that a change in the machine's load falls on all of them alike. Each call runs
    inside `around(name, index)`, which is entered and left off the clock.
    """
    require_count("repeats", repeats, least=0)

    def once(name: str, index: int) -> tuple[float, Any]:
        with around(name, index):
            return timed(partial(calls[name], index))

    firsts = {name: once(name, 0) for name in calls}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(1, repeats + 1):
        for name in calls:
            samples[name].append(once(name, index)[0])
    return {name: Timing(first, tuple(samples[name]), value) for name, (first, value) in firsts.items()}


@contextlib.contextmanager
def cache_hits() -> Iterator[list[str]]:
    """Counts programs loaded from the compilation cache on disk, which make a first call look quicker."""
    hits = []

    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(listen)
