"""How well a model fits each row, and where that puts the row among others of its label."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.models.scoring import losses_and_correct
from jaxunlearn.core.ranks import placements


class Scores(NamedTuple):
    losses: np.ndarray
    # All false for a regression.
    correct: np.ndarray
    # All zero, unless the model is a classifier.
    labels: np.ndarray


def score(model: Model, data: Dataset, *, classifies: bool) -> Scores:
    if not len(data):
        return Scores(np.zeros(0), np.zeros(0, bool), np.zeros(0, int))
    losses, correct = losses_and_correct(model, data)
    labels = model.targets(data) if classifies else np.zeros(len(data), int)
    return Scores(losses, np.zeros(len(data), bool) if correct is None else correct, labels)


def ranks_among(rows: Scores, others: Scores) -> np.ndarray:
    """For each row, the share of `others` of its label that have a lower loss."""
    ranks = np.zeros(len(rows.losses))
    for mine, theirs in _by_label(rows.labels, others):
        ranks[mine] = placements(rows.losses[mine], theirs.losses)
    return ranks


def at_ranks(ranks: np.ndarray, labels: np.ndarray, others: Scores) -> Scores:
    """For each rank and label, the one of `others` that has them."""
    losses, correct = np.zeros(len(ranks)), np.zeros(len(ranks), bool)
    for mine, theirs in _by_label(labels, others):
        count = len(theirs.losses)
        chosen = theirs.losses.argsort()[np.minimum((ranks[mine] * count).astype(int), count - 1)]
        losses[mine], correct[mine] = theirs.losses[chosen], theirs.correct[chosen]
    return Scores(losses, correct, labels)


def _by_label(labels: np.ndarray, others: Scores) -> Iterator[tuple[np.ndarray, Scores]]:
    """A label that none of `others` has is compared with them all."""
    for label in np.unique(labels):
        theirs = others.labels == label
        yield labels == label, Scores(*(column[theirs] for column in others)) if theirs.any() else others
