"""Revoked columns: taken out of a ColumnTransformer where that can be done, and otherwise blank in every input."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline

from jaxunlearn.checkpoint.estimators import held_by
from jaxunlearn.linear.pipelines.reading import Reading
from jaxunlearn.linear.pipelines.settings import is_search, is_skipped, nesting, selected, transformers
from jaxunlearn.training.estimators import blanking_steps

_NAME = "revoked"
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    SimpleImputer,
)
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)


def narrow(step: Any, rows: Any, revoked: list[int]) -> None:
    """Change an unfitted pipeline so that the transformers which read rows like `rows` lose those columns."""
    if is_search(step):
        if not _picks_columns([each for name, each in vars(step).items() if name.startswith("param_")]):
            narrow(step.estimator, rows, revoked)
    elif type(step) is Pipeline and _parts(step):
        first, *later = _parts(step)
        if not _picks_columns(later):
            narrow(first, rows, revoked)
    elif type(step) is FeatureUnion:
        for _, each in step.transformer_list:
            narrow(each, rows, revoked)
    elif type(step) is ColumnTransformer:
        entries = [_narrowed(entry, rows, revoked) for entry in step.transformers if entry[:2] != (_NAME, "drop")]
        # What an entry gives up must not fall to the remainder.
        named = {at for *_, columns in step.transformers for at in _chosen(rows, columns).tolist()}
        narrows = _is_by_column(step.remainder) and not _listing(step.remainder)
        if step.remainder != "drop" and (dropped := [at for at in revoked if narrows or at in named]):
            entries.append((_NAME, "drop", _keys(rows, dropped)))
        step.transformers = entries


def array_blanking(reading: Reading, revoked: list[int], blanks: tuple[Any, ...]) -> Callable[[Any], Any]:
    """An array that holds texts is one of objects, in which a column of texts must stay one."""
    values = np.array(blanks, object) if any(isinstance(each, str) for each in blanks) else 0
    return functools.partial(np.where, np.isin(np.arange(len(reading.order)), revoked), values)


def add_mask(estimator: Any, reading: Reading, revoked: list[int], blanks: tuple[Any, ...]) -> None:
    """Give a fitted pipeline a first step that blanks those columns, unless it is sure to ignore them as it is."""
    steps, coef = transformers(estimator), np.atleast_2d(nesting(estimator)[-1].coef_)
    if steps and not _reads(steps[0], reading, revoked):
        return
    by_column = all(type(each) in _SCALERS for step in steps for each in _parts(step))
    flags = any(getattr(each, "indicator_", None) for step in steps for each in _parts(step))
    if by_column and not flags and coef.shape[1] == len(reading.order) and not coef[:, revoked].any():
        return
    # Made of the standard library, NumPy and pandas, so that serving needs nothing of ours.
    if reading.form == "frame":
        names = list(reading.names or range(len(reading.order)))
        mask = Pipeline(blanking_steps(names, {names[at]: (blanks[at], reading.dtypes[at]) for at in revoked}))
    elif reading.form == "sparse":
        stays = ~np.isin(np.arange(len(reading.order)), revoked)
        mask = preprocessing.FunctionTransformer(operator.methodcaller("multiply", stays))
    else:
        mask = preprocessing.FunctionTransformer(array_blanking(reading, revoked, blanks))
    pipeline = next((each for each in nesting(estimator) if type(each) is Pipeline), None)
    if pipeline is not None:
        name = _NAME + "_" * sum(own.startswith(_NAME) for own, _ in pipeline.steps)
        pipeline.steps.insert(0, (name, mask))


def _picks_columns(steps: list[Any]) -> bool:
    """Whether any may take its input's columns by name or position, and so needs them all where they were."""

    def picks(part: Any) -> bool:
        if isinstance(part, preprocessing.FunctionTransformer):
            return not isinstance(part.func, np.ufunc | None)
        foreign = hasattr(type(part), "fit") and not type(part).__module__.startswith("sklearn.")
        return foreign or isinstance(part, ColumnTransformer) or (type(part) in _ENCODERS and bool(_listing(part)))

    return any(map(picks, held_by(steps)))


def _reads(step: Any, reading: Reading, revoked: list[int]) -> bool:
    if type(step) is Pipeline and _parts(step):
        return _reads(_parts(step)[0], reading, revoked)
    if type(step) is FeatureUnion:
        return any(_reads(each, reading, revoked) for _, each in step.transformer_list if each != "drop")
    if type(step) is not ColumnTransformer:
        return True
    sample: Any = np.zeros((1, len(reading.order)))
    if reading.form == "frame":
        import pandas

        sample = pandas.DataFrame(sample, columns=reading.names)
    return any(np.isin(selected(sample, own), revoked).any() for _, each, own in step.transformers_ if each != "drop")


def _narrowed(entry: tuple[str, Any, Any], rows: Any, revoked: list[int]) -> tuple[str, Any, Any]:
    name, transformer, columns = entry
    chosen = _chosen(rows, columns)
    stays = ~np.isin(chosen, revoked)
    if stays.all() or (stays.any() and not _is_by_column(transformer)):
        return name, transformer, columns
    for step, setting in _listing(transformer):
        listed = getattr(step, setting)
        if len(listed) == len(stays):
            setattr(step, setting, [each for each, kept in zip(listed, stays, strict=True) if kept])
    # scikit-learn skips an entry without columns, and a search can still set its parameters.
    return name, transformer, _keys(rows, chosen[stays].tolist())


def _chosen(rows: Any, columns: Any) -> np.ndarray:
    """A function that may go by the values cannot be told from one row, so its entry is left as it is."""
    if callable(columns):
        columns = columns(rows) if type(columns) is make_column_selector else []
    return np.atleast_1d(selected(rows, columns))


def _keys(rows: Any, positions: list[int]) -> list[Any]:
    names = list(getattr(rows, "columns", ()))
    return [names[at] for at in positions] if names and all(isinstance(name, str) for name in names) else positions


def _parts(step: Any) -> list[Any]:
    if type(step) is Pipeline:
        return [part for _, each in step.steps for part in _parts(each)]
    return [] if is_skipped(step) else [step]


def _is_by_column(step: Any) -> bool:
    return all(each == "drop" or type(each) in _SCALERS + _ENCODERS for each in _parts(step))


def _listing(step: Any) -> list[tuple[Any, str]]:
    """The settings that have an entry for each column."""
    pairs = [(each, name) for each in _parts(step) if type(each) in _ENCODERS for name in ("categories", "drop")]
    return [(each, name) for each, name in pairs if not isinstance(getattr(each, name, None), str | None)]
