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


def checked_losses(name: str, values: Any, wanted: str, axes: int, *, shape: str = "", sign: str) -> np.ndarray:
    """In float64: an array with that many axes, and at least one value, none of them negative or NaN.

    Args:
        wanted: That shape in words.
        shape, sign: The remedies for another shape, and for a negative value.
    """
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be {wanted}: {error}") from error
    if array.ndim != axes or not array.size:
        raise InputError(f"{name} must be {wanted}, not of shape {array.shape}. {shape}".rstrip())
    if len(wrong := array[~(array >= 0)]):
        remedy = "Check that the model has not diverged." if np.isnan(wrong).any() else sign
        raise InputError(f"{name} holds {listed(wrong)}, but must be at least 0. {remedy}")
    return array


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if getattr(value, "shape", ()) or value not in tuple(choices):
        raise InputError(f"{name} must be one of {listed(choices, len(choices))}, not {value!r}.")
