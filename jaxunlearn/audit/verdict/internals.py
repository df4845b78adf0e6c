"""What lies under the output layer of a model that should have forgotten a class."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxunlearn.audit.attacks.inversion import invert
from jaxunlearn.audit.attacks.probe import features, linear_probe
from jaxunlearn.audit.attacks.relearn import anamnesis_index, relearn_target, relearn_time
from jaxunlearn.audit.reporting.figures import Check, Figure, Picture, finite
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles, evenly
from jaxunlearn.audit.scoring.stand_ins import class_name, without_labels
from jaxunlearn.audit.settings import Settings
from jaxunlearn.audit.verdict.checks import REFERENCES, UNLEARNED, Evidence
from jaxunlearn.audit.verdict.classes import unmoved
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, SourceError, UnsupportedError
from jaxunlearn.core.models.model import CHUNK_ROWS, Model

# Each of these costs some training, so only the first few references and classes are looked into.
_MOST_REFERENCES = 4
_MOST_INVERTED = 3
_MOST_APART = 3
_LARGEST_PICTURE = 64
# Relearning is measured at steps about a fifth apart.
_STEP_ERROR = math.log(1.2)
_STEP_MARGIN = math.log(2)
_PROBE_MARGIN = 0.02


class Inside(NamedTuple):
    figures: dict[str, Figure]
    evidence: list[Evidence]
    rules: list[Check]
    pictures: list[Picture]
    not_computed: dict[str, str]

    @classmethod
    def empty(cls, reason: str | None = None) -> "Inside":
        return cls({}, [], [], [], {"internals": reason} if reason else {})

    def show(self, name: str, figure: Figure, *, worse: int) -> None:
        """Keep the figure of the worst class: the highest beside the references (1), or the lowest (−1)."""
        self.figures[name] = max(
            (self.figures.get(name, figure), figure),
            key=lambda each: worse * (each.unlearned or 0) / (each.references or 1),
        )


class _Group(NamedTuple):
    name: str
    classes: tuple[Any, ...]


@dataclasses.dataclass
class Inspector:
    """Looks inside the original and the references once, and inside any number of unlearned models."""

    original: Model
    references: Sequence[Model]
    data: Dataset
    holdout: Dataset
    roles: Roles
    settings: Settings
    _known: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)

    def __call__(self, unlearned: Model) -> Inside:
        if not self.roles.classes:
            return Inside.empty("They apply to forgotten classes.")
        if not self.original.is_network:
            return Inside.empty(f"They apply to a single network, not to a {type(self.original).__name__}.")
        if self.data.y.ndim > 1:
            return Inside.empty("They need the labels as a flat array of classes.")
        if not self.settings.internals:
            return Inside.empty("They were not asked for.")
        if not (groups := self._groups()):
            return Inside.empty(f"They need a forgotten class of {FEWEST_ROWS} rows or more.")
        inside = Inside.empty()
        each = {"feature_change": self._feature_change, "probe_accuracy": self._probe, "relearn_steps": self._relearn}
        looks = [(name, partial(look, group)) for name, look in each.items() for group in groups]
        for name, look in [*looks, ("inversion_similarity", partial(self._invert))]:
            try:
                look(unlearned, inside)
            except SourceError:
                raise  # the check applies, so a verdict without it could be a false pass
            except (UnsupportedError, InputError) as error:
                inside.not_computed[name] = without_labels(str(error), self.roles.stand_ins)
        return inside

    def _groups(self) -> list[_Group]:
        """The smallest classes apart, since the others would hide them, and then the rest together."""
        sizes = {label: int(np.sum(self.data.y == label)) for label in self.roles.classes}
        labels = sorted((label for label in sizes if sizes[label] >= FEWEST_ROWS), key=sizes.__getitem__)
        apart = _MOST_APART if len(labels) > _MOST_APART + 1 else len(labels)
        rest = [_Group("the larger forgotten classes", tuple(labels[apart:]))] if labels[apart:] else []
        return [_Group(class_name(label, self.roles.stand_ins), (label,)) for label in labels[:apart]] + rest

    def _each(self, name: Any, measure: Callable[[Model], Any], unlearned: Model) -> list[Any]:
        if name not in self._known:
            self._known[name] = [measure(model) for model in (self.original, *self.references[:_MOST_REFERENCES])]
        return [measure(unlearned), *self._known[name]]

    def _feature_change(self, group: _Group, unlearned: Model, inside: Inside) -> None:
        rows = _rows_of(group, self.data)
        rows = rows[evenly(len(rows), CHUNK_ROWS)]
        before = features(self.original, rows).astype(np.float64)

        def change(model: Model) -> float:
            after = features(model, rows)
            if after.shape != before.shape:
                raise UnsupportedError("The models' features differ in number.")
            return float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1))

        changes = np.array(self._each(("feature_change", group), change, unlearned))
        inside.show("feature_change", Figure.of(changes), worse=-1)
        if self.references:
            title = f"how far the features of {group.name} moved from the original's"
            inside.rules.append(unmoved("feature_change", title, changes, group.name))

    def _probe(self, group: _Group, unlearned: Model, inside: Inside) -> None:
        def accuracy(model: Model) -> float:
            return linear_probe(model, self.data, self.holdout, group.classes, seed=self.settings.seed)

        values = np.array(self._each(("probe_accuracy", group), accuracy, unlearned))
        inside.show("probe_accuracy", Figure.of(values), worse=1)
        if self.references:
            rate, rows = values[REFERENCES].mean(), len(_rows_of(group, self.holdout))
            errors = [math.sqrt(max(rate * (1 - rate), 1 / rows) / (2 * rows))] * 2
            title = f"the accuracy of a linear probe for {group.name}"
            inside.evidence.append(
                Evidence("probe_accuracy", title, "classes", values, errors, _PROBE_MARGIN, subset=group.name)
            )

    def _relearn(self, group: _Group, unlearned: Model, inside: Inside) -> None:
        if self.data.partial:
            raise UnsupportedError("Relearning needs all the training rows, but the data is partial.")
        rows = _rows_of(group, self.holdout)
        rows = rows if len(rows) >= FEWEST_ROWS else _rows_of(group, self.data)
        target = relearn_target(self.original, rows, seed=self.settings.seed)
        relearn = partial(relearn_time, data=self.data, rows=rows, target=target, seed=self.settings.seed)
        runs = self._each(("relearn", group), relearn, unlearned)
        steps = np.array([run.steps for run in runs])
        inside.show("relearn_steps", figure := Figure.of(steps), worse=-1)
        if not all(run.reached for run in runs):
            who = "The unlearned model" if not runs[UNLEARNED].reached else "A reference"
            inside.not_computed["relearn_time"] = (
                f"{who} did not relearn {group.name} in {steps.max()} steps, which is shown instead."
            )
        if not self.references:
            return
        if inside.figures["relearn_steps"] is figure:
            inside.figures["anamnesis_index"] = Figure.of([anamnesis_index(run, runs[REFERENCES]) for run in runs])
        title, quickness = f"the number of steps that it takes to relearn {group.name}", -np.log1p(steps)
        inside.evidence.append(
            Evidence(
                "relearn_steps",
                title,
                "classes",
                quickness,
                [_STEP_ERROR] * 2,
                _STEP_MARGIN,
                below="over_forgotten",
                shown=figure,
                subset=group.name,
            )
        )

    def _invert(self, unlearned: Model, inside: Inside) -> None:
        labels, seed = self.roles.classes[:_MOST_INVERTED], self.settings.seed
        found = self._each("invert", lambda m: [invert(m, self.data, at, seed=seed) for at in labels], unlearned)
        means = [np.mean([inversion.similarity for inversion in each]) for each in found]
        inside.figures["inversion_similarity"] = Figure.of(means)
        if not self.settings.pictures:
            inside.not_computed["pictures"] = "They would show the forgotten classes. Ask for them with pictures."
            return
        for label, *inversions in zip(labels, *found[:3], strict=True):
            images = _pixels(np.stack([inversion.image for inversion in inversions]))
            for name, inversion, image in zip(("unlearned", "original", "reference"), inversions, images, strict=False):
                inside.pictures.append(Picture(label, name, finite(inversion.similarity), image))
        if not inside.pictures:
            inside.not_computed["pictures"] = "The rows are not images with one or three channels."


def _rows_of(group: _Group, data: Dataset) -> Dataset:
    return data[np.isin(data.y, group.classes)]


def _pixels(images: np.ndarray) -> list[Any]:
    """Grey or colour pictures on one scale; none if the rows are not such images."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[-1] > 4:
        images = np.moveaxis(images, 1, -1)  # channels first, as Equinox has them
    if images.ndim != 4 or images.shape[-1] not in (1, 3):
        return []
    stride = -(-max(images.shape[1:3]) // _LARGEST_PICTURE)
    images = images[:, ::stride, ::stride]
    return np.round(255 * (images - images.min()) / (np.ptp(images) or 1)).astype(int).tolist()
