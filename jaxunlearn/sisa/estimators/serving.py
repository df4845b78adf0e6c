"""The fitted shards as one estimator, made of scikit-learn's own classes so that serving it needs nothing of ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunlearn.sisa.combine import Aggregate
from jaxunlearn.sisa.estimators.shards import Shard
from jaxunlearn.training.estimators import blanking_steps

# The logit of a class that a shard has not seen.
_NEVER = -1e300
# The odds for a class when all the shards that have seen it are certain, and others have not seen it.
_CERTAIN_ODDS = 20


def combined(shards: Mapping[int, Shard], aggregate: Aggregate, classes: np.ndarray | None, targets: int | None) -> Any:
    """Their weighted mean. `targets` is the number of a regression's, unless y is flat."""
    from sklearn.ensemble import StackingRegressor, VotingRegressor
    from sklearn.linear_model import LinearRegression

    weights = [shard.weight for shard in shards.values()]
    if classes is not None:
        named = [(f"shard_{at}", _over_all(shard, aggregate, classes)) for at, shard in shards.items()]
        vote = _voting(named, classes, "soft", weights)
        is_complete = all(np.array_equal(np.sort(np.asarray(each.labels)), classes) for each in shards.values())
        return vote if is_complete else _pooled(vote, list(shards.values()), classes)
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
    revoke = FunctionTransformer(safe_sparse_dot, kw_args={"b": mask}).set_output(transform="default")
    return Pipeline([("revoke", revoke), ("shards", estimator)])


def blanking_frame(estimator: Any, names: list[Any], blanks: Mapping[Any, tuple[Any, str]]) -> Any:
    """The estimator after steps that put a constant of that dtype in each of those columns, which may be absent."""
    from sklearn.pipeline import Pipeline

    return Pipeline([*blanking_steps(names, blanks), ("shards", estimator)])


def _pooled(vote: Any, shards: list[Shard], classes: np.ndarray) -> Any:
    """The vote, corrected for the shards that lack a class. In a plain mean they would outvote it on every row.

    Let m be a class's mean probability, and p its mean among the shards that had to tell it from another class. Its
    rows are denser in those shards than in all the data, and Bayes' rule turns p into the odds m / (1 − p). So the
    answer is in proportion to m (1 − m) / (1 − p), which is m if every shard has the class, and near m if p is small.
    """
    from scipy import sparse
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer, MinMaxScaler

    shares = np.array([shard.weight for shard in shards]) / sum(shard.weight for shard in shards)
    has = np.array([np.isin(classes, np.asarray(shard.labels)) for shard in shards])
    single = np.array([[shard.is_single] for shard in shards])
    telling, alone, lacking = (shares @ which for which in (has & ~single, has & single, ~has))
    corrected = (telling > 0) & (lacking > 0)
    # p = (m − alone) / telling, shrunk a little, since a tree's p can be 1.
    slope = corrected * (1 - telling * lacking / _CERTAIN_ODDS) / np.where(corrected, telling, 1)

    ones, eye = np.ones(len(classes)), sparse.identity(len(classes))
    factors = MinMaxScaler((1e-300, np.finfo(np.float64).max), clip=True)
    factors.scale_, factors.min_ = np.r_[ones, -ones * corrected, -slope], np.r_[0 * ones, ones, 1 + slope * alone]
    factors.n_features_in_ = 3 * len(classes)
    product = _layer(sparse.vstack([eye, eye, -eye], format="csr"), classes)
    product.out_activation_ = "softmax"
    steps = {
        "mean": _voting([("shards", vote)], classes, "soft", None),
        "thrice": FunctionTransformer(np.tile, kw_args={"reps": 3}),
        "factors": factors,
        "logs": FunctionTransformer(np.log),
    }
    plain = [(name, step.set_output(transform="default")) for name, step in steps.items()]
    return _voting([("pooled", Pipeline([*plain, ("classes", product)]))], classes, "soft", None)


def _over_all(shard: Shard, aggregate: Aggregate, classes: np.ndarray) -> Any:
    """A classifier of all the classes. It gives the shard's probabilities, its margins' softmax, or its vote."""
    from sklearn.ensemble import StackingClassifier
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder

    assert shard.labels is not None
    estimator, named = shard.estimator, [("shard", shard.estimator)]
    own, places = np.asarray(estimator.classes_), (shard.labels[:, None] == classes).astype(np.float64)
    # As transformers, a vote of one gives that one's probabilities or labels, and a stack of one its margins.
    if aggregate == "probability" and hasattr(estimator, "predict_proba"):
        if np.array_equal(shard.labels, classes):
            return estimator
        return Pipeline([("probabilities", _voting(named, own, "soft", None)), ("classes", _layer(places, classes))])
    if aggregate == "probability" and hasattr(estimator, "decision_function"):
        margins = _holding(StackingClassifier(named)).set_output(transform="default")
        margins.classes_, margins.stack_method_ = own, ["decision_function"]
        layer = _layer(places[1:] if len(own) == 2 else places, classes)
        layer.out_activation_, layer.intercepts_ = "softmax", [np.where(places.any(axis=0), 0.0, _NEVER)]
        return Pipeline([("margins", margins), ("classes", layer)])
    votes = OneHotEncoder(sparse_output=False).set_output(transform="default").fit(own[:, None])
    layer = _layer(places[np.argsort(own)], classes)
    return Pipeline([("label", _voting(named, own, "hard", None)), ("vote", votes), ("classes", layer)])


def _layer(matrix: Any, classes: np.ndarray) -> Any:
    """Its probabilities are its inputs times the matrix. A perceptron is the one classifier that can say so."""
    from sklearn.neural_network import MLPClassifier

    layer = MLPClassifier(hidden_layer_sizes=())
    layer.coefs_, layer.intercepts_, layer.n_features_in_ = [matrix], [np.zeros(len(classes))], matrix.shape[0]
    layer.n_layers_, layer.n_outputs_, layer.out_activation_, layer.classes_ = 2, len(classes), "identity", classes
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
