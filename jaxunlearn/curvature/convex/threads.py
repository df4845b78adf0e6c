"""Sharing the cores between XLA, BLAS and the host's own passes."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

_T = TypeVar("_T")
_R = TypeVar("_R")

# Each holds the GIL between its calls to NumPy, so more would mostly wait.
_MOST_THREADS = 4


def one_blas_thread() -> Any:
    """Once woken, BLAS threads spin for a while and take a core from XLA."""
    return _thread_pools("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")


def on_threads(function: Callable[[_T], _R], items: Sequence[_T]) -> Iterator[_R]:
    """`map`, in order, so that a sum of the results has the same bits on any number of cores."""
    errors: Any = np.geterr()

    def call(item: _T) -> _R:
        with np.errstate(**errors):
            return function(item)

    _warm_allocator()
    with one_blas_thread():
        if (count := min(len(items), _cores(), _MOST_THREADS)) < 2:
            yield from map(function, items)
        else:
            with ThreadPoolExecutor(count) as pool:
                yield from pool.map(call, items)


@cache
def _warm_allocator() -> None:
    """Until a process has freed a large block, glibc returns each chunk's temporaries to the system.

    Faulting them in again more than doubles the time of a pass. This block is never touched, so it costs nothing.
    """
    np.empty(30 << 20, np.uint8)


def _cores() -> int:
    # joblib's count heeds a container's quota too, but importing it takes as long as a pass over a million rows.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _thread_pools(with_scipy: bool) -> ThreadpoolController:
    """It knows the libraries that are loaded by now, and SciPy brings a BLAS of its own."""
    return ThreadpoolController()
