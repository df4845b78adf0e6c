"""`[model]` of the kind `sisa`."""

from typing import ClassVar, Literal

from jax.sharding import Mesh
from pydantic import PositiveInt

import jaxunlearn
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.experiment.config.models.network import Network
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.sisa.layout import require_stages
from jaxunlearn.training.placement import local_mesh
from jaxunlearn.training.recipe import require_fillable
from jaxunlearn.training.retrain import Trainer


class Sisa(Network):
    """An ensemble of networks, with the arguments of `ju.sisa.fit`. The retrain is a whole new ensemble."""

    kind: Literal["sisa"]  # type: ignore[assignment]
    shards: PositiveInt
    slices: PositiveInt = 1
    head: Literal["joint"] | None = None

    family: ClassVar[str] = "sisa"

    def prepared(self, split: Split, seed: int) -> Split:
        require_stages(self.shards, self.slices)
        require_fillable(self.recipe(split), split.training)
        return super().prepared(split, seed)

    def trainers(self, split: Split, *, progress: bool) -> tuple[Trainer, Trainer]:
        recipe = self.recipe(split)

        def fit(data: Dataset, seed: int, mesh: Mesh | None = None) -> Model:
            mesh = local_mesh() if mesh is None else mesh
            return jaxunlearn.sisa.fit(
                recipe,
                data,
                shards=self.shards,
                slices=self.slices,
                head=self.head,
                seed=seed,
                mesh=mesh,
                progress=progress,
            )

        return fit, fit
