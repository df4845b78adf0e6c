"""The model that `fit` returns for a scikit-learn estimator, and how it is stored."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, cast

import numpy as np

from jaxunlearn.checkpoint.estimators import export_estimator, probes, restore_estimator, saved_version
from jaxunlearn.core.data import batches, raw
from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.data.dataset import Dataset, frame_of, is_frame, sample_of
from jaxunlearn.core.data.frames import is_pandas
from jaxunlearn.core.errors import InputError, UnsupportedError, listed, require_count
from jaxunlearn.core.history import History
from jaxunlearn.core.models.model import Model, Source, aligned_rows
from jaxunlearn.core.models.scoring import only_y
from jaxunlearn.curvature.convex.labels import indices
from jaxunlearn.curvature.convex.losses import RowLoss
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.ensemble import Ensemble, lineage_of, require_unedited
from jaxunlearn.sisa.estimators import serving
from jaxunlearn.sisa.estimators.rows import inputs_of
from jaxunlearn.sisa.estimators.shards import Shard
from jaxunlearn.sisa.estimators.template import Template
from jaxunlearn.sisa.layout import Layout
from jaxunlearn.sisa.lineage import ESTIMATORS, Lineage

# A forest gives probabilities of 0, whose loss would be infinite.
_LEAST_PROBABILITY = 1e-45
_FORM = ("targets", "width", "names", "dtypes", "blanks")
_NUMPY_NUMBERS = ("int", "uint", "float")


@dataclasses.dataclass(frozen=True, eq=False)
class Shards:
    """The fitted shards, and the shape of the rows that they answer. It stands where a network's forward pass does.

    Attributes:
        fitted: Those that have rows, in order.
        targets: The columns of y; None if it is flat.
        width: Those of x, if it is a matrix.
        names, dtypes: Those of its columns, if it is a frame.
        blanks: The constant of each of its revoked ones.
    """

    fitted: dict[int, Shard]
    targets: int | None
    width: int | None
    names: list[Any] | None
    dtypes: list[str]
    blanks: list[Any]
    route: ClassVar[None] = None

    @classmethod
    def of(cls, fitted: Mapping[int, Shard], data: Dataset) -> Self:
        targets, fitted = data.y.shape[1] if data.y.ndim == 2 else None, dict(sorted(fitted.items()))
        if not is_frame(data):
            return cls(fitted, targets, next(iter(sample_of(data).shape[1:]), None), None, [], [])
        first = frame_of(data, slice(0, 1))
        blanks = [first.iloc[:, at].tolist()[0] for at in data.revoked]
        plain = [value if isinstance(value, str | int | float) else str(value) for value in blanks]
        return cls(fitted, targets, None, first.columns.tolist(), list(map(str, first.dtypes)), plain)

    @property
    def probed(self) -> tuple[list[Any], probes.Form]:
        """The user's estimators, and the form of their rows."""
        estimators = [shard.estimator for shard in self.fitted.values() if not shard.is_single]
        return estimators, probes.Form(self.width, self.names, self.dtypes)

    def __call__(self, *_: Any) -> NoReturn:
        raise UnsupportedError("Estimators run on the host, so JAX cannot trace them. Use .predict(x) outside jit.")


def squared_error(outputs: Any, targets: Any) -> Any:
    """For each row, the mean over its targets."""
    return ((outputs - targets.reshape(outputs.shape)) ** 2).reshape(len(outputs), -1).mean(axis=1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShardedEstimator(Ensemble):
    """A fitted scikit-learn estimator for each shard. They have their say in proportion to their rows.

    The estimators are no arrays, so `params` has only a digest of each.
    """

    forward: Shards  # type: ignore[assignment]
    template: Template

    kind: ClassVar[str] = ESTIMATORS
    holds_estimators: ClassVar[bool] = True
    takes_frames: ClassVar[bool] = True

    def __repr__(self) -> str:
        guarantee = f", {self.guarantee}" if self.guarantee else ""
        return f"Ensemble({self.shards:,} shards of {type(self.template.estimator).__name__}{guarantee})"

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted labels; None for a regression. A class leaves with its last row, and joins with its first."""
        labels = [shard.labels for shard in self.forward.fitted.values() if shard.labels is not None]
        return np.unique(np.concatenate(labels)) if labels else None

    def to_sklearn(self) -> Any:
        """One fitted estimator that predicts as the ensemble does, made of scikit-learn's own classes and yours."""
        return copy.deepcopy(self._served)

    def member(self, shard: int) -> Model:
        """One shard alone. Its own estimator is `to_sklearn().estimators_[0]`, if no feature was revoked."""
        require_count("shard", shard, least=0)
        if shard not in self.forward.fitted:
            raise InputError(f"Shard {shard} has no rows, and so no estimator. These have: {listed(self.active)}.")
        alone = dataclasses.replace(self.forward, fitted={shard: self.forward.fitted[shard]})
        history = History(revoked=self.revoked).reading(self.history.schema)
        return self.replace(forward=alone, lineage=None, history=history, **_leaves(alone, self.shards))

    def predict(self, x: Any) -> np.ndarray:
        """Labels, with ties to the first; or a regression's mean."""
        return self._answers("predict", x)

    def probabilities(self, x: Any) -> np.ndarray:
        """A column for each of `classes`: the mean probability or vote, corrected for shards that lack the class."""
        if not self.template.classifies:
            raise UnsupportedError("A regression has no probabilities. Use .predict(x).")
        return self._answers("predict_proba", x)

    def logits(self, x: Any) -> np.ndarray:
        """The logarithm of `probabilities`, or a regression's mean."""
        if not self.template.classifies:
            return self.predict(x)
        return np.log(np.maximum(self.probabilities(x), _LEAST_PROBABILITY, dtype=np.float64))

    def class_logits(self, outputs: Any) -> Any:
        return outputs if self.template.classifies else None

    def class_labels(self, data: Dataset) -> np.ndarray | None:
        return self.classes

    def check_inputs(self, batch: Batch) -> None:
        """The estimator is the judge of them."""

    def chunk_outputs(self, batch: Batch, size: int) -> np.ndarray:
        return batches.pad(self.logits(batch), size)

    def chunk_scores(self, batch: Batch, targets: np.ndarray, size: int) -> tuple[Any, Any]:
        outputs = self.logits(batch)
        if self.template.classifies:
            losses = np.where(targets < 0, np.inf, -outputs[np.arange(len(targets)), targets])
        else:
            losses = squared_error(outputs, targets)
        return batches.pad(outputs, size), batches.pad(losses, size)

    def targets(self, data: Dataset) -> np.ndarray:
        y = only_y(data)
        return y if (classes := self.classes) is None else indices(tuple(classes.tolist()), y)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        require_unedited(self)
        known, shards = lineage_of(self), self.forward
        settings: dict[str, Any] = {"form": {name: getattr(shards, name) for name in _FORM}}
        settings |= {"shards": self.shards, "seed": known.layout.seed, "aggregate": self.template.aggregate}
        settings |= {"active": list(self.active), "names": known.names, "identity": known.identity}
        settings |= {"token": known.token, "earlier_sizes": sorted(known.earlier_sizes)}
        arrays = {"estimator": export_estimator(self.template.estimator)}
        arrays |= {"probes": export_estimator(probes.probes_of(*shards.probed))}
        arrays |= {f"shard {at}": shard.exported for at, shard in shards.fitted.items()}
        return settings, arrays | ({"roster": np.sort(known.roster)} if known.earlier_sizes else {})

    def write_parts(self, folder: Path) -> list[str]:
        lineage_of(self).claim(folder)
        return []

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> Self:
        trusted = list(source.recipe) if isinstance(source.recipe, list | tuple) else [source.recipe]
        trusted += [source.like.template.estimator] if isinstance(source.like, ShardedEstimator) else []

        def read(name: str) -> Any:
            return restore_estimator(arrays[name], trusted, where=source.folder, any_version=True)

        template = Template(read("estimator"), settings["aggregate"])
        shards = Shards({at: Shard(*read(f"shard {at}")) for at in settings["active"]}, **settings["form"])
        if version := saved_version(arrays["estimator"]):
            probes.require_repeated(*shards.probed, read("probes"), source.folder, version)
            # Built anew by this version's constructors, as a fresh fit's would be.
            template = Template.of(template.estimator, template.aggregate)
        lineage = Lineage(
            template,
            Layout(settings["shards"], 1, settings["seed"]),
            tuple(map(tuple, settings["names"])),
            Checkpoints(source.folder),
            {},
            ancestors=frozenset(),
            roster=arrays.get("roster", np.zeros(0, np.uint64)),
            earlier_sizes=frozenset(settings["earlier_sizes"]),
            loaded=True,
        )
        return cast(Self, ensemble_of(lineage, shards).replace(history=history))

    @cached_property
    def _served(self) -> Any:
        shards, names = self.forward, self.forward.names
        estimator = serving.combined(shards.fitted, self.template.aggregate, self.classes, shards.targets)
        if not (revoked := tuple(map(int, self.revoked))):
            return estimator
        if names is None:
            assert shards.width is not None
            return serving.blanking_matrix(estimator, shards.width, revoked)
        blanks = {names[at]: (value, shards.dtypes[at]) for at, value in zip(revoked, shards.blanks, strict=True)}
        return serving.blanking_frame(estimator, names, blanks)

    def _answers(self, method: str, x: Any) -> np.ndarray:
        if batches.is_traced(x):
            self.forward()
        try:
            x = self._inputs(x)
            if len(x) if isinstance(x, list) else x.shape[:1] != (0,):
                return np.asarray(getattr(self._served, method)(x))
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            raise InputError(
                f"The shards' estimators cannot answer these rows: {type(error).__name__}: {str(error).rstrip('.')}. "
                "Pass rows like those of the fit."
            ) from error
        if (classes := self.classes) is None:
            return np.zeros((0,) if self.forward.targets is None else (0, self.forward.targets))
        return classes[:0] if method == "predict" else np.zeros((0, len(classes)))

    def _inputs(self, x: Any) -> Any:
        """As the shards were fitted on them. Named columns go by name."""
        if isinstance(x, str):
            raise InputError("x must be a list of rows, not one text. Pass [text].")
        x = inputs_of(aligned_rows(self, x)) if isinstance(x, Dataset) else x
        if (names := self.forward.names) is None:
            if batches.is_sparse(x):
                return x
            return np.asarray(x) if (texts := raw.as_raw(x)) is None else _listed_rows(texts)
        return self._frame(x, names)

    def _frame(self, x: Any, names: list[Any]) -> Any:
        import pandas as pd

        if hasattr(x, "columns") and not is_pandas(x):
            x = pd.DataFrame({name: x[name].to_numpy() for name in x.columns})
        if is_pandas(x) and x.ndim == 2:
            x = x.rename(columns=lambda name: name if name in names else str(name))
            wanted = [name for at, name in enumerate(names) if at not in self.revoked]
            if absent := [name for name in wanted if name not in x.columns]:
                raise InputError(f"x lacks the columns {listed(absent)}, which the ensemble was fitted on. Add them.")
            return x[wanted]
        rows = np.asarray(x, None if isinstance(x, np.ndarray) else object)
        if rows.shape[1:] != (len(names),):
            raise InputError(f"x has shape {rows.shape}, but needs the columns {listed(names)}. Pass a DataFrame.")
        # A frame of numbers travels as one matrix, in which its integers have become floats.
        frame = pd.DataFrame(rows, columns=names).infer_objects()
        for name, dtype in zip(names, self.forward.dtypes, strict=True):
            if frame[name].dtype.kind == "f" and frame[name].notna().all() and dtype.startswith(_NUMPY_NUMBERS):
                cast_back = frame[name].to_numpy().astype(dtype)
                frame[name] = cast_back if (cast_back == frame[name]).all() else frame[name]
        return frame


def ensemble_of(lineage: Lineage[Template], shards: Shards) -> ShardedEstimator:
    template, leaves = lineage.members, _leaves(shards, lineage.layout.shards)
    return ShardedEstimator(
        **leaves,
        loss=RowLoss("logistic") if template.classifies else squared_error,
        forward=shards,
        template=template,
        _member_structure=None,
        lineage=dataclasses.replace(lineage, weights=(leaves["params"]["digests"], leaves["state"]["empty"])),
    )


def _leaves(shards: Shards, count: int) -> dict[str, Any]:
    digests, empty = np.zeros((count, 32), np.uint8), np.ones(count, np.float32)
    for at, shard in shards.fitted.items():
        digests[at], empty[at] = np.frombuffer(bytes.fromhex(shard.digest), np.uint8), 0
    return {"params": {"digests": digests}, "state": {"empty": empty}}


def _listed_rows(rows: np.ndarray) -> list[Any]:
    rows = raw.opened(rows)
    raw.require_valid(rows, np.arange(len(rows)), "x")
    return rows.tolist()
