"""A linear model's objective, straight from the arrays that a store's segments hold.

Its columns are the encoder's sorted by kind, and then the intercept.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxunlearn.core.errors import InputError
from jaxunlearn.curvature.convex.losses import terms_for
from jaxunlearn.curvature.convex.objective import Objective
from jaxunlearn.curvature.convex.parts import Form
from jaxunlearn.curvature.convex.rows.coded import CodedRows
from jaxunlearn.curvature.convex.rows.counts import Counts
from jaxunlearn.curvature.convex.rows.host import HostPart
from jaxunlearn.curvature.convex.rows.scaled import Scaled, scaled_objective
from jaxunlearn.curvature.convex.threads import on_threads
from jaxunlearn.store.data.segment import Segment
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import pa
from jaxunlearn.tables.encoder import MOST_VALUES, Encoder
from jaxunlearn.tables.sums.moments import standardised

_LOSSES = {"logistic": "logistic", "svm": "squared_hinge", "ridge": "squared"}
# The outputs of a part's rows, which some of the solver's temporaries have the size of.
_PART_VALUES = 1 << 22
# The outputs of all rows, up to which 256 MiB may be spent on saving two evaluations of the loss.
_MOST_KEPT = 1 << 24


def shape_of(coding: Coding) -> tuple[int, int]:
    """Of the weights."""
    classes = len(coding.classes or ())
    return classes if classes > 2 else 1, coding.encoder.width + 1


def column_order(encoder: Encoder) -> np.ndarray:
    """Where each of the objective's columns is in the model's weights."""
    names = [*encoder.scales, *encoder.embeddings, *encoder.categories, *encoder.vocabularies]
    places = [np.arange(encoder.positions[name].start, encoder.positions[name].stop) for name in names]
    return np.concatenate([*places, [encoder.width]])


def objective_of(settings: Settings, segments: Sequence[Segment], coding: Coding) -> Objective:
    (outputs, width), encoder, rows = shape_of(coding), coding.encoder, sum(map(len, segments))
    _require_room(rows, encoder)
    form = Form(terms_for(_LOSSES[settings.model], outputs), intercept=True)
    penalty, live = np.append(np.full(width - 1, settings.options["l2"]), 0.0), np.ones(width, bool)
    if encoder.vocabularies:
        block, targets = _coded(segments, coding)
        return scaled_objective(form, _groups(block, segments, encoder), targets, np.ones(rows), penalty, live)
    keeps = rows * outputs <= _MOST_KEPT
    parts = [HostPart(*_coded(some, coding), keeps) for some in _runs(segments, _PART_VALUES // outputs)]
    extent = np.max([part.block.extent for part in parts], axis=0)
    return Objective(form, parts, penalty, live, extent=np.append(extent, 1.0))


def _require_room(rows: int, encoder: Encoder) -> None:
    if rows * (width := _numbers_in(encoder) + len(encoder.categories)) > MOST_VALUES:
        raise InputError(
            f"{rows:,} rows of {width:,} encoded columns are over the limit of {MOST_VALUES:,} values. List some "
            "columns under drop."
        )


def _numbers_in(encoder: Encoder) -> int:
    return len(encoder.scales) + sum(encoder.embeddings.values())


def _runs(segments: Sequence[Segment], rows: int) -> Iterator[list[Segment]]:
    """Each ends once it has this many rows."""
    run, count = list[Segment](), 0
    for segment in segments:
        if count >= rows:
            yield run
            run, count = [], 0
        run.append(segment)
        count += len(segment)
    yield run


def _coded(segments: Sequence[Segment], coding: Coding) -> tuple[CodedRows, np.ndarray]:
    """Every column but those of terms, and the targets."""
    encoder, starts = coding.encoder, np.cumsum([0, *map(len, segments)]).tolist()
    recoders = {name: _Recoder(values) for name, values in encoder.categories.items()}
    classes = _Recoder(coding.classes or ())
    block = CodedRows.empty(starts[-1], _numbers_in(encoder), [len(values) for values in encoder.categories.values()])
    targets = np.empty(starts[-1], np.float64 if coding.classes is None else np.int16)

    def fill(at: int) -> None:
        segment, span, end = segments[at], slice(starts[at], starts[at + 1]), len(encoder.scales)
        for scores, (name, scale) in zip(block.numbers[:end, span], encoder.scales.items(), strict=True):
            standardised(segment.numbers(name), *scale, out=scores)
            if (missing := np.isnan(scores)).any():
                scores[missing] = 0
        for name, width in encoder.embeddings.items():
            block.numbers[end : end + width, span] = encoder.block(segment.inputs.features, name).T
            end += width
        block.put(span, [recoded(*segment.categories(name)) for name, recoded in recoders.items()])
        targets[span] = segment.target_numbers() if coding.classes is None else classes(*segment.target_categories())

    list(on_threads(fill, range(len(segments))))
    return block, targets


def _groups(block: CodedRows, segments: Sequence[Segment], encoder: Encoder) -> list[np.ndarray | Scaled]:
    """The columns of a table with terms, whose solve is that of a wide sparse matrix."""
    one_hot = dataclasses.replace(block, numbers=block.numbers[:0])
    texts = pa.concat_tables([each.inputs.features.select(list(encoder.vocabularies)) for each in segments])
    matrices = [one_hot.matrix(np.arange(len(block)), intercept=False)] if block.joints else []
    matrices += [encoder.block(texts, name) for name in encoder.vocabularies]
    return [block.numbers.T, *(Scaled(Counts.of(matrix)) for matrix in matrices)]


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
