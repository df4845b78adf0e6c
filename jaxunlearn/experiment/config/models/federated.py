"""`[model]` of the kind `federated`."""

import dataclasses
from typing import Any, ClassVar, Literal

from jax.sharding import Mesh
from pydantic import PositiveInt

import jaxunlearn
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.experiment.config.models.network import Network
from jaxunlearn.experiment.config.optimizers import Fraction
from jaxunlearn.experiment.config.section import Repeats
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.training.recipe import require_fillable
from jaxunlearn.training.retrain import Trainer


class Federated(Network):
    """A network, with the arguments of `ju.federated.partition` and `train`. `epochs` are local epochs a round."""

    kind: Literal["federated"]  # type: ignore[assignment]
    epochs: Repeats = 1
    clients: PositiveInt
    dirichlet: float | None = None
    bias: float | None = None
    rounds: Repeats
    clients_per_round: PositiveInt | None = None
    dropout: Fraction = 0.0
    algorithm: Literal["fedavg", "fedsgd"] = "fedavg"

    family: ClassVar[str] = "federated"

    def prepared(self, split: Split, seed: int) -> Split:
        require_fillable(self.recipe(split), split.training)
        options = self.model_dump(include={"clients", "dirichlet", "bias"})
        training = jaxunlearn.federated.partition(super().prepared(split, seed).training, **options, seed=seed)
        return dataclasses.replace(split, training=training)

    @property
    def federation(self) -> dict[str, Any]:
        return self.model_dump(include={"rounds", "clients_per_round", "dropout", "algorithm"})

    def trainers(self, split: Split, *, progress: bool) -> tuple[Trainer, Trainer]:
        recipe = self.recipe(split)

        def train(data: Dataset, seed: int, mesh: Mesh | None = None) -> Model:
            return jaxunlearn.federated.train(recipe, data, **self.federation, seed=seed, mesh=mesh, progress=progress)

        return train, train
