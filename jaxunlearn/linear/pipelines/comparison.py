"""Whether two fits of a pipeline have learnt the same, apart from the weights of the last step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from jaxunlearn.checkpoint.estimators import state_digest
from jaxunlearn.core.data import batches
from jaxunlearn.linear.pipelines.settings import SELF_TUNING, is_search, named, nesting

_PARTS = ("steps", "transformer_list", "_tfidf")
_INCIDENTAL = ("_stop_words_id", "refit_time_", "_sklearn_version")
_WEIGHTS = ("coef_", "intercept_")


def first_difference(first: Any, second: Any, *, whole: bool, excused: Sequence[Any] = ()) -> str | None:
    """The name of an attribute that differs."""
    last = nesting(second)[-1]
    comparison = _Comparison(whole, (*excused, *(() if type(last) in SELF_TUNING else (last,))))
    return next(comparison.differences(first, second, "", ""), None)


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """
    Attributes:
        whole: Compare all that the steps hold. Otherwise only the public attributes that both have learnt count, and
            only as far as the order of the rows and the machine have no say in them.
        excused: Steps of the second that need not agree.
    """

    whole: bool
    excused: tuple[Any, ...]

    def differences(self, first: Any, second: Any, step: str, attribute: str) -> Iterator[str]:
        where = f"{attribute} of the step {step!r}" if step else attribute
        if any(second is each for each in self.excused):
            return
        if isinstance(second, BaseEstimator):
            if type(first) is not type(second):
                yield f"kind of the step {step!r}"
                return
            ours, theirs = self._learnt(first), self._learnt(second)
            if self.whole and ours.keys() != theirs.keys():
                yield f"attributes of the step {step!r}"
            for name in sorted(ours.keys() & theirs.keys()):
                yield from self.differences(ours[name], theirs[name], step, name)
        elif isinstance(second, dict) and isinstance(first, dict):
            keys = [key for key in second if not (attribute == "cv_results_" and _is_incidental(key, self.whole))]
            if first.keys() != second.keys():
                yield where
            elif attribute != "vocabulary_" or first != second:
                for key in keys:
                    yield from self.differences(first[key], second[key], step, attribute)
        elif _is_listing(second) and _is_listing(first):
            ours, theirs = (each.tolist() if isinstance(each, np.ndarray) else each for each in (first, second))
            if len(ours) != len(theirs):
                yield where
                return
            if isinstance(second, tuple) and len(second) > 1 and hasattr(second[1], "fit"):
                step = named(step, str(second[0]))
            for pair in zip(ours, theirs, strict=True):
                yield from self.differences(*pair, step, attribute)
        elif not self._same(first, second):
            yield where

    def _learnt(self, estimator: Any) -> dict[str, Any]:
        left_out = _INCIDENTAL + (_WEIGHTS if type(estimator) in SELF_TUNING else ())
        held = {name: value for name, value in vars(estimator).items() if name not in left_out}
        if self.whole:
            return held
        if is_search(estimator) or type(estimator) in SELF_TUNING:
            return {name: held[name] for name in ("cv_results_", "best_estimator_", "C_", "alpha_") if name in held}
        learnt = [name for name in held if name.endswith("_") and name[0] != "_" and not name.startswith("n_iter")]
        return {name: held[name] for name in (*learnt, *_PARTS) if name in held}

    def _same(self, first: Any, second: Any) -> bool:
        if batches.is_sparse(first) or batches.is_sparse(second) or not all(map(_is_numeric, (first, second))):
            if isinstance(second, str | slice | None):
                return isinstance(first, str | slice | None) and first == second
            return not self.whole or first is second or state_digest(first) == state_digest(second)
        ours, theirs = np.asarray(first), np.asarray(second)
        if ours.shape != theirs.shape or "f" not in (ours.dtype.kind, theirs.dtype.kind):
            return np.array_equal(ours, theirs)
        tolerance = 1e-10 if self.whole else 1e-3 if theirs.dtype.itemsize < 8 else 1e-6
        # A mean of zero is all rounding error, so the tolerance cannot be only relative.
        floor = 1e-13 if self.whole else tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
        return bool(np.allclose(ours, theirs, rtol=tolerance, atol=floor, equal_nan=True))


def _is_incidental(key: str, whole: bool) -> bool:
    return key.endswith("_time") or key.startswith("param_") if whole else not key.startswith("mean_test_")


def _is_listing(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "OU"
    return isinstance(value, list | tuple)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")
