"""The baseline that every other method is measured against."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.guarantee import Guarantee
from jaxunlearn.core.method import Context, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change

Trainer: TypeAlias = Callable[[Dataset, int], Model]


@dataclasses.dataclass(frozen=True)
class Retrain:
    """Train from scratch on the data after the request.

    Attributes:
        trainer: A function `(data, seed) -> Model`. The guarantee holds only if it uses no other rows.
    """

    trainer: Trainer
    needs: ClassVar[frozenset[str]] = frozenset({"all_rows"})

    def __post_init__(self) -> None:
        if not callable(self.trainer):
            raise InputError(f"trainer must be a function (data, seed) -> Model, not {type(self.trainer).__name__}.")

    def check(self, model: Model, change: Change) -> None:
        """Retraining serves every model and request."""

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        retrained = self.trainer(change.after, context.seed)
        if not isinstance(retrained, Model):
            raise InputError(f"The trainer returned {type(retrained).__name__}, not a Model.")
        return Outcome(retrained, guarantee=Guarantee("exact", tolerance=0.0), status="ok", retrained=True)
