"""A federation's shared model, which remembers its pruned channels and how it is trained."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, UnsupportedError, require_choice, require_count, require_number
from jaxunlearn.core.history import History
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.models.model import Model, Source, precision_scope, require_model
from jaxunlearn.core.models.pytree import CACHE, PROVENANCE
from jaxunlearn.core.scratch import initial_model
from jaxunlearn.training.placement import require_unsharded
from jaxunlearn.training.recipe import Recipe

Algorithm: TypeAlias = Literal["fedavg", "fedsgd"]
# So many that no momentum remembers their start.
SETTLED_STEPS = 2**30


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
    """A layer's pruned channels, with the path and the channel axis of each array that is zero at them."""

    layer: str
    channels: Sequence[int]
    arrays: Sequence[tuple[str, int]]


class Record(NamedTuple):
    """What a federated model remembers besides its weights.

    Attributes:
        forgotten: The classes that requests have removed. Later rounds leave their rows out.
        hidden: Those of them whose output weights were reset.
        clients: The names of those that have been invited to train it, and have not left.
        left: The names of those that have. They are never asked again.
        erasures: A client and a ticket, for each request about some of its rows. Only the client knows which rows a
            ticket stands for, and it may not train unless it does.
        holdings: In a simulation, each client that remains and a hash of all its rows.
    """

    pruned: Sequence[Pruned] = ()
    forgotten: tuple[int, ...] = ()
    hidden: tuple[int, ...] = ()
    federation: Federation | None = None
    recipe: Recipe | None = None
    clients: tuple[str, ...] = ()
    left: tuple[str, ...] = ()
    erasures: tuple[tuple[str, str], ...] = ()
    holdings: tuple[tuple[str, str], ...] = ()


class Leaving(NamedTuple):
    """A request as a server sees it, with no row's id and no person's name. The fields are as in `Record`."""

    classes: tuple[int, ...] = ()
    clients: tuple[str, ...] = ()
    erasures: tuple[tuple[str, str], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FederatedModel(Model):
    """A network that clients train together. Its pruned channels stay at zero in every federated step."""

    # None inside a JAX transformation, and in what comes out of one.
    record: Record | None = dataclasses.field(default=None, metadata=PROVENANCE)
    # The float32 values that narrower weights were rounded from. Rounding every round would lose small updates.
    unrounded: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, metadata=CACHE)

    kind: ClassVar[str] = "federated"
    may_pool: ClassVar[bool] = False

    @property
    def pruned(self) -> dict[str, tuple[int, ...]]:
        """The pruned output channels of each convolution that has any, by its kernel's path in `params`."""
        return {each.layer: tuple(each.channels) for each in record_of(self).pruned}

    @property
    def clients(self) -> tuple[str, ...]:
        """The names of the clients that train it, without those that have left."""
        return record_of(self).clients

    def alternatives(self, change: Change | None) -> str:
        return (
            "ju.federated.Restart(), ju.federated.Retrain() or, if the clients' rows may be pooled, "
            "ju.federated.Pooled(method)"
        )

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        record, (settings, arrays) = record_of(self), super().export()
        own = {name: value for name, value in record._asdict().items() if name != "recipe"}
        return settings | own | {"federation": record.federation and dataclasses.asdict(record.federation)}, arrays

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], history: History, source: Source
    ) -> "FederatedModel":
        like = as_federated(source.like or initial_model(source.recipe, jax.random.key(0)))
        record = Record(
            pruned=[Pruned(*each) for each in settings["pruned"]],
            forgotten=tuple(settings["forgotten"]),
            hidden=tuple(settings["hidden"]),
            federation=settings["federation"] and Federation(**settings["federation"]),
            recipe=source.recipe or (like.record or Record()).recipe,
            # The first release kept none of these.
            clients=tuple(settings.get("clients", ())),
            left=tuple(settings.get("left", ())),
            erasures=tuple((client, ticket) for client, ticket in settings.get("erasures", ())),
            holdings=tuple((client, digest) for client, digest in settings.get("holdings", ())),
        )
        return super().restore(settings, arrays, history, source._replace(like=like)).replace(record=record)


def as_federated(model: Model) -> FederatedModel:
    require_model(model)
    if isinstance(model, FederatedModel):
        return model
    if model.kind != "model":
        raise UnsupportedError(f"A federation trains one network, not a {type(model).__name__}.")
    require_unsharded(model)
    return FederatedModel(**_shared_fields(settled(model)), record=Record())


def settled(model: Model) -> Model:
    """With the same outputs, from running statistics that are plain averages however many steps follow.

    Equinox's BatchNorm(mode="batch") divides them by 1 − momentum^steps, but a federation exchanges no counts.
    """
    if not (hasattr(model.forward, "blank_state") and "batch_stats" in model.state):
        return model

    def counts(layer: Any) -> bool:
        return getattr(layer, "batch_counter", None) is not None

    module, state = model.to_equinox()
    with precision_scope(model):
        for norm in filter(counts, jax.tree.leaves(module, is_leaf=counts)):
            steps, averages = state.get(norm.batch_counter), state.get(norm.batch_state_index)
            scale = 1 - norm.momentum ** int(steps) if steps else 1
            state = state.set(norm.batch_state_index, tuple(each / scale for each in averages))
            state = state.set(norm.batch_counter, steps * 0 + SETTLED_STEPS)
    return model.replace(state=Model.from_equinox(module, state).state)


def as_plain(model: FederatedModel) -> Model:
    return Model(**_shared_fields(model))


def first_global_model(recipe: Recipe, seed: int) -> FederatedModel:
    """With the weights that `ju.train` starts from."""
    return with_record(as_federated(initial_model(recipe, jax.random.split(jax.random.key(seed))[0])), recipe=recipe)


def record_of(model: Model) -> Record:
    """Raises if it is lost: taken for empty, it would let pruned channels and forgotten classes be trained again."""
    record = model.record if isinstance(model, FederatedModel) else Record()
    if record is None:
        raise InputError(
            "This federated model has been through jit or another JAX transformation, so it no longer knows its "
            "pruned channels and forgotten classes. Put its weights into the model that went in: "
            "model.replace(params=new.params, state=new.state)."
        )
    return record


def with_record(model: FederatedModel, **fields: Any) -> FederatedModel:
    return model.replace(record=record_of(model)._replace(**fields))


def after_leaving(model: FederatedModel, leaving: Leaving) -> FederatedModel:
    """With the request in its record, so that no later round brings the rows back."""
    record = record_of(model)
    return with_record(
        model,
        forgotten=tuple(sorted({*record.forgotten, *leaving.classes})),
        clients=tuple(sorted({*record.clients} - {*leaving.clients})),
        left=tuple(sorted({*record.left, *leaving.clients})),
        erasures=tuple(dict.fromkeys([*record.erasures, *leaving.erasures])),
    )


def in_place_of(old: Model, new: FederatedModel) -> FederatedModel:
    """New weights with the old model's account of how it is trained, and of who and what must stay out."""
    return new.replace(record=record_of(old)._replace(pruned=record_of(new).pruned, hidden=record_of(new).hidden))


def recipe_for(model: Model, given: Recipe | None, optimizer: Any = None) -> Recipe:
    """The given recipe or else the model's own, with `optimizer` in it if there is one."""
    own = record_of(model).recipe
    if (recipe := given or own) is None:
        raise InputError("This model does not know its recipe. Pass one to the method, or to ju.load as recipe=.")
    return recipe if optimizer is None else dataclasses.replace(recipe, optimizer=optimizer)


def _shared_fields(model: Model) -> dict[str, Any]:
    return {field.name: getattr(model, field.name) for field in dataclasses.fields(Model)}
