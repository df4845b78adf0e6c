"""Ranks that several packages share: the statistic behind every AUC, and a row's turn in its class."""

import numpy as np


def placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of `others` below it, with ties counted as half. Their mean is the AUC."""
    ordered = np.sort(others)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(ordered))


def turns(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions sorted by label, and for each of those how many earlier rows have its label."""
    grouped = np.argsort(labels, kind="stable")
    return grouped, np.arange(len(labels)) - labels[grouped].searchsorted(labels[grouped])


def by_turns(labels: np.ndarray) -> np.ndarray:
    """Positions in an order in which the labels take turns, which makes any first part as balanced as it can be."""
    grouped, counts = turns(labels)
    return grouped[np.argsort(counts, kind="stable")]
