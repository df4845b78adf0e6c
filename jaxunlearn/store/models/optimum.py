"""The exact weights of a store's linear model. A request starts from the earlier ones, in the new preprocessing.

The weights have a row for each output: a coefficient for each encoded column, and then the intercept.
"""

from collections.abc import Sequence

import numpy as np

from jaxunlearn.core.errors import SolverError
from jaxunlearn.curvature.convex.losses import squared
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.solver import CHEAP, PROMISED, minimise
from jaxunlearn.store.data.segment import Segment
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.models.objective import column_order, objective_of, shape_of
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.encoder import Encoder

# A column's one-hot columns add up to the intercept's. That is conditioned so badly that a diagonal needs more passes.
_CHEAP_FOR_CATEGORIES = 80


def optimum(
    settings: Settings, segments: Sequence[Segment], coding: Coding, earlier: tuple[np.ndarray, Coding] | None
) -> np.ndarray:
    """`earlier` is the weights and the preprocessing before the request, of which the result keeps nothing."""
    objective, order = objective_of(settings, segments, coding), column_order(coding.encoder)
    start = np.zeros(shape_of(coding))
    if earlier is not None and earlier[1].classes == coding.classes:
        with np.errstate(all="ignore"):
            carried = objective.settle(_carried(earlier[0], earlier[1].encoder, coding.encoder)[:, order])
            # Weights that were fitted to an extreme value can be a worse start than none.
            start = carried if objective(carried)[0] < _at_zero(objective, len(start)) else start
    try:
        minimum = minimise(objective, start, cheap=_CHEAP_FOR_CATEGORIES if coding.encoder.categories else CHEAP)
    except SolverError as error:
        raise SolverError(f"{error} Nothing was changed.") from error
    if minimum.guarantee(PROMISED) is None:
        raise SolverError(
            f"With l2 = {settings.options['l2']:g}, the model of these rows cannot be shown to be within {PROMISED:g} "
            "of its optimum. Nothing was changed. Fit a new store with a higher l2, on the rows that are to remain."
        )
    return minimum.theta[:, np.argsort(order)]


def _at_zero(objective: Objective, outputs: int) -> float:
    """Its value where all weights are zero. That takes no pass, as every class then costs the same."""
    terms, targets = objective.form.terms, [part.targets for part in objective.parts]
    if terms is squared:
        return sum(float(np.square(each).sum()) for each in targets) / 2
    return sum(map(len, targets)) * float(terms(np.zeros((1, outputs)), np.zeros(1, int)).value[0])


def _carried(earlier: np.ndarray, before: Encoder, after: Encoder) -> np.ndarray:
    """The earlier weights in the new columns, which give a row all but the same outputs."""
    theta = np.zeros((len(earlier), after.width + 1))
    theta[:, -1] = earlier[:, -1]
    for name, places in after.positions.items():
        found, old = _earlier_places(name, before, after), before.positions.get(name, range(0))
        theta[:, places.start + np.flatnonzero(found >= 0)] = earlier[:, old.start + found[found >= 0]]
        if name in after.scales and name in before.scales:
            (mean, deviation), (new_mean, new_deviation) = before.scales[name], after.scales[name]
            stretch, shift = new_deviation / deviation, (new_mean - mean) / deviation
            # Otherwise an extreme value came, and the weight is of the right size as it is.
            if stretch < 2 and abs(shift) < 1:
                theta[:, -1] += shift * theta[:, places.start]
                theta[:, places.start] *= stretch
    return theta


def _earlier_places(name: str, before: Encoder, after: Encoder) -> np.ndarray:
    """For each of a column's encoded columns, which of its earlier ones that was, or −1."""
    if name in after.vocabularies and name in before.vocabularies:
        return before.vocabularies[name].positions(after.vocabularies[name].terms)
    if name in after.categories and name in before.categories:
        known = {value: at for at, value in enumerate(before.categories[name])}
        return np.array([known.get(value, -1) for value in after.categories[name]])
    same = (name in after.scales and name in before.scales) or (name in after.embeddings and name in before.embeddings)
    return np.arange(len(after.positions[name]) if same else 0)
