"""Fitting one shard, from its own rows and nothing else."""

import dataclasses
import logging
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxunlearn.checkpoint.estimators import export_estimator, held_by, state_digest
from jaxunlearn.core.data.dataset import Dataset, is_frame
from jaxunlearn.core.errors import InputError
from jaxunlearn.sisa.estimators.classes import cut_to
from jaxunlearn.sisa.estimators.rows import classes_of, form_of, own_inputs
from jaxunlearn.sisa.estimators.template import Template
from jaxunlearn.sisa.layout import Names, Placed, name_of
from jaxunlearn.sisa.loops import given
from jaxunlearn.training.estimators import own_targets, weight_keyword

log = logging.getLogger(__name__)

# If a fit fails, the rows of each scarce class are repeated up to this many. Bad values fail all the same.
_ENOUGH_ROWS = (1, 2, 10, 100)


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """
    Attributes:
        labels: The label for each of the estimator's `classes_`; None for a regression.
        weight: That of its rows together, which is its say in a prediction.
        repeats: Some rows were repeated, because the estimator could not be fitted on so few.
    """

    estimator: Any
    labels: np.ndarray | None
    weight: float
    repeats: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.estimator, self.labels, self.weight, self.repeats)

    @property
    def is_single(self) -> bool:
        """Its rows have one class, so the user's estimator was not run."""
        return self.labels is not None and len(self.labels) == 1

    @property
    def contents(self) -> list[Any]:
        return list(self.__reduce__()[1])

    @cached_property
    def digest(self) -> str:
        return state_digest(self.contents)

    @cached_property
    def exported(self) -> np.ndarray:
        """Kept, so that a commit does not convert the shards that its request left alone."""
        return export_estimator(self.contents)


def names_of(template: Template, placed: Placed) -> Names:
    """A shard's name changes exactly when something that its fit depends on does."""
    layout, form = placed.layout, form_of(placed.data, keep_categories=template.reads_categories)
    form += [classes_of(placed.data).tolist()] if template.reads_classes else []
    start = name_of(template.digest, template.setup(), form, layout.shards, layout.seed)
    return placed.names([name_of(start, shard) for shard in range(layout.shards)])


def fit_shards(
    template: Template, placed: Placed, shards: Sequence[int], *, twice: int | None, progress: bool
) -> dict[int, Shard]:
    """Those of these shards that have rows. `twice` is one to fit again, to see that the estimator repeats itself."""
    fitted = {}
    wanted = sorted(set(shards).intersection(placed.active.tolist()), key=lambda shard: (shard != twice, shard))
    for shard in tqdm(wanted, "Fitting shards", unit="shard", disable=not progress, leave=False):
        before = _global_draws()
        own = fitted[shard] = fit_shard(template, placed, shard)
        if (shard == twice or _global_draws() != before) and fit_shard(template, placed, shard).digest != own.digest:
            raise InputError(
                f"Two fits of this {type(template.estimator).__name__} on the same rows with the same seeds (shard "
                f"{shard}) differ, so no request could equal a fresh fit. Nothing was changed. Make each step draw "
                "from a random_state parameter, keep no clock in its state, and use one thread if threads race."
            )
        if own.repeats:
            log.warning("Shard %d has too few rows of some class for the estimator, so those were repeated.", shard)
    return fitted


def typical_shard(placed: Placed, shards: Sequence[int]) -> int | None:
    """The largest that has two classes, if any has, since with one the estimator is not run."""
    labels = placed.data.y

    def is_varied(shard: int) -> bool:
        own = labels[(placed.shards == shard) & placed.counted]
        return bool((own != own[0]).any())

    by_size = sorted(set(shards).intersection(placed.active.tolist()), key=lambda shard: -placed.sizes[shard].sum())
    return next(filter(is_varied, by_size), by_size[0] if by_size else None)


def has_learnt(estimator: Any, x: Any) -> bool:
    """Whether it tells any two of these rows apart. A few of them usually show that."""
    method = next(name for name in ("decision_function", "predict_proba", "predict") if hasattr(estimator, name))
    count = len(x) if isinstance(x, list) else x.shape[0]
    for rows in (min(count, 32), count):
        answers = np.asarray(getattr(estimator, method)(_taken(x, np.arange(rows))))
        if (answers != answers[0]).any():
            return True
    return False


def fit_shard(template: Template, placed: Placed, shard: int) -> Shard:
    from sklearn.dummy import DummyClassifier

    rows, seed = given(placed, shard)
    x, y = own_inputs(rows, keep_categories=template.reads_categories), own_targets(rows)
    weights = None if rows.weights is None or (rows.weights == 1).all() else np.array(rows.weights, np.float64)
    weight = float(len(rows) if weights is None else weights.sum())
    labels, codes = np.unique(y, return_inverse=True) if template.classifies else (None, np.zeros(len(y), int))
    if labels is not None and len(labels) == 1:
        return Shard(DummyClassifier().fit(np.zeros((1, 1)), labels), labels, weight, False)

    keyword = None if weights is None else weight_keyword(template.estimator)
    failure: Exception | None = None
    for inputs, copies, targets in _attempts(x, y, codes, labels):
        estimator = template.for_shard(seed, _revoked(rows))
        if labels is not None:
            cut_to(estimator, labels, np.unique(targets), classes_of(placed.data) if template.reads_classes else labels)
        at = np.repeat(np.arange(len(y)), copies)
        options = {} if keyword is None or weights is None else {keyword: (weights / copies)[at]}
        try:
            estimator.fit(_taken(inputs, at), targets[at], **options)
            estimator.predict(_taken(x, at[:2]))  # neighbours are counted only now, and blanks refused
        except (ValueError, IndexError) as error:
            failure = failure or error
        except MemoryError:
            raise
        except Exception as error:
            raise _refusal(template, shard, rows, failure or error) from error
        else:
            _add_in_order(estimator)
            _keep_codes_positive(estimator)
            return Shard(estimator, _in_order_of(estimator, labels, targets), weight, len(at) > len(y))
    assert failure is not None
    raise _refusal(template, shard, rows, failure) from failure


def _attempts(
    x: Any, y: np.ndarray, codes: np.ndarray, labels: np.ndarray | None
) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """The inputs, how often to take each row, and the targets. The first is the rows as they are."""
    yield x, np.ones(len(y), int), y
    x, counts, tried = _without_blank_columns(x), np.bincount(codes), []
    # XGBoost wants its labels to count from 0 without a gap.
    has_gap = labels is not None and labels.dtype.kind in "iu" and not np.array_equal(y, codes)
    for enough in _ENOUGH_ROWS:
        if (copies := (-(-enough // counts)).tolist()) not in tried:
            tried.append(copies)
            for targets in (y, codes) if has_gap else (y,):
                yield x, np.array(copies)[codes], targets


def _without_blank_columns(x: Any) -> Any:
    """With zeros in each column of numbers that has no value at all, on which histogram boosting fails."""
    if not hasattr(x, "iloc"):
        return x
    blank = [name for name, column in x.items() if column.dtype.kind in "fiub" and column.isna().all()]
    return x.fillna({name: x[name].dtype.type(0) for name in blank})


def _in_order_of(estimator: Any, labels: np.ndarray | None, targets: np.ndarray) -> np.ndarray | None:
    if labels is None:
        return None
    given = np.unique(targets)
    if sorted(np.asarray(classes := getattr(estimator, "classes_", ())).tolist()) != given.tolist():
        raise InputError(
            f"The fitted {type(estimator).__name__} does not list the labels of its rows as classes_, so its answers "
            "cannot be lined up with those of other shards. Set self.classes_ in fit."
        )
    return labels[given.searchsorted(classes)]


def _add_in_order(estimator: Any) -> None:
    """With several jobs, a forest adds its trees' answers as they finish, and so rounds differently each time."""
    from sklearn.ensemble._forest import BaseForest

    for part in held_by(estimator):
        if isinstance(part, BaseForest):
            part.n_jobs = None


def _keep_codes_positive(estimator: Any) -> None:
    """Naive Bayes refuses the negative code of an unseen category, so there it is read as the first that was seen."""
    from sklearn.naive_bayes import CategoricalNB, ComplementNB, MultinomialNB
    from sklearn.preprocessing import OrdinalEncoder

    parts = list(held_by(estimator))
    if any(isinstance(part, CategoricalNB | ComplementNB | MultinomialNB) for part in parts):
        for part in parts:
            if isinstance(part, OrdinalEncoder) and hasattr(part, "categories_") and (part.unknown_value or 0) < 0:
                part.unknown_value = 0


def _revoked(rows: Dataset) -> set[Any]:
    names = rows.schema.x if is_frame(rows) else None
    return {*rows.revoked, *(names[int(at)] for at in rows.revoked)} if names else set()


def _taken(x: Any, at: np.ndarray) -> Any:
    """Always a copy, since an estimator may write to its inputs."""
    if isinstance(x, list):
        return [x[row] for row in at]
    return x.iloc[at].reset_index(drop=True) if hasattr(x, "iloc") else x[at]


def _global_draws() -> tuple[Any, ...]:
    """The state of the generators that no `random_state` controls."""
    state: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    return state_digest(state), random.getstate()


def _refusal(template: Template, shard: int, rows: Dataset, error: Exception) -> InputError:
    return InputError(
        f"{type(template.estimator).__name__} failed on shard {shard} ({len(rows):,} rows) with "
        f"{type(error).__name__}: {str(error).strip().rstrip('.')}. Nothing was changed. If it would manage all the "
        "rows together, fit an ensemble with fewer shards."
    )
