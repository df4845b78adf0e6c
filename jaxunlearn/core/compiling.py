"""Hearing of each program that XLA compiles."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def after_compiling(call: Callable[[float], Any]) -> Iterator[None]:
    """Calls with the seconds that each program took to compile, or to load from the cache. Tracing is not counted."""

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            call(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
