"""How far a model is from the references, beside how far they are from each other."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import special, stats

from jaxunlearn.audit.reporting.figures import Figure, Part
from jaxunlearn.audit.scoring.rows import FEWEST_ROWS, Roles, evenly
from jaxunlearn.audit.scoring.scores import WITH_OUTPUTS, Scores, stacked
from jaxunlearn.audit.verdict.checks import ORIGINAL, REFERENCES, UNLEARNED, Evidence, row_errors, to_references
from jaxunlearn.audit.verdict.utility import class_accuracies
from jaxunlearn.core import shards
from jaxunlearn.core.data.keys import Index
from jaxunlearn.core.models.model import Model

_MOST_ROWS = 5_000
# Outputs closer than this differ by rounding.
RESOLUTION = 1e-5
# A model may keep this share of the original's distance.
_SHARE_LEFT = 0.05


def distances(models: Sequence[Scores], roles: Roles) -> dict[str, Figure]:
    models, found = with_outputs(models), {}
    for group, count in (("forget", len(roles.ids)), ("holdout", roles.holdout_rows)):
        found[f"wasserstein_{group}"] = to_references(stacked(models, group, "signal"), stats.wasserstein_distance)
        if roles.labels is not None:
            probabilities, predicted = outputs(models, group, np.ones(count, bool)), stacked(models, group, "predicted")
            found[f"kl_{group}"] = to_references(probabilities, lambda p, q: special.rel_entr(p, q).sum(axis=1).mean())
            found[f"agreement_{group}"] = to_references(predicted, lambda a, b: (a == b).mean())
    if roles.labels is not None:
        accuracies = np.stack(list(class_accuracies(models, roles.labels.holdout).values()), axis=1)
        found["largest_class_gap"] = to_references(accuracies, lambda a, b: np.abs(a - b).max())
    return {name: Figure.of(values) for name, values in sorted(found.items())}


def weight_distance(models: Sequence[Model]) -> Figure:
    """The norm of the difference over the norm of the reference's weights; None between different shapes."""

    def relative(reference: Model, model: Model) -> float:
        ours, theirs = (jax.tree.leaves(each.params) for each in (model, reference))
        # An ensemble of estimators has only the bytes of digests there.
        are_bytes = all(getattr(leaf, "dtype", None) == np.uint8 for leaf in theirs)
        if are_bytes or list(map(np.shape, ours)) != list(map(np.shape, theirs)):
            return np.nan
        gap, size = np.sum([(0, 0), *map(_squares, ours, theirs)], axis=0)
        return np.sqrt(gap / size) if size else np.nan

    with np.errstate(invalid="ignore", over="ignore"):
        return Figure.of(to_references(models[: 2 + WITH_OUTPUTS], relative))


def _squares(ours: Any, theirs: Any) -> tuple[float, float]:
    """The squared lengths of their difference and of the second."""
    with jax.set_mesh(None):
        if split := [leaf.sharding for leaf in (ours, theirs) if shards.is_split(leaf)]:
            ours, theirs = (shards.put(leaf, split[0]).astype(np.float32) for leaf in (ours, theirs))
        else:
            ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        return shards.sum_of_squares(ours - theirs), shards.sum_of_squares(theirs)


def distance_evidence(models: Sequence[Scores], roles: Roles) -> list[Evidence]:
    """Changed rows stay in training, so no attack applies: what counts is the outputs on them as they were.

    The same serves for deleted rows if training has no randomness, as any distance is then the method's own.
    """
    models = with_outputs(models)
    signals = stacked(models[REFERENCES], "forget", "signal")
    identical = bool(np.ptp(signals, axis=0).max() <= RESOLUTION * np.abs(signals).mean())
    sets: list[tuple[Part, str | None, np.ndarray]] = [("changes", None, ~roles.deleted), ("rows", None, roles.single)]
    sets += [(each.part, each.name, each.rows) for each in roles.subsets]
    return [
        _distance(part, subset, rows, models, roles, identical)
        for part, subset, rows in sets
        if (part == "changes" and rows.any()) or (part == "rows" and identical and rows.sum() >= FEWEST_ROWS)
    ]


def _distance(
    part: Part, subset: str | None, chosen: np.ndarray, models: Sequence[Scores], roles: Roles, identical: bool
) -> Evidence:
    name = "changed" if part == "changes" else "deleted"
    values = outputs(models, "forget", chosen)
    rows = to_references(values, row_gaps)
    means, count = rows.mean(axis=1), len(values[REFERENCES])
    # References are measured against each other, so their figures agree more than a new retrain's would.
    spread = means[REFERENCES].std(ddof=1) * np.sqrt(1 + 1 / count) * (count - 1) / max(count - 2, 1)
    scale = 1.0
    if roles.labels is None:
        # A regression's offset counts only for the rounding that it causes.
        scale = float(np.std(values[REFERENCES]) + 1e-9 * np.abs(values[REFERENCES]).mean())
    from_original = np.array([row_gaps(values[ORIGINAL], each).mean() for each in values])
    return Evidence(
        f"distance_{name}",
        f"the distance to the references' outputs on {subset or f'the {name} rows'}",
        part,
        means,
        [spread if identical else max(error, spread) for error in row_errors(rows)],
        max(_SHARE_LEFT * (means[ORIGINAL] - means[REFERENCES].mean()), RESOLUTION * scale),
        directed=bool(from_original[UNLEARNED] < from_original[REFERENCES].mean()),
        subset=subset,
    )


def with_outputs(models: Sequence[Scores]) -> Sequence[Scores]:
    """The unlearned model, the original, and those of the first references whose outputs were kept."""
    return [each for each in models[: 2 + WITH_OUTPUTS] if each.groups.forget.outputs is not None]


def outputs(models: Sequence[Scores], group: str, rows: np.ndarray, without: Sequence[Any] = ()) -> list[np.ndarray]:
    """Each model's outputs on those rows; for classifiers, probabilities over all their classes but `without`."""
    positions = np.flatnonzero(rows)[evenly(int(rows.sum()), _MOST_ROWS)]
    values = [getattr(model.groups, group).outputs[positions] for model in models]
    known = [model.classes for model in models if model.classes is not None]
    if not known:
        return values
    # A linear model loses the column of a class that it forgets.
    classes = np.setdiff1d(np.concatenate(known), np.array(without, known[0].dtype))
    aligned = []
    for labels, log_probabilities in zip(known, values, strict=True):
        columns, own = Index(classes).find(labels)
        spread = np.full((len(positions), len(classes)), -1e300)
        spread[:, columns] = np.maximum(log_probabilities[:, own].astype(np.float64), -1e300)
        aligned.append(special.softmax(spread, axis=1))
    return aligned


def row_gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Half the L1 distance of each row, which for probabilities is their total variation."""
    return np.abs(first - second).sum(axis=1) / 2
