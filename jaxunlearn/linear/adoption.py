"""The way in from scikit-learn, for a linear estimator or a whole pipeline."""

from typing import TYPE_CHECKING, Any

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import require_choice
from jaxunlearn.linear import scikit

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def from_sklearn(estimator: "BaseEstimator", data: Dataset, *, cache: bool = True) -> Any:
    """Adopt a fitted linear estimator as a `LinearModel`, or a pipeline or search around one as a `PipelineModel`.

    The estimator may be a `LogisticRegression`, `LinearSVC`, `RidgeClassifier`, `Ridge`, `LinearRegression`,
    `PoissonRegressor` or `GammaRegressor`, or a `TweedieRegressor` that is one of these. Its weights are kept as they
    are, but refused if they are far from the optimum of `data`. So is a pipeline that was fitted on other rows, or that
    has a step which cannot be refitted.

    Args:
        data: All the rows that it was fitted on, raw for a pipeline, with its `sample_weight` as `weights`. Named
            columns may be in any order, which the model then has too.
        cache: As in `fit`. For a pipeline, keep the counts and sums of the rows with `data`, in memory.
    """
    # These load scikit-learn, which nothing else in this package needs to.
    from jaxunlearn.linear.pipelines import adoption, settings

    require_choice("cache", cache, (True, False))
    return (adoption if settings.is_composite(estimator) else scikit).adopt(estimator, data, cache=cache)
