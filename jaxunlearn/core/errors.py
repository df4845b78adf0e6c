"""Every error that the library raises on purpose, and the checks that settings share."""

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np


class UnlearningError(Exception):
    """Base of every error that jaxunlearn raises on purpose."""


class InputError(UnlearningError, ValueError):
    """Data, a file or a setting is not valid."""


class RequestError(InputError):
    """A request is malformed, or does not fit the data."""


class SourceError(InputError):
    """A streamed row cannot be read, or is not what it was."""


class UnsupportedError(UnlearningError):
    """A method cannot serve this model or request."""


class ForgettingError(UnlearningError):
    """A request missed its target or broke its utility budget.

    Attributes:
        result: What `unlearn` would have returned with `throw=False`.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class BudgetError(UnlearningError):
    """A request would overspend a certified model's budget."""


class SolverError(UnlearningError):
    """A numerical solve broke down."""


class StorageError(UnlearningError):
    """A checkpoint cannot be written or read."""


def listed(values: Iterable[Any], most: int = 5) -> str:
    """The first few values, quoted for a message."""
    items = list(values)
    shown = ", ".join(repr(item.item() if isinstance(item, np.generic) else item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def require_number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> None:
    """Require a finite number above 0 (or equal to it, with `zero`) and under `below`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value >= 0 if zero else value > 0) and value < below):
        upper = "" if below == math.inf else f" and below {below:g}"
        raise InputError(
            f"{name} must be a finite number {'of at least' if zero else 'above'} 0{upper}, not {value!r}."
        )


def require_count(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if value > most:
        raise InputError(f"{name} is {value:,}, over the limit of {most:,}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if getattr(value, "shape", ()) or value not in tuple(choices):
        raise InputError(f"{name} must be one of {listed(choices, len(choices))}, not {value!r}.")
