"""`[model]` of the kind `linear`."""

from functools import partial
from typing import ClassVar, Literal

import numpy as np

from jaxunlearn import audit, linear
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError
from jaxunlearn.core.models.model import Model
from jaxunlearn.experiment.config.section import Section
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.training.retrain import Trainer


class Certificate(Section):
    epsilon: float
    delta: float
    budget: float


class Linear(Section):
    """The arguments of `ju.linear.fit`, which checks their ranges."""

    kind: Literal["linear"]
    loss: Literal["logistic", "squared", "squared_hinge"] = "logistic"
    l2: float = 1.0
    intercept: bool = True
    penalize_intercept: bool = False
    certify: Certificate | None = None

    family: ClassVar[str] = "linear"

    @property
    def classifies(self) -> bool:
        return self.loss != "squared"

    def prepared(self, split: Split, seed: int) -> Split:
        if (shape := split.training.x.shape[1:])[1:]:
            raise InputError(f'A linear model takes flat rows, not rows of shape {shape}. Use kind = "network".')
        return split

    def trainers(self, split: Split, *, progress: bool) -> tuple[Trainer, Trainer]:
        # Only unlearning needs the inverse Hessian, so charging it to the baseline would inflate every speed-up.
        return partial(self._fit, cache=True), partial(self._fit, cache=False)

    def predictions_and_losses(self, model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(model.predict(data.x)), audit.per_sample_loss(model, data)

    def _fit(self, data: Dataset, seed: int, *, cache: bool) -> Model:
        # Seeded, so that the retrain draws the original's noise and each reference its own. No model is exported.
        certify = None if self.certify is None else linear.Certify(**self.certify.model_dump(), seed=seed)
        return linear.fit(data, **self.model_dump(exclude={"kind", "certify"}), certify=certify, cache=cache)
