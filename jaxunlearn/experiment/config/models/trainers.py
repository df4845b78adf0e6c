"""How a kind of `[model]` trains each of a run's models."""

from collections.abc import Callable
from typing import NamedTuple

from jaxunlearn.core.models.model import Model
from jaxunlearn.training.retrain import Trainer


class Trainers(NamedTuple):
    """
    Attributes:
        retrain: For the baseline and the references, which are never unlearned from.
        shadow: For shadow models, which are, and so need all that the original has.
    """

    original: Callable[[], Model]
    retrain: Trainer
    shadow: Trainer
