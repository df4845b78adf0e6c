"""Class weights, as scikit-learn's estimators apply them."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed, require_number
from jaxunlearn.curvature.convex.compensated import Wide, product
from jaxunlearn.curvature.convex.labels import Labels, indices
from jaxunlearn.curvature.convex.rows.device import DevicePart


class ClassWeights(NamedTuple):
    """
    Attributes:
        balance: What "balanced" evens out between the classes: their rows, or the sums of the rows' own weights.
        given: Otherwise, pairs of a label and its weight. Other classes weigh 1.
    """

    balance: Literal["rows", "weights"] | None = None
    given: tuple[tuple[Any, float], ...] = ()

    @classmethod
    def of(cls, class_weight: Any, balance: Literal["rows", "weights"] = "weights") -> "ClassWeights | None":
        if class_weight is None:
            return None
        if isinstance(class_weight, str) and class_weight == "balanced":
            return cls(balance)
        if not isinstance(class_weight, Mapping):
            raise InputError(f'class_weight must be None, "balanced" or a dict of labels, not {class_weight!r}.')
        given = {key.item() if isinstance(key, np.generic) else key: value for key, value in class_weight.items()}
        for label, weight in given.items():
            if not isinstance(label, str | int | float):
                raise InputError(f"class_weight has the key {label!r}, but a label is a number or a string.")
            require_number(f"class_weight[{label!r}]", weight)
        pairs = sorted(((label, float(weight)) for label, weight in given.items()), key=repr)
        return cls(given=tuple(pairs)) if pairs else None

    def require_known(self, labels: Labels) -> None:
        """A weight may wait for its class, unless a class has none: then its label is likely to be misspelt."""
        keys = self._keys(labels)
        if None in keys and (unknown := [label for label, _ in self.given if label not in keys]):
            raise InputError(f"class_weight names {listed(unknown)}, but the classes are {listed(labels)}.")

    def setting(self, labels: Labels) -> str | dict[Any, float]:
        """For scikit-learn, which may refuse the weight of a class that has left."""
        keys = set(self._keys(labels))
        return "balanced" if self.balance else {label: weight for label, weight in self.given if label in keys}

    def factors(self, labels: Labels, data: Dataset) -> np.ndarray:
        """The weight of each class when `data` is the whole training set."""
        if self.balance is None:
            given = dict(self.given)
            return np.array([given.get(key, 1.0) for key in self._keys(labels)])
        targets = indices(labels, data.y)
        if self.balance == "rows" or data.weights is None:
            return balanced(np.bincount(targets + 1, minlength=len(labels) + 1)[1:])
        # A plain sum could be off by many rounding errors, and every row of the class would share that error.
        by_class = scipy.sparse.coo_array((data.weights, (targets + 1, np.zeros_like(targets))), (len(labels) + 1, 1))
        return balanced(product(by_class, Wide.of(np.ones((1, 1)))).high[1:, 0])

    def _keys(self, labels: Labels) -> list[Any]:
        given = dict(self.given)

        def key(label: Any) -> Any:
            if label not in given:
                with contextlib.suppress(ValueError):  # scikit-learn looks the label "7" up as 7
                    label = int(label)
            return label if label in given else None

        return [key(label) for label in labels]


def balanced(totals: np.ndarray) -> np.ndarray:
    """The weights that give each class, along the last axis, an equal share of the total."""
    present = totals > 0
    share = totals.sum(axis=-1, keepdims=True) / np.maximum(present.sum(axis=-1, keepdims=True), 1)
    return np.divide(share, totals, out=np.zeros(totals.shape), where=present)


def weighed(
    targets: np.ndarray, weights: np.ndarray, factors: np.ndarray, *, own_output: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Targets and weights with `factors`, one a row. With `own_output`, a factor holds only in its class's output."""
    return (np.column_stack([targets, factors]), weights) if own_output else (targets, weights * factors)


def weighed_part(part: DevicePart, factors: np.ndarray, *, own_output: bool) -> DevicePart:
    targets = np.asarray(part.targets)
    targets, weights = jax.device_put(
        weighed(targets, np.asarray(part.weights), factors[targets], own_output=own_output)
    )
    return part._replace(targets=targets, weights=weights)
