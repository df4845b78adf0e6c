"""The most memory that is in use during a call."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import psutil

_EVERY_SECONDS = 0.005


@contextlib.contextmanager
def peak_memory() -> Iterator[dict[str, Any]]:
    """On leaving, the dict has the peaks of this process, and of its fullest device if JAX counts that.

    They are sampled, since the system's and JAX's own peaks are those of the whole process and never fall.
    """
    process, done = psutil.Process(), threading.Event()
    host, device, earlier = 0, 0, _device_counts("peak_bytes_in_use")

    def sample() -> None:
        nonlocal host, device
        host, device = max(host, process.memory_info().rss), max(device, *_device_counts("bytes_in_use"))

    def watch() -> None:
        while not done.wait(_EVERY_SECONDS):
            sample()

    peaks: dict[str, Any] = {}
    sample()
    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()
    sample()
    # A device's own peak is exact, and is this call's if it rose.
    risen = [now for then, now in zip(earlier, _device_counts("peak_bytes_in_use"), strict=True) if now > then]
    peaks.update(peak_host_bytes=host, peak_device_bytes=max([device, *risen]) or None)


def _device_counts(name: str) -> list[int]:
    return [(device.memory_stats() or {}).get(name, 0) for device in jax.local_devices()]
