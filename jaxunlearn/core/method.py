"""The protocol that every unlearning method follows, ours and a user's alike."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, get_args, runtime_checkable

import jax

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import InputError, require_choice
from jaxunlearn.core.guarantee import EMPIRICAL, Guarantee
from jaxunlearn.core.history import Status


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What `unlearn` hands a method besides the model and the change.

    Attributes:
        seed: The source of all the method's randomness.
        validation: Unseen rows that the method may use to stop or tune.
        mesh: The devices to spread the work over.
        batch_axis: The mesh's axis to split batches over, if the user named one.
        progress: Whether long work should show a progress bar on standard error.
    """

    seed: int = 0
    validation: Dataset | None = None
    mesh: jax.sharding.Mesh | None = None
    batch_axis: str | None = None
    progress: bool = False

    @property
    def key(self) -> jax.Array:
        """`seed` as a JAX key."""
        return jax.random.key(self.seed)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a method returns. The defaults claim nothing.

    Attributes:
        guarantee: For this request alone; `unlearn` combines it with the model's earlier ones.
        status: "ok" only if the target and the utility budget were measured and met, or hold by construction.
        diagnostics: Whatever else the method has to tell, which the `Result` carries.
        retrained: The model was trained from scratch, so earlier guarantees and failures no longer limit it.
        commit: Makes the request final on disk. `unlearn` calls it last, with the result's model, unless the request
            has failed.
    """

    model: Any
    _: dataclasses.KW_ONLY
    guarantee: Guarantee = EMPIRICAL
    status: Status = "unchecked"
    diagnostics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    retrained: bool = False
    commit: Callable[[Any], None] | None = None

    def __post_init__(self) -> None:
        require_choice("status", self.status, get_args(Status))
        if not isinstance(self.guarantee, Guarantee):
            raise InputError(f"guarantee must be a ju.Guarantee, not {self.guarantee!r}.")


@runtime_checkable
class Method(Protocol):
    """An unlearning method. Any object with these three members can be passed to `unlearn`.

    A request that adds rows is refused, unless the method also has `serves_additions = True`.
    """

    @property
    def needs(self) -> frozenset[str]:
        """Any of "retain" (some untouched rows), "all_rows" (data that is not partial) and "validation"."""

    def check(self, model: Any, change: Change) -> None:
        """Raise `UnsupportedError` if this model or change cannot be served. Runs before any work."""

    def apply(self, model: Any, change: Change, context: Context) -> Outcome:
        """Unlearn, leaving the arguments unchanged."""


def require_method(method: Any) -> None:
    if isinstance(method, type) or not all(hasattr(method, name) for name in ("needs", "check", "apply")):
        raise InputError(f"method must be an instance with needs, check and apply, like Newton(), not {method!r}.")
