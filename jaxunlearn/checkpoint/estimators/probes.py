"""Made-up rows and what estimators answered for them, to see whether another scikit-learn reads them rightly.

The rows are random numbers, and categories and words that the estimators hold anyway. None is a row of the data.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.checkpoint.estimators.state import held_by
from jaxunlearn.core.errors import StorageError

_ROWS, _MOST_CELLS, _WORDS = 32, 2**16, 5
_METHODS = ("predict", "predict_proba", "decision_function")


class Form(NamedTuple):
    """Of the rows: a matrix of that width, a frame with those columns or, with neither, a list of texts."""

    width: int | None
    names: list[Any] | None
    dtypes: list[str]


def probes_of(estimators: Sequence[Any], form: Form) -> list[Any]:
    """Plain values and arrays for `repeats`. Empty if the estimators take no made-up rows, as a custom step may not."""
    try:
        rows = _made_up(estimators, form)
        return [rows, _answers(estimators, rows, form)]
    except Exception:  # Whatever a step raises, the estimators are still saved for this version.
        return []


def require_repeated(estimators: Sequence[Any], form: Form, probes: Sequence[Any], where: Any, version: str) -> None:
    if not repeats(estimators, form, probes):
        raise StorageError(
            f"{where} holds estimators of scikit-learn {version}, and this version does not repeat their stored "
            f"answers. Install scikit-learn=={version}, or fit again on the rows that remain."
        )


def repeats(estimators: Sequence[Any], form: Form, probes: Sequence[Any]) -> bool:
    """Whether they give the same answers now, to within the rounding of single precision."""
    try:
        rows, expected = probes
        return all(map(_is_near, _answers(estimators, rows, form), expected))
    except Exception:  # There are no probes, or an attribute has been renamed.
        return False


def _answers(estimators: Sequence[Any], rows: Any, form: Form) -> list[dict[str, np.ndarray]]:
    if form.names is not None:
        import pandas as pd

        columns = zip(form.names, rows, form.dtypes, strict=True)
        rows = pd.DataFrame({name: pd.Series(cells).astype(dtype) for name, cells, dtype in columns})
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [
            {method: np.asarray(getattr(each, method)(rows.copy())) for method in _METHODS if hasattr(each, method)}
            for each in estimators
        ]


def _is_near(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> bool:
    return all(
        found[method].shape == then.shape
        and np.allclose(found[method], then, 1e-5, 1e-6 * np.median(np.abs(np.nan_to_num(then))), equal_nan=True)
        if then.dtype.kind == "f"
        else np.array_equal(found[method], then)
        for method, then in expected.items()
    )


def _made_up(estimators: Sequence[Any], form: Form) -> Any:
    rng, width = np.random.default_rng(0), form.width or len(form.dtypes) or 1
    count = min(_ROWS, max(2, _MOST_CELLS // width))
    # Of many sizes, since the columns' own are not known; and positive, for counts and logarithms.
    numbers = (10 ** rng.uniform(-2, 5, (count, 1)) * rng.random((count, width))).astype(np.float32)
    numbers[::2] = rng.permuted(numbers, axis=0)[::2] if count > 2 else numbers[::2]
    if form.width is not None:
        return numbers
    by_column, categories, words = _known_values(estimators)
    texts = [" ".join(rng.choice(words or ["word"], _WORDS)) for _ in range(count)]
    if form.names is None:
        return texts

    def column(at: int, name: Any, dtype: str) -> list[Any]:
        if name in by_column or dtype.startswith(("str", "object", "category")):
            pool = by_column.get(name) or categories[:count] + texts[: count if words or not categories else 0]
            return [pool[place] for place in rng.integers(len(pool), size=count)]
        if dtype.lower().startswith("float"):
            return list(numbers[:, at].tolist())
        whole = numbers[:, at].astype(np.int64)
        return list(
            (whole % 2 if dtype.startswith("bool") else whole % 128 if "8" in dtype else whole % 2**15).tolist()
        )

    return [column(at, name, dtype) for at, (name, dtype) in enumerate(zip(form.names, form.dtypes, strict=True))]


def _known_values(estimators: Sequence[Any]) -> tuple[dict[Any, list[Any]], list[str], list[str]]:
    """The first's categories by column, those texts that it knows as categories of no named column, and its words."""
    by_column, categories, words = {}, [], []
    for settings in (vars(part) for part in held_by(estimators[0]) if hasattr(type(part), "fit")):
        words += [word for word in list(settings.get("vocabulary_", ()))[:1000] if isinstance(word, str)]
        for at, own in enumerate(settings.get("categories_", ())):
            values = [value for value in own.tolist() if isinstance(value, str | int | float) and value == value]
            if "feature_names_in_" in settings:
                by_column[settings["feature_names_in_"][at]] = values
            else:
                categories += [value for value in values if isinstance(value, str)]
    return {name: values for name, values in by_column.items() if values}, categories, words
