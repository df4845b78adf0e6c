"""Cutting a count of rows into slices, for code that starts without JAX too."""

from collections.abc import Iterator


def spans(count: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` that cover `count` rows. No rows give one empty slice."""
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))
