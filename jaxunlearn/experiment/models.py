"""The kinds of `[model]`. A new kind is a Section with the members of `Linear`, added to `ModelKind`."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from jaxunlearn import linear
from jaxunlearn.core.dataset import Dataset
from jaxunlearn.core.model import Model
from jaxunlearn.experiment.section import Section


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

    @property
    def classifies(self) -> bool:
        return self.loss != "squared"

    def train(self, data: Dataset, seed: int) -> Model:
        return self._fit(data, seed, cache=True)

    def retrain(self, data: Dataset, seed: int) -> Model:
        # Only unlearning needs the inverse Hessian, so charging it to the baseline would inflate every speed-up.
        return self._fit(data, seed, cache=False)

    def residual(self, model: Any, data: Dataset) -> float:
        return linear.gradient_residual(model, data)

    def _fit(self, data: Dataset, seed: int, *, cache: bool) -> Model:
        # Seeded, so that the retrain draws the same noise and can be compared. A run never exports its models.
        certify = None if self.certify is None else linear.Certify(**self.certify.model_dump(), seed=seed)
        return linear.fit(data, **self.model_dump(exclude={"kind", "certify"}), certify=certify, cache=cache)


ModelKind: TypeAlias = Annotated[Linear, Field(discriminator="kind")]
