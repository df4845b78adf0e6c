"""The linear model at a pipeline's end, and its exact solve on what the other steps give."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.curvature.convex.losses import RowLoss
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.rows.scaled import scaled_objective
from jaxunlearn.linear.estimators import Origin, Settings, is_supported, minimised_by
from jaxunlearn.linear.model import (
    LinearModel,
    class_factors,
    objective_on,
    theta_of,
    total_weight,
    weighed_rows,
    with_theta,
)
from jaxunlearn.linear.pipelines.flows import Flow, Slab
from jaxunlearn.linear.pipelines.searches import as_plain
from jaxunlearn.linear.pipelines.settings import SELF_TUNING, nesting

_INSTEAD = "ju.sisa.fit(estimator, data, shards=5) makes any estimator forget exactly."


class Columns(NamedTuple):
    """The solver's columns, slab after slab. They keep their order between requests, which scikit-learn's do not.

    Attributes:
        outputs: The place of each among the `width` that the last step sees, or -1.
        keys: For each slab that has a space, where it starts and its keys.
    """

    outputs: np.ndarray
    width: int
    keys: dict[Hashable, tuple[int, np.ndarray]]

    @classmethod
    def of(cls, slabs: list[Slab]) -> "Columns":
        keys: dict[Hashable, tuple[int, np.ndarray]] = {}
        outputs, width, start = [], 0, 0
        for number, slab in enumerate(slabs):
            outputs.append(np.where(slab.outputs < 0, -1, slab.outputs + width))
            if slab.space is not None:
                keys[number, slab.space] = start, slab.keys
            width, start = width + slab.width, start + len(slab.keys)
        return cls(np.concatenate(outputs), width, keys)

    def places_in(self, later: "Columns") -> np.ndarray:
        """Where each of these is among the later ones, or -1."""
        places = np.full(len(self.outputs), -1)
        for space in self.keys.keys() & later.keys.keys():
            (start, old), (later_start, new) = self.keys[space], later.keys[space]
            by_key = np.full(max(old.max(), new.max()) + 1, -1)
            by_key[new] = later_start + np.arange(len(new))
            places[start : start + len(old)] = by_key[old]
        return places

    def spread(self, theta: np.ndarray) -> np.ndarray:
        """Weights in scikit-learn's columns, and any intercept, put into these."""
        return np.hstack([np.where(self.outputs < 0, 0.0, theta[:, self.outputs]), theta[:, self.width :]])

    def gathered(self, theta: np.ndarray) -> np.ndarray:
        coef, live = np.zeros((len(theta), self.width)), np.flatnonzero(self.outputs >= 0)
        coef[:, self.outputs[live]] = theta[:, live]
        return np.hstack([coef, theta[:, len(self.outputs) :]])


class Problem(NamedTuple):
    objective: Objective
    columns: Columns

    @classmethod
    def of(cls, head: LinearModel, x: Flow) -> "Problem":
        """Of `head`, only the settings and the classes count."""
        data, slots, slabs = x.job.data, x.job.slots, x.slabs()
        columns, targets, factors = Columns.of(slabs), head.targets(data), class_factors(head, data)
        weights = np.ones(len(data)) if data.weights is None else data.weights
        targets, weights = weighed_rows(head, targets, weights, None if factors is None else factors[targets])
        # A slot without a row needs some target at which the loss is finite.
        rows = slots.spread(np.arange(len(data)))
        empty = objective_on(widened(head, len(columns.outputs)), [], (), total_weight(data))
        live = np.append(columns.outputs >= 0, np.ones(len(empty.live) - len(columns.outputs), bool))
        groups, weights = [slab.group for slab in slabs], slots.spread(weights)
        return cls(scaled_objective(empty.form, groups, targets[rows], weights, empty.penalty, live), columns)


def widened(head: LinearModel, width: int) -> LinearModel:
    """With zeros for that many features."""
    return with_theta(head, np.zeros((len(theta_of(head)), width + (head.intercept_l2 is not None))))


def settings_of_last(estimator: Any) -> Settings:
    """The objective of a pipeline's linear model, fitted or not."""
    last = nesting(estimator)[-1]
    if not is_supported(last) and type(last) not in SELF_TUNING:
        what = "a subclass of Pipeline" if isinstance(last, Pipeline) else "no linear model that has an exact update"
        raise UnsupportedError(f"The pipeline ends in {_described(last)}, which is {what}. {_INSTEAD}")
    plain = as_plain(last)
    plain.coef_ = None
    try:
        return minimised_by(plain)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error} Or keep it: {_INSTEAD}") from error


def retuned(head: LinearModel, estimator: Any) -> LinearModel:
    """With the settings that a search has just chosen."""
    settings = settings_of_last(estimator)._asdict()
    return head.replace(loss=RowLoss(settings.pop("loss")), origin=origin_of(estimator), **settings)


def origin_of(estimator: Any) -> Origin:
    return Origin.of(as_plain(nesting(estimator)[-1]))


def with_names(head: LinearModel, x: Flow) -> LinearModel:
    """scikit-learn notes the names of a frame's columns, if all are text."""
    names = None if x.names is None or not all(isinstance(name, str) for name in x.names) else tuple(x.names)
    return head.replace(origin=head.origin._replace(feature_names=names))


def install(estimator: Any, head: LinearModel) -> None:
    """Put these weights in the last step."""
    (*_, outer, last), plain = [None, *nesting(estimator)], head.to_sklearn()
    if type(last) in SELF_TUNING:
        last.coef_, last.intercept_ = plain.coef_.reshape(last.coef_.shape), plain.intercept_
    elif type(outer) is Pipeline:
        outer.steps[-1] = outer.steps[-1][0], plain
    else:
        outer.best_estimator_ = plain


def _described(last: Any) -> str:
    return repr(last) if isinstance(last, str | None) else f"a {type(last).__name__}"
