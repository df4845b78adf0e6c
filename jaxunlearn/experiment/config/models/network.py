"""`[model]` of the kind `network`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

import jaxunlearn
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.keys import is_text
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.text import suggestion
from jaxunlearn.experiment.config.optimizers import OptimizerKind, Sgd
from jaxunlearn.experiment.config.section import Repeats, Section, imported, require_settings
from jaxunlearn.experiment.config.split import Split
from jaxunlearn.training import CropAndFlip
from jaxunlearn.training.recipe import Recipe
from jaxunlearn.training.retrain import Trainer

NETS = ("cifar_resnet", "cnn", "mlp", "resnet18", "vgg")
_ALWAYS_ALLOWED_CLASSES = 10_000


class Augment(Section):
    padding: NonNegativeInt = 4
    flip: bool = True


class Network(Section):
    """A classifier from `ju.nets`, or the user's own "module:function" that takes `(classes, *, key)`."""

    kind: Literal["network"]
    name: str
    settings: dict[str, Any] = Field(default_factory=dict)
    optimizer: OptimizerKind = Sgd(kind="sgd")
    epochs: Repeats
    batch_size: PositiveInt = 128
    augment: Augment | None = None

    family: ClassVar[str] = "deep"
    classifies: ClassVar[bool] = True

    @pydantic.model_validator(mode="after")
    def _require_buildable(self) -> Self:
        signature = inspect.signature(self._function())
        try:
            supplied = signature.bind_partial(*self._arguments(2), key=None).arguments
        except TypeError as error:
            raise ValueError(f"{self.name} must take (classes, *, key), but it takes {signature}.") from error
        # A catch-all is bound to the key too, and must stay open to the settings.
        rest = [
            each for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD or name not in supplied
        ]
        require_settings(self.name, rest, self.settings)
        return self

    def prepared(self, split: Split, seed: int) -> Split:
        recipe = self.recipe(split)
        if self.name in NETS:
            jax.eval_shape(recipe.build, jax.random.key(0))  # checks its sizes, and allocates nothing
        return split

    def recipe(self, split: Split) -> Recipe:
        shape, settings = split.training.x.shape, self.settings
        if self.name in NETS and self.name != "mlp" and len(shape) == 4:
            settings = {"channels": shape[-1], **settings}
        network = partial(self._function(), *self._arguments(_classes(split)), **settings)

        def build(key: jax.Array) -> Model:
            return network(key=key)

        augment = None if self.augment is None else CropAndFlip(**self.augment.model_dump())
        return Recipe(build, self.optimizer.build, epochs=self.epochs, batch_size=self.batch_size, augment=augment)

    def trainers(self, split: Split, *, progress: bool) -> tuple[Trainer, Trainer]:
        # One recipe for all, so that the retrain reuses what the training compiled.
        recipe = self.recipe(split)
        return recipe, recipe

    def predictions_and_losses(self, model: Model, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        logits = np.asarray(model.logits(data), np.float32)
        # The largest of NaN logits would be class 0, and so sometimes right.
        predicted = np.where(np.isnan(logits).any(axis=-1), -1, logits.argmax(axis=-1))
        return predicted, np.asarray(model.loss(logits, model.targets(data)))

    def _arguments(self, classes: int) -> tuple[int, ...]:
        # The MLP's last size is its class count.
        return () if self.name == "mlp" else (classes,)

    def _function(self) -> Callable[..., Model]:
        if ":" in self.name:
            return imported(self.name)
        if self.name not in NETS:
            raise InputError(
                f"Unknown network {self.name!r}. {suggestion(self.name, NETS)} Write your own as 'module:function'."
            )
        return getattr(jaxunlearn.nets, self.name)


def _classes(split: Split) -> int:
    labels = np.unique(np.concatenate([part.y for part in (split.training, split.holdout, split.validation) if part]))
    if is_text(labels) or (labels < 0).any() or (labels % 1).any():
        raise InputError(f"A network needs classes numbered from 0, but the labels are {listed(labels)}. Encode them.")
    if (classes := int(labels.max()) + 1) > (most := max(_ALWAYS_ALLOWED_CLASSES, 10 * len(labels))):
        raise InputError(
            f"The label {classes - 1:,} asks for a network with {classes:,} outputs, over the limit of {most:,} for "
            f"{len(labels):,} distinct labels. Number the classes 0, 1, 2 and so on."
        )
    return classes
