"""A Dataset's rows in the form that a pipeline was fitted on."""

from typing import Any, Literal, NamedTuple

import numpy as np

from jaxunlearn.checkpoint.estimators import probes
from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.dataset import Dataset, frame_of, is_frame, is_streamed, sample_of
from jaxunlearn.core.data.schema import Names, column_order
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.training.estimators import own_targets


class Reading(NamedTuple):
    """
    Attributes:
        order: For each of the pipeline's columns, its position in the Dataset.
        names, dtypes: Those of the pipeline's columns, if it takes frames.
        series: Whether its steps take the targets as a pandas Series.
    """

    form: Literal["frame", "array", "sparse", "texts"]
    order: tuple[int, ...] = ()
    names: Names = None
    dtypes: tuple[str, ...] = ()
    series: bool = False

    @classmethod
    def of(cls, estimator: Any, data: Dataset) -> "Reading":
        sample, given = sample_of(data), data.schema.x
        if not is_frame(data):
            if raw.is_raw(sample) and raw.kind_of(sample) == "texts":
                return cls("texts")
            if is_streamed(data) or raw.is_raw(sample) or batches.is_several(sample) or sample.ndim != 2:
                raise UnsupportedError(
                    "A pipeline's rows must be a DataFrame, a matrix or a list of texts, and in memory. Pass one of "
                    "those as x to ju.Dataset."
                )
        width = len(given) if given else sample.shape[1]
        names = tuple(map(str, getattr(estimator, "feature_names_in_", ()))) or None
        order = tuple(column_order(given, names, "x") or range(width))
        if (expected := getattr(estimator, "n_features_in_", width)) != width:
            raise InputError(
                f"The pipeline was fitted on {expected:,} columns, but the data has {width:,}. Pass the raw rows, as "
                "its first step saw them."
            )
        # Text names would have been noted by any step that notes the width.
        saw_array = hasattr(estimator, "n_features_in_") and all(isinstance(name, str) for name in given or ())
        if names is None and (saw_array or not is_frame(data)):
            return cls("sparse" if batches.is_sparse(sample) else "array", order)
        reading = cls("frame", order, names or given)
        return reading._replace(dtypes=tuple(map(str, reading.rows(data, slice(0, 1)).dtypes)))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Reading":
        settings: dict[str, Any] = {name: tuple(each) if type(each) is list else each for name, each in saved.items()}
        return cls(**settings)

    @property
    def probe_form(self) -> probes.Form:
        if self.form == "frame":
            return probes.Form(None, list(self.names or range(len(self.order))), list(self.dtypes))
        return probes.Form(len(self.order) or None, None, [])

    def rows(self, data: Dataset, rows: Any = slice(None), columns: Any = None) -> Any:
        """A copy, which a step may change in place. `columns` counts as the pipeline does; a number gives a vector."""
        if self.form == "texts":
            return data.read(rows).tolist()
        chosen = list(range(len(self.order))) if columns is None else np.atleast_1d(columns).tolist()
        positions, single = [self.order[each] for each in chosen], isinstance(columns, int)
        if is_frame(data):
            x = frame_of(data, rows, [data.schema.x[at] for at in positions] if data.schema.x else positions)
            x = x if self.form == "frame" else x.to_numpy(copy=True)
        else:
            x = data.read(rows)[:, positions]
            if self.form == "frame" and self.names:
                import pandas

                x = pandas.DataFrame(batches.dense(x), columns=[self.names[each] for each in chosen])
        return getattr(x, "iloc", x)[:, 0] if single else x

    def targets(self, data: Dataset) -> Any:
        """A copy, numbered as `rows` are."""
        if not self.series:
            return own_targets(data)
        import pandas

        return pandas.Series(own_targets(data))

    def blanks(self, data: Dataset) -> tuple[Any, ...]:
        """What each revoked column of a frame holds, by the pipeline's count; a time as text."""
        if not data.revoked or not (self.form == "frame" or is_frame(data)):
            return ()
        first, revoked = self._replace(form="frame").rows(data, slice(0, 1)), self.columns_at(data.revoked)
        blanks = [first.iloc[:, at].tolist()[0] if at in revoked else None for at in range(len(self.order))]
        return tuple(each if isinstance(each, str | int | float | None) else str(each) for each in blanks)

    def columns_at(self, positions: Any) -> list[int]:
        """Those of the Dataset's columns, as the pipeline counts them."""
        return sorted(self.order.index(each) for each in positions)
