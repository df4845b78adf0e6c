"""Checks on a loaded tree's indices, which scikit-learn follows without checking them."""

from typing import Any

import numpy as np

from jaxunlearn.checkpoint.estimators.state import held_by


def require_sound_trees(estimator: Any) -> None:
    """Raise a ValueError if a prediction could read outside a tree or its row, or never end."""
    from sklearn.ensemble._gb import BaseGradientBoosting
    from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
    from sklearn.neighbors import BallTree, KDTree
    from sklearn.tree import BaseDecisionTree
    from sklearn.tree._tree import Tree

    for part in held_by(estimator):
        # The walk opens a part only after this, and opening a Tree reads `node_count` nodes.
        if isinstance(part, Tree):
            _require(0 < part.node_count <= part.capacity)
            left, right = part.children_left, part.children_right
            _require_nodes(left != -1, left, right, part.feature, part.n_features)
        elif isinstance(part, BaseDecisionTree) and hasattr(part, "tree_"):
            _require(part.tree_.n_features == part.n_features_in_)
        elif isinstance(part, BaseGradientBoosting) and hasattr(part, "estimators_"):
            _require(all(tree.tree_.n_features == part.n_features_in_ for tree in part.estimators_.flat))
        elif isinstance(part, BaseHistGradientBoosting):
            _require_predictors(vars(part))
        elif isinstance(part, KDTree | BallTree):
            rows, order, nodes, _ = part.get_arrays()
            _require(np.array_equal(np.sort(order), np.arange(len(rows))))
            _require(((nodes["idx_start"] >= 0) & (nodes["idx_end"] <= len(rows))).all())
            _require((2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2 < len(nodes)).all())


def _require_predictors(boosting: dict[str, Any]) -> None:
    for predictor in (predictor for stage in boosting.get("_predictors", []) for predictor in stage):
        nodes = predictor.nodes
        splits = nodes["is_leaf"] == 0
        _require_nodes(splits, nodes["left"], nodes["right"], nodes["feature_idx"], boosting["n_features_in_"])
        if len(by_category := nodes[splits & (nodes["is_categorical"] != 0)]):
            _require(predictor.raw_left_cat_bitsets.shape[1:] == (8,))
            _require(by_category["bitset_idx"].max() < len(predictor.raw_left_cat_bitsets))
            _require(boosting["_bin_mapper"].is_categorical_[by_category["feature_idx"]].all())


def _require_nodes(splits: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, columns: int) -> None:
    parents = np.flatnonzero(splits)
    _require(len(splits) > 0 and ((feature[parents] >= 0) & (feature[parents] < columns)).all())
    for children in (left[parents], right[parents]):
        _require(((children > parents) & (children < len(splits))).all())


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError("a tree points outside its own nodes or columns")
