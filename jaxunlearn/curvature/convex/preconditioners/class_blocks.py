"""A preconditioner for a softmax whose whole Hessian is too dear: one block for each class.

Class k's own block is Σᵢ pᵢₖ (1 − pᵢₖ) xᵢ xᵢᵀ, and summing each would cost a Gram matrix of all the rows. Rows of one
label are confused with the same classes, so each block is taken to be a mixture of the labels' Gram matrices instead.
Together those cost one.
"""

import numpy as np
import scipy

from jaxunlearn.curvature.convex.objective import Objective


def class_blocks(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """Shaped (classes, columns, columns), with the penalty."""
    classes, width = theta.shape
    grams, mixing = np.zeros((classes, width, width)), np.zeros((classes, classes))
    for part, chances in zip(objective.parts, objective.curvatures(theta), strict=True):
        own = np.asarray(part.weights)[:, None] * np.asarray(chances) * (1 - np.asarray(chances))
        labels, total = np.asarray(part.targets), own.sum(axis=1)
        for label in np.unique(labels[total > 0]):
            rows = np.flatnonzero((labels == label) & (total > 0))
            x = part.rows(rows, objective.form.intercept)
            x = scipy.sparse.diags_array(np.sqrt(total[rows])) @ x
            grams[label] += (x.T @ x).toarray() if scipy.sparse.issparse(x) else x.T @ x
            mixing[label] += own[rows].sum(axis=0)
    mixing /= np.maximum(mixing.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return objective.penalised(np.tensordot(mixing.T, grams, axes=1))
