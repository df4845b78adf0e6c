"""The exact weights of a store's linear model, solved on the host from the arrays that its segments hold.

The weights have a row for each output: a coefficient for each encoded column, and then the intercept.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxunlearn.core.errors import InputError, SolverError
from jaxunlearn.curvature.convex.coded import CodedRows
from jaxunlearn.curvature.convex.host import HostPart
from jaxunlearn.curvature.convex.losses import squared, terms_for
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form
from jaxunlearn.curvature.convex.solver import PROMISED, minimise
from jaxunlearn.curvature.convex.threads import on_threads
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.encoder import MOST_VALUES, Encoder
from jaxunlearn.tables.sums.moments import standardised

_LOSSES = {"logistic": "logistic", "svm": "squared_hinge", "ridge": "squared"}
# The outputs of a part's rows, which some of the solver's temporaries have the size of.
_PART_VALUES = 1 << 22


def shape_of(coding: Coding) -> tuple[int, int]:
    classes = len(coding.classes or ())
    return classes if classes > 2 else 1, coding.encoder.width + 1


def optimum(
    settings: Settings, segments: Sequence[Any], coding: Coding, earlier: tuple[np.ndarray, Coding] | None
) -> np.ndarray:
    """The solve starts from the `earlier` weights and their preprocessing, of which the result keeps nothing."""
    (outputs, width), l2, zero = shape_of(coding), settings.options["l2"], np.zeros(shape_of(coding))
    _require_room(sum(map(len, segments)), coding.encoder)
    form = Form(terms_for(_LOSSES[settings.model], outputs), intercept=True)
    parts = [_part(some, coding) for some in _grouped(segments, _PART_VALUES // outputs)]
    extent = np.ones(width)
    extent[parts[0].block.places] = np.max([part.block.extent for part in parts], axis=0)
    objective = Objective(form, parts, np.append(np.full(width - 1, l2), 0.0), np.ones(width, bool), extent=extent)
    start = zero
    if earlier is not None and earlier[1].classes == coding.classes:
        start = objective.settle(_carried(earlier[0], earlier[1].encoder, coding.encoder))
        # Weights that were fitted to an extreme value can be a worse start than none.
        with np.errstate(all="ignore"):
            gain = sum(_at_zero(form, part.targets, outputs) - part.value(form, start) for part in parts)
            start = start if gain > (objective.pull(start) * start).sum() / 2 else zero
    try:
        minimum = minimise(objective, start)
    except SolverError as error:
        raise _unproved(l2) from error
    if minimum.guarantee(PROMISED) is None:
        raise _unproved(l2)
    return minimum.theta


def _unproved(l2: float) -> SolverError:
    return SolverError(
        f"With l2 = {l2:g}, the model of these rows cannot be shown to be within {PROMISED:g} of its optimum. "
        "Nothing was changed. Fit a new store with a higher l2, on the rows that are to remain."
    )


def _require_room(rows: int, encoder: Encoder) -> None:
    if rows * (width := len(encoder.scales) + len(encoder.categories)) > MOST_VALUES:
        raise InputError(
            f"{rows:,} rows of {width:,} columns are over the limit of {MOST_VALUES:,} values. List some columns "
            "under drop."
        )


def _grouped(segments: Sequence[Any], rows: int) -> Iterator[list[Any]]:
    """Runs of segments, each of which ends once it has this many rows."""
    run, count = [], 0
    for segment in filter(len, segments):
        if count >= rows:
            yield run
            run, count = [], 0
        run.append(segment)
        count += len(segment)
    yield run


def _part(segments: list[Any], coding: Coding) -> HostPart:
    encoder, starts = coding.encoder, np.cumsum([0, *map(len, segments)]).tolist()
    places, classes = encoder.positions, _Recoder(coding.classes or ())
    recoders = {name: _Recoder(values) for name, values in encoder.categories.items()}
    block = CodedRows.empty(starts[-1], [places[name].start for name in encoder.scales], [places[n] for n in recoders])
    targets = np.empty(starts[-1], np.float64 if coding.classes is None else np.int8)

    def fill(at: int) -> None:
        segment, span = segments[at], slice(starts[at], starts[at + 1])
        for scores, (name, scale) in zip(block.numbers[:, span], encoder.scales.items(), strict=True):
            scores[:] = standardised(segment.numbers(name), *scale)
            if (missing := np.isnan(scores)).any():
                scores[missing] = 0
        block.put(span, {places[name]: recoded(*segment.categories(name)) for name, recoded in recoders.items()})
        targets[span] = segment.target_numbers() if coding.classes is None else classes(*segment.target_categories())

    list(on_threads(fill, range(len(segments))))
    return HostPart(block, targets)


class _Recoder:
    """From codes in a segment's own dictionary to positions among a column's categories. −1 stays missing."""

    def __init__(self, known: Sequence[str]) -> None:
        self._known = list(known)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {value: at for at, value in enumerate(self._known)}

    def __call__(self, dictionary: list[str], codes: np.ndarray) -> np.ndarray:
        if dictionary == self._known:
            return codes
        return np.array([*map(self._positions.__getitem__, dictionary), -1], np.int32)[codes]


def _at_zero(form: Form, targets: np.ndarray, outputs: int) -> float:
    """The loss where all weights are zero, and every class is alike."""
    if form.terms is squared:
        return float(np.square(targets).sum() / 2)
    return float(len(targets) * form.terms(np.zeros((1, outputs)), targets[:1]).value[0])


def _carried(earlier: np.ndarray, before: Encoder, after: Encoder) -> np.ndarray:
    """The earlier weights in the new columns, which give a row all but the same outputs."""
    theta = np.zeros((len(earlier), after.width + 1))
    theta[:, -1] = earlier[:, -1]
    for name in [name for name in after.scales if name in before.scales]:
        (mean, deviation), (new_mean, new_deviation) = before.scales[name], after.scales[name]
        stretch, shift = new_deviation / deviation, (new_mean - mean) / deviation
        if not (stretch < 2 and abs(shift) < 1):
            stretch, shift = 1.0, 0.0  # an extreme value came, and the weight is of the right size as it is
        weights = earlier[:, before.positions[name].start]
        theta[:, after.positions[name].start] = stretch * weights
        theta[:, -1] += shift * weights
    for name in [name for name in after.categories if name in before.categories]:
        known = dict(zip(before.categories[name], before.positions[name], strict=True))
        for category, place in zip(after.categories[name], after.positions[name], strict=True):
            if category in known:
                theta[:, place] = earlier[:, known[category]]
    return theta
