"""The baseline that every other method is measured against."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeAlias

from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError, UnsupportedError
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change


class _Recipe(Protocol):
    def _train(self, data: Dataset, **options: Any) -> Model: ...


Trainer: TypeAlias = _Recipe | Callable[[Dataset, int], Model]


@dataclasses.dataclass(frozen=True)
class Retrain:
    """Train from scratch on the data after the request.

    Attributes:
        trainer: A `Recipe`, or a function `(data, seed) -> Model`. The guarantee holds only if it uses no other rows.
    """

    trainer: Trainer
    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        if not (callable(self.trainer) or hasattr(self.trainer, "_train")):
            raise InputError(
                f"trainer must be a Recipe or a function (data, seed) -> Model, not {type(self.trainer).__name__}."
            )

    def check(self, model: Model, change: Change) -> None:
        if not (model._may_pool or callable(self.trainer)):
            raise UnsupportedError(f"A recipe would pool the clients' rows. Use {model._alternatives(change)}.")

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        if callable(self.trainer):
            retrained = self.trainer(change.after, context.seed)
        else:
            retrained = self.trainer._train(
                change.after, seed=context.seed, mesh=context.mesh, progress=context.progress
            )
        if not isinstance(retrained, Model):
            raise InputError(f"The trainer returned {type(retrained).__name__}, not a Model. See ju.Model.from_nnx.")
        return Outcome(retrained, guarantee=BITWISE, status="ok", retrained=True)
