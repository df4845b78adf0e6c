"""The unfitted estimator that every shard starts from."""

import dataclasses
import os
import sys
from collections.abc import Collection
from functools import cache, cached_property
from typing import Any, Self, get_args

import numpy as np

from jaxunlearn.checkpoint.estimators import held_by, state_digest
from jaxunlearn.checkpoint.estimators.state import is_named, name_of
from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice
from jaxunlearn.sisa.combine import Aggregate
from jaxunlearn.sisa.estimators.classes import goes_by_position
from jaxunlearn.training.estimators import seeded, unfitted

_LIBRARIES = ("sklearn", "numpy", "scipy", "pandas")
_CONFIGURATION = ("transform_output", "enable_metadata_routing", "working_memory", "sparse_interface")


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    estimator: Any
    aggregate: Aggregate

    @classmethod
    def of(cls, estimator: Any, aggregate: Aggregate | None) -> Self:
        own = unfitted(estimator)
        for part in held_by(own):
            _require_no_positions(part)
            _allow_unseen(part)
        return cls(own, _aggregate(own, aggregate))

    @property
    def classifies(self) -> bool:
        return self.aggregate != "mean"

    @cached_property
    def foreign(self) -> list[str]:
        """The packages of its code other than scikit-learn and its foundations. What that code does cannot be seen."""
        code = (part if is_named(part) else type(part) for part in held_by(self.estimator))
        packages = {name_of(each).partition(".")[0] for each in code}
        return sorted(packages.difference(_LIBRARIES, sys.stdlib_module_names))

    @cached_property
    def reads_categories(self) -> bool:
        """Whether a column's set of categories may matter to it. scikit-learn's own steps read only the values."""
        functions = (part.func for part in held_by(self.estimator) if type(part).__name__ == "FunctionTransformer")
        return bool(self.foreign) or any(function is not None for function in functions)

    @cached_property
    def reads_classes(self) -> bool:
        """Whether the classes of all the rows matter to a shard's fit."""
        return self.classifies and goes_by_position(self.estimator)

    @cached_property
    def digest(self) -> str:
        return state_digest(self.estimator)

    def setup(self) -> str:
        """All else that decides the bits of a fit."""
        import sklearn

        packages = ("sklearn", "numpy", "scipy", *self.foreign)
        versions = [getattr(sys.modules.get(name), "__version__", None) for name in packages]
        pools = sorted({(pool["user_api"], pool["num_threads"]) for pool in _thread_pools().info()})
        vectors = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
        options = [sklearn.get_config().get(name) for name in _CONFIGURATION]
        return str([versions, pools, os.cpu_count(), vectors, options])

    def for_shard(self, seed: int, revoked: Collection[Any]) -> Any:
        """`revoked` has the names and the positions of a frame's revoked columns."""
        own = seeded(self.estimator, seed)
        if revoked:
            _drop_vectorisers(own, revoked)
        return own


@cache
def _thread_pools() -> Any:
    """Looking for the libraries is slow, but the counts of those that were found are live."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def _aggregate(estimator: Any, aggregate: Aggregate | None) -> Aggregate:
    from sklearn.base import is_classifier, is_regressor

    name = type(estimator).__name__
    if not (hasattr(estimator, "__sklearn_tags__") and (is_classifier(estimator) or is_regressor(estimator))):
        raise InputError(
            f"{name} is neither a classifier nor a regressor, so its shards' answers cannot be combined. End the "
            "pipeline with one, or derive your class from ClassifierMixin or RegressorMixin, and BaseEstimator."
        )
    choices: list[Aggregate] = ["mean"]
    if is_classifier(estimator):
        parts = list(held_by(estimator))
        # The mean probability would lose a threshold, and margins between pairs are no scores for the classes.
        has_threshold = any("ThresholdClassifier" in type(part).__name__ for part in parts)
        by_pairs = any(getattr(part, "__dict__", {}).get("decision_function_shape") == "ovo" for part in parts)
        scores = hasattr(estimator, "predict_proba") or (hasattr(estimator, "decision_function") and not by_pairs)
        choices = ["probability", "vote"] if scores and not has_threshold else ["vote"]
    require_choice("aggregate", aggregate, (None, *get_args(Aggregate)))
    if aggregate not in (None, *choices):
        raise InputError(f"For this {name}, aggregate must be {' or '.join(map(repr, choices))}, not {aggregate!r}.")
    return aggregate or choices[0]


def _require_no_positions(part: Any) -> None:
    folds = getattr(part, "__dict__", {}).get("cv") if hasattr(part, "fit") else None
    if isinstance(folds, list | tuple | np.ndarray) or type(folds).__name__ in ("PredefinedSplit", "TimeSeriesSplit"):
        raise UnsupportedError(
            f"The cv of {type(part).__name__}, a {type(folds).__name__}, goes by the rows' positions, but a shard has "
            "only some of the rows, in an order of its own. Pass a number of folds, or a splitter such as KFold."
        )


def _allow_unseen(part: Any) -> None:
    """A shard must answer for a category, or a blank, that only the others have seen."""
    from sklearn.impute import MissingIndicator
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

    if isinstance(part, OneHotEncoder) and part.handle_unknown == "error" and isinstance(part.categories, str):
        part.handle_unknown = "ignore"
    elif isinstance(part, OrdinalEncoder) and part.handle_unknown == "error" and isinstance(part.categories, str):
        part.handle_unknown, part.unknown_value = "use_encoded_value", -2 if part.encoded_missing_value == -1 else -1
    elif isinstance(part, MissingIndicator):
        part.error_on_new = False


def _drop_vectorisers(estimator: Any, revoked: Collection[Any]) -> None:
    """Those that read a revoked text would raise for want of a word."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import FeatureUnion, Pipeline

    if isinstance(estimator, ColumnTransformer):
        estimator.transformers = [
            (name, "drop" if np.isscalar(columns) and columns in revoked else step, columns)
            for name, step, columns in estimator.transformers
        ]
        return
    # Only the steps that are handed the raw columns.
    if isinstance(estimator, Pipeline):
        readers = [estimator.steps[0][1]]
    elif isinstance(estimator, FeatureUnion):
        readers = [step for _, step in estimator.transformer_list]
    else:
        settings = getattr(estimator, "__dict__", {})
        readers = [settings[name] for name in ("estimator", "regressor") if name in settings]
        readers += [each[1] for each in settings.get("estimators", ()) if isinstance(each, tuple)]
    for reader in readers:
        _drop_vectorisers(reader, revoked)
