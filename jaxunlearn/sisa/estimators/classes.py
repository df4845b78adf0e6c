"""Settings that are given class by class, cut to the classes that a shard has.

Some go by a class's position among all the labels. Left as they are, a shard that lacks a class would shift them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.checkpoint.estimators import held_by
from jaxunlearn.core.errors import InputError, listed

# These turn the labels into positions before a class weight, theirs or a member's, is looked up.
_ENCODING = ("HistGradientBoostingClassifier", "VotingClassifier", "StackingClassifier", "BaggingClassifier")
# Their members see only 0 and 1, whatever the labels.
_BINARY = ("OneVsRestClassifier", "OneVsOneClassifier", "OutputCodeClassifier")


class _Weights(NamedTuple):
    """Where a dict of class weights is kept: `holder[key]`."""

    holder: Any
    key: Any
    by_position: bool


def goes_by_position(estimator: Any) -> bool:
    """Whether a shard's fit depends on the classes of the other shards."""
    return any(each.by_position for each in _class_weights(estimator)) or any(_priors(estimator))


def require_known(estimator: Any, classes: np.ndarray) -> None:
    """As scikit-learn would on all the rows. On a shard, a mistyped label cannot be told from a rare one."""
    for holder, key, by_position in _class_weights(estimator):
        known = list(range(len(classes))) if by_position else classes.tolist()
        if (unknown := [each for each in holder[key] if each not in known]) and set(known) - set(holder[key]):
            what = "the classes' positions" if by_position else "the labels"
            raise InputError(f"class_weight names {listed(unknown)}, but its keys must be {what}: {listed(known)}.")


def cut_to(estimator: Any, labels: np.ndarray, targets: np.ndarray, classes: np.ndarray) -> None:
    """`labels` are those of all the `classes` that the shard has, and `targets` what its fit is given for them."""
    positions = classes.searchsorted(labels)
    for holder, key, by_position in list(_class_weights(estimator)):
        old, new = (positions, np.arange(len(labels))) if by_position else (labels, targets)
        holder[key] = {own: holder[key].get(each, 1.0) for each, own in zip(old.tolist(), new.tolist(), strict=True)}
    for settings, name in _priors(estimator) if len(labels) < len(classes) else ():
        if len(priors := np.asarray(settings[name], np.float64)) == len(classes):
            settings[name] = priors[positions] / priors[positions].sum()


def _class_weights(estimator: Any) -> Iterator[_Weights]:
    encoded, binary = _inside(estimator, _ENCODING), _inside(estimator, _BINARY)
    for part in _estimators(estimator):
        if isinstance(vars(part).get("class_weight"), dict) and id(part) not in binary:
            yield _Weights(vars(part), "class_weight", id(part) in encoded)
        grids = vars(part).get("param_grid") or vars(part).get("param_distributions") or []
        for grid in [grids] if isinstance(grids, dict) else grids:
            for name, choices in grid.items():
                step, _, setting = name.rpartition("__")
                if setting != "class_weight" or not isinstance(choices, list):
                    continue
                if (owner := id(part.estimator.get_params().get(step, part.estimator))) not in binary:
                    given = [at for at, choice in enumerate(choices) if isinstance(choice, dict)]
                    yield from (_Weights(choices, at, owner in encoded) for at in given)


def _priors(estimator: Any) -> list[tuple[dict[str, Any], str]]:
    binary = _inside(estimator, _BINARY)
    settings = [vars(part) for part in _estimators(estimator) if id(part) not in binary]
    return [(own, name) for own in settings for name in ("priors", "class_prior") if np.ndim(own.get(name)) == 1]


def _inside(estimator: Any, kinds: tuple[str, ...]) -> set[int]:
    """The ids of the estimators of those classes, and of all that they hold."""
    outer = (part for part in _estimators(estimator) if any(kind.__name__ in kinds for kind in type(part).__mro__))
    return {id(inner) for part in outer for inner in _estimators(part)}


def _estimators(estimator: Any) -> Iterator[Any]:
    return (part for part in held_by(estimator) if hasattr(type(part), "get_params"))
