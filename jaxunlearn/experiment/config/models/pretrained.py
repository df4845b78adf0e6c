"""`[model]` of the kind `pretrained`."""

import dataclasses
import inspect
import logging
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, PositiveInt

from jaxunlearn import audit, pretrained
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.curvature.convex.labels import Classes
from jaxunlearn.experiment.config.section import Section, require_settings
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.training.placement import local_mesh
from jaxunlearn.training.retrain import Trainer

log = logging.getLogger(__name__)


class Pretrained(Section):
    """The arguments of `ju.pretrained.load` and `fit`.

    The encoder is frozen, and a row's features do not depend on the other rows. So a run embeds each row once, and all
    its models are heads on those features: the very heads that the raw rows would give.
    """

    kind: Literal["pretrained"]
    encoder: str
    pooling: Literal["mean", "cls"] | None = None
    max_tokens: PositiveInt | None = None
    revision: str | None = None
    head: Literal["ridge", "logistic"] = "ridge"
    settings: dict[str, Any] = Field(default_factory=dict)

    family: ClassVar[str] = "pretrained"
    classifies: ClassVar[bool] = True

    @pydantic.model_validator(mode="after")
    def _require_buildable(self) -> Self:
        self._head()
        return self

    def embedded(self, split: Split, folder: Path, *, progress: bool) -> Split:
        """With the encoder's features in place of the texts or images."""
        source = folder / self.encoder if (folder / self.encoder).is_dir() else self.encoder
        encoder = pretrained.load(source, pooling=self.pooling, max_tokens=self.max_tokens, revision=self.revision)
        self._head().require_size(len(split.training), encoder.width, len(Classes.of(split.training).labels))

        def features(data: Dataset, name: str) -> Dataset:
            log.info("Embedding %s %s rows", f"{len(data):,}", name)
            x = encoder.embed(data, mesh=local_mesh(), progress=progress)
            return Dataset(x, data.y, ids=data.ids, subjects=data.subjects)

        start = time.perf_counter()
        training = features(split.training, "training")
        return dataclasses.replace(
            split,
            training=training,
            embedding_seconds=time.perf_counter() - start,
            holdout=features(split.holdout, "holdout"),
            validation=split.validation and features(split.validation, "validation"),
        )

    def trainers(self, split: Split, *, progress: bool) -> tuple[Trainer, Trainer]:
        return self._fit, self._fit

    def predictions_and_losses(self, model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        return model.predict(data), audit.per_sample_loss(model, data)

    def _head(self) -> Any:
        from jaxunlearn.pretrained.heads.model import HEADS

        if "seed" in self.settings:
            raise ValueError("The head takes its seed from the run. Set seed at the top of the config.")
        require_settings(
            f"The {self.head} head", inspect.signature(HEADS[self.head]).parameters.values(), self.settings
        )
        return HEADS[self.head](**self.settings)

    def _fit(self, data: Dataset, seed: int) -> Model:
        own_seed = seed if self.head == "ridge" else None
        return pretrained.fit(np.asarray, data, head=self.head, seed=own_seed, batch_size=4096, **self.settings)
