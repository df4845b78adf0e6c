"""A frozen encoder with an exact head."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, borrowed, revoking
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError
from jaxunlearn.core.history import History, inherited_guarantee, is_edited, stamped
from jaxunlearn.core.models.model import Model, PyTree, Source, aligned_rows
from jaxunlearn.core.models.pytree import CACHE, PROVENANCE
from jaxunlearn.core.models.scoring import only_y, scores_on_host
from jaxunlearn.curvature.convex.labels import Classes, Labels, indices
from jaxunlearn.curvature.convex.losses import RowLoss
from jaxunlearn.pretrained.encoder import Encoder
from jaxunlearn.pretrained.heads import rows as embedded
from jaxunlearn.pretrained.heads.functions import Function
from jaxunlearn.pretrained.heads.head import Fitted, Head
from jaxunlearn.pretrained.heads.logistic import LogisticHead
from jaxunlearn.pretrained.heads.ridge import RidgeHead

HEADS = {"ridge": RidgeHead, "logistic": LogisticHead}
_SAMPLE, _MOST_UNTRIED = 1024, 0.5


def _untraceable(params: PyTree, state: PyTree, x: Batch, key: Any, train: bool) -> Any:
    raise UnsupportedError("This model reads raw rows on the host, so JAX cannot trace it. Use .logits(x) outside jit.")


class Cache(NamedTuple):
    """The embedded training rows, and the head's solver."""

    rows: Dataset
    solver: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadModel(Model):
    """A classifier of raw texts or images, made by `fit`. Its `params` are the head's."""

    encoder: Encoder | Function
    head: Head
    labels: Labels
    counts: tuple[int, ...] | None = dataclasses.field(default=None, metadata=PROVENANCE)
    cache: Cache | None = dataclasses.field(default=None, metadata=CACHE)

    kind: ClassVar[str] = "pretrained"
    is_network: ClassVar[bool] = False

    def __reduce__(self) -> tuple[Any, ...]:
        # As `save` does, since the cache in memory may hold forgotten rows.
        history = self.history._replace(guarantee=inherited_guarantee(self))
        return _unpickled, (*self._export_head(), self.encoder, history)

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels. A class leaves with its last row, and joins with its first."""
        return np.array(self.labels)

    def logits(self, x: Any) -> np.ndarray:
        """One column for each of `classes`."""
        if isinstance(x, str):
            raise InputError("x must be a list of rows, not one text. Pass [text].")
        if batches.is_traced((x, self.params)):
            return _untraceable(self.params, self.state, x, None, False)
        data = revoking(aligned_rows(self, x if isinstance(x, Dataset) else borrowed(x)), self.revoked)
        if not len(data):
            return np.zeros((0, len(self.labels)))
        return self.head.logits(self.params, self.state, self.encoder.embed(data))

    def predict(self, x: Any) -> np.ndarray:
        """Labels."""
        return self.classes[self.logits(x).argmax(axis=1)]

    def alternatives(self, change: Change | None) -> str:
        return "ju.pretrained.Refit(), which is exact"

    @property
    def claims_guarantee(self) -> bool:
        return True

    def class_logits(self, outputs: Any) -> Any:
        return outputs

    def class_labels(self, data: Dataset) -> np.ndarray:
        return self.classes

    def check_inputs(self, batch: Batch) -> None:
        """The encoder is the judge of them."""

    def chunk_outputs(self, batch: Batch, size: int) -> np.ndarray:
        return batches.pad(self.logits(batch), size)

    chunk_scores = scores_on_host

    def targets(self, data: Dataset) -> np.ndarray:
        return indices(self.labels, only_y(data))

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings, arrays = self._export_head()
        described, weights = self.encoder.export()
        settings |= {"function" if isinstance(self.encoder, Function) else "encoder": described}
        return settings, arrays | _under("encoder", weights)

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> "HeadModel":
        function, own = source.encoder, _within("encoder", arrays)
        if isinstance(source.like, HeadModel) and isinstance(source.like.encoder, Function) and function is None:
            function = source.like.encoder.function
        if "encoder" in settings:
            if function is not None or source.rows is not None:
                raise StorageError(f"{source.folder} holds its own encoder. Pass only the folder.")
            return _restored(settings, arrays, Encoder.restore(settings["encoder"], own), history)
        if not callable(function):
            raise StorageError(
                f"{source.folder} holds a head on your own function, and no code is saved. Pass that function again, "
                "as ju.load(folder, encoder=function)."
            )
        model = _restored(settings, arrays, encoder := Function.restore(settings["function"], own, function), history)
        encoder.require_same(_known_rows(model, encoder, source), StorageError)
        return model

    def _export_head(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        name = next(name for name, kind in HEADS.items() if isinstance(self.head, kind))
        settings = {"head": name, "settings": vars(self.head), "labels": self.labels, "counts": self.counts}
        arrays = _under("params", self.params) | _under("state", self.state)
        if self.cache is not None:
            arrays |= _under("rows", embedded.export(self.cache.rows))
            if self.cache.solver is not None and not is_edited(self):
                arrays |= _under("solver", self.head.export(self.cache.solver))
        return settings, arrays


def head_model(encoder: Encoder | Function, head: Head, classes: Classes, fitted: Fitted, rows: Dataset) -> HeadModel:
    return HeadModel(
        params=fitted.params,
        state=fitted.state,
        loss=RowLoss("logistic"),
        forward=_untraceable,
        encoder=encoder,
        head=head,
        cache=Cache(rows, fitted.solver),
        **classes._asdict(),
    )


def _restored(
    settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], encoder: Encoder | Function, history: History
) -> HeadModel:
    head, held = HEADS[settings["head"]](**settings["settings"]), _within("rows", arrays)
    rows = embedded.restore(held) if held else None
    return HeadModel(
        params=_within("params", arrays),
        state=_within("state", arrays),
        loss=RowLoss("logistic"),
        forward=_untraceable,
        history=history,
        encoder=encoder,
        head=head,
        labels=tuple(settings["labels"]),
        counts=settings["counts"] and tuple(settings["counts"]),
        cache=None if rows is None else Cache(rows, head.restore(_within("solver", arrays), rows)),
    )


def _unpickled(*parts: Any) -> HeadModel:
    return stamped(_restored(*parts))


def _known_rows(model: HeadModel, encoder: Function, source: Source) -> tuple[Dataset, np.ndarray] | None:
    """Real rows to check the function on, with the features that the model's own gave for them."""
    held = None if model.cache is None else model.cache.rows.read(slice(0, _SAMPLE))
    if source.rows is None and encoder.untried(held) <= _MOST_UNTRIED:
        return None
    if not isinstance(source.rows, Dataset) or not len(source.rows) or model.cache is None:
        raise StorageError(
            f"Made-up rows say too little of the function of the model in {source.folder}, so only real ones can show "
            "that yours is the same. Pass source= a Dataset of some of its present training rows."
        )
    return embedded.known(model.cache.rows, revoking(aligned_rows(model, source.rows), model.revoked))


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": np.asarray(array) for name, array in arrays.items()}


def _within(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
