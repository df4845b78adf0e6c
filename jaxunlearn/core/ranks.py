"""The rank statistic behind every AUC, in the audit and in the methods that stop on one."""

import numpy as np


def placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of `others` below it, with ties counted as half. Their mean is the AUC."""
    ordered = np.sort(others)
    return (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(ordered))
