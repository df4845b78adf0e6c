"""A federation's shared model, which remembers its pruned channels and how it is trained."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.checkpoint import storage
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnsupportedError, require_choice, require_count, require_number
from jaxunlearn.core.history import History
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.models.model import CACHE, PROVENANCE, Model, Source, precision_scope, require_model
from jaxunlearn.core.models.paths import paths
from jaxunlearn.core.scratch import initial_model
from jaxunlearn.training.recipe import Recipe

Algorithm: TypeAlias = Literal["fedavg", "fedsgd"]


@dataclasses.dataclass(frozen=True)
class Federation:
    """The settings of `train`."""

    rounds: int
    clients_per_round: int | None = None
    dropout: float = 0.0
    algorithm: Algorithm = "fedavg"

    def __post_init__(self) -> None:
        require_count("rounds", self.rounds, most=MOST_REPEATS)
        if self.clients_per_round is not None:
            require_count("clients_per_round", self.clients_per_round)
        require_number("dropout", self.dropout, zero=True, below=1)
        require_choice("algorithm", self.algorithm, get_args(Algorithm))
        for name, value in vars(self).items():
            # They are saved as JSON.
            object.__setattr__(self, name, value.item() if isinstance(value, np.generic) else value)


class Pruned(NamedTuple):
    """
    Attributes:
        arrays: The path and the channel axis of each array that is zero at those channels.
    """

    layer: str
    channels: tuple[int, ...]
    arrays: tuple[tuple[str, int], ...]

    @classmethod
    def from_json(cls, entry: list[Any]) -> "Pruned":
        layer, channels, arrays = entry
        return cls(layer, tuple(channels), tuple((path, axis) for path, axis in arrays))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FederatedModel(Model):
    """A network that clients train together. Its pruned channels stay at zero in every federated step."""

    _pruned: tuple[Pruned, ...] = dataclasses.field(default=(), metadata=PROVENANCE)
    _federation: Federation | None = dataclasses.field(default=None, metadata=PROVENANCE)
    _recipe: Recipe | None = dataclasses.field(default=None, metadata=PROVENANCE)
    # The classes that requests have removed, and those of them whose output weights were reset.
    _forgotten: tuple[int, ...] = dataclasses.field(default=(), metadata=PROVENANCE)
    _hidden: tuple[int, ...] = dataclasses.field(default=(), metadata=PROVENANCE)
    # The float32 values that narrower weights were rounded from. Rounding every round would lose small updates.
    _unrounded: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, metadata=CACHE)

    kind: ClassVar[str] = "federated"
    may_pool: ClassVar[bool] = False

    @property
    def pruned(self) -> dict[str, tuple[int, ...]]:
        """The pruned output channels of each convolution that has any, by its kernel's path in `params`."""
        return {each.layer: each.channels for each in self._pruned}

    def alternatives(self, change: Change | None) -> str:
        pooled = "ju.federated.Retrain() or, if the clients' rows may be pooled, ju.federated.Pooled(method)"
        return f"ju.federated.ClassPruning(), {pooled}" if change is not None and change.classes else pooled

    @classmethod
    def _of(cls, model: Model) -> "FederatedModel":
        require_model(model)
        if isinstance(model, FederatedModel):
            return model
        if model.kind != "model":
            raise UnsupportedError(f"A federation trains one network, not a {type(model).__name__}.")
        return cls(**{field.name: getattr(model, field.name) for field in dataclasses.fields(Model)})

    def _plain(self) -> Model:
        return Model(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Model)})

    def _paths(self) -> list[str]:
        """Of all its leaves."""
        return paths({"params": self.params, "state": self.state})

    def _weights(self) -> dict[str, np.ndarray]:
        """What clients and the server exchange: the float arrays, on the host and in at least float32."""

        def widest(path: str, leaf: np.ndarray, dtype: np.dtype) -> np.ndarray:
            if path in self._unrounded and np.array_equal(self._unrounded[path].astype(dtype), leaf):
                return self._unrounded[path]
            return leaf.astype(jnp.promote_types(dtype, jnp.float32), copy=False)

        with precision_scope(self):
            return {
                path: widest(path, np.asarray(leaf), dtype)
                for path, leaf in zip(self._paths(), jax.tree.leaves(self), strict=True)
                if jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating)
            }

    def _with_weights(self, weights: Mapping[str, np.ndarray]) -> Self:
        """With those arrays in place of its own: in its dtypes, and zero at the pruned channels."""
        kept, (old, structure) = self._kept(), jax.tree.flatten(self)
        unrounded = {}

        def placed(path: str, leaf: Any) -> Any:
            if path not in weights:
                return leaf
            values = np.where(kept[path], weights[path], 0) if path in kept else weights[path]
            if jnp.result_type(leaf).itemsize < 4:
                values = unrounded[path] = np.array(values, np.float32)
            return jax.device_put(np.array(values, jnp.result_type(leaf)))

        with precision_scope(self):
            return jax.tree.unflatten(structure, list(map(placed, self._paths(), old))).replace(_unrounded=unrounded)

    def _kept(self) -> dict[str, np.ndarray]:
        """For each array that pruning has touched, where it may be other than zero."""
        shapes = dict(zip(self._paths(), map(np.shape, jax.tree.leaves(self)), strict=True))
        kept: dict[str, np.ndarray] = {}
        for each in self._pruned:
            for path, axis in each.arrays:
                np.moveaxis(kept.setdefault(path, np.ones(shapes[path], bool)), axis, 0)[list(each.channels)] = False
        return kept

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings, arrays = storage.export_leaves(self)
        federation = self._federation and dataclasses.asdict(self._federation)
        classes = {"forgotten": self._forgotten, "hidden": self._hidden}
        return settings | {"pruned": self._pruned, "federation": federation, **classes}, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> "FederatedModel":
        like = cls._of(source.like or initial_model(source.recipe, jax.random.key(0)))
        return storage.restore_leaves(settings, arrays, like, source.folder).replace(
            history=history,
            _pruned=tuple(map(Pruned.from_json, settings["pruned"])),
            _federation=settings["federation"] and Federation(**settings["federation"]),
            _forgotten=tuple(settings["forgotten"]),
            _hidden=tuple(settings["hidden"]),
            _recipe=source.recipe or like._recipe,
        )
