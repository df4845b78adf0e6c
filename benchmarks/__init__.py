"""Benchmarks. `python -m benchmarks --help` runs them as a suite, and each module also runs alone."""

from time import perf_counter

# Taken before any other import, so that a run's wall time includes loading JAX.
STARTED = perf_counter()
