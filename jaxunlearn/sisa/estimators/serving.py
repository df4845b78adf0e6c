"""The fitted shards as one estimator, made of scikit-learn's own classes so that serving it needs nothing of ours."""

from collections.abc import Mapping
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from jaxunlearn.sisa.combine import Aggregate
from jaxunlearn.sisa.estimators.shards import Shard


def combined(shards: Mapping[int, Shard], aggregate: Aggregate, classes: np.ndarray | None, targets: int | None) -> Any:
    """Their weighted mean. `targets` is the number of a regression's, unless y is flat."""
    from sklearn.ensemble import StackingRegressor, VotingRegressor
    from sklearn.linear_model import LinearRegression

    weights = [shard.weight for shard in shards.values()]
    if classes is not None:
        named = [(f"shard_{at}", _over_all(shard, aggregate, classes)) for at, shard in shards.items()]
        return _voting(named, classes, "soft", weights)
    named = [(f"shard_{at}", shard.estimator) for at, shard in shards.items()]
    if targets is None:
        return _holding(VotingRegressor(named, weights=weights))
    # Voting takes one target only.
    stack, mean = _holding(StackingRegressor(named)), LinearRegression()
    mean.coef_, mean.intercept_ = np.kron(np.divide(weights, sum(weights)), np.eye(targets)), np.zeros(targets)
    mean.n_features_in_ = mean.coef_.shape[1]
    stack.final_estimator_, stack.stack_method_ = mean, ["predict"] * len(named)
    return stack


def blanking_matrix(estimator: Any, width: int, revoked: tuple[int, ...]) -> Any:
    """The estimator after a step that sets those columns to zero."""
    from scipy import sparse
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer
    from sklearn.utils.extmath import safe_sparse_dot

    # Sparse, so that it keeps the inputs' dtype and form, and a NaN stays in its column.
    kept = np.setdiff1d(np.arange(width), revoked)
    mask = sparse.csr_matrix((np.ones(len(kept), np.int8), (kept, kept)), (width, width))
    return Pipeline([("revoke", FunctionTransformer(safe_sparse_dot, kw_args={"b": mask})), ("shards", estimator)])


def blanking_frame(estimator: Any, names: list[Any], blanks: Mapping[Any, tuple[Any, str]]) -> Any:
    """The estimator after steps that put a constant of that dtype in each of those columns, which may be absent."""
    import pandas as pd
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer

    # Not one `assign`, because skops loses the keywords of a methodcaller.
    steps = [
        FunctionTransformer(itemgetter([name for name in names if name not in blanks])),
        FunctionTransformer(pd.DataFrame, kw_args={"columns": names}),
        FunctionTransformer(methodcaller("astype", dict.fromkeys(blanks, "object"))),
        FunctionTransformer(methodcaller("fillna", {name: value for name, (value, _) in blanks.items()})),
        FunctionTransformer(methodcaller("infer_objects")),
        FunctionTransformer(methodcaller("astype", {name: dtype for name, (_, dtype) in blanks.items()})),
    ]
    return Pipeline([*((f"revoke_{at}", step) for at, step in enumerate(steps)), ("shards", estimator)])


def _over_all(shard: Shard, aggregate: Aggregate, classes: np.ndarray) -> Any:
    """A classifier whose probabilities have a column for each class: the shard's own, or a 1 for its vote."""
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder

    assert shard.labels is not None
    if aggregate == "probability" and np.array_equal(shard.labels, classes):
        return shard.estimator
    own, named = np.asarray(shard.estimator.classes_), [("shard", shard.estimator)]
    # As a transformer, a vote of one gives that one's probabilities or labels.
    steps = [("answers", _voting(named, own, "soft" if aggregate == "probability" else "hard", None))]
    labels = shard.labels
    if aggregate == "vote":
        votes = OneHotEncoder(sparse_output=False).set_output(transform="default").fit(own[:, None])
        steps, labels = [*steps, ("votes", votes)], labels[np.argsort(own)]
    return Pipeline([*steps, ("classes", _placing(labels, classes))])


def _placing(labels: np.ndarray, classes: np.ndarray) -> Any:
    """Moves each label's column to its place among the classes. A perceptron is the one classifier that can."""
    from sklearn.neural_network import MLPClassifier

    layer = MLPClassifier(hidden_layer_sizes=())
    layer.coefs_, layer.intercepts_ = [(labels[:, None] == classes).astype(np.float64)], [np.zeros(len(classes))]
    layer.n_layers_, layer.n_outputs_, layer.out_activation_, layer.classes_ = 2, len(classes), "identity", classes
    layer.n_features_in_ = len(labels)
    return layer


def _voting(named: list[tuple[str, Any]], classes: np.ndarray, voting: str, weights: list[float] | None) -> Any:
    from sklearn.ensemble import VotingClassifier
    from sklearn.preprocessing import LabelEncoder

    vote = _holding(VotingClassifier(named, voting=voting, weights=weights)).set_output(transform="default")
    vote.classes_, vote.le_ = classes, LabelEncoder().fit(classes)
    return vote


def _holding(ensemble: Any) -> Any:
    from sklearn.utils import Bunch

    ensemble.estimators_ = [estimator for _, estimator in ensemble.estimators]
    ensemble.named_estimators_ = Bunch(**dict(ensemble.estimators))
    return ensemble
