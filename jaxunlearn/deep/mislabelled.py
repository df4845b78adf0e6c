"""Requests that take many wrong labels out of training, after which the old accuracy is too low an aim.

A network that has not memorised such labels has still learnt worse features from them. So there is little to unlearn,
and the loss comes back only by training again at a rate that changes the features.
"""

import numpy as np

from jaxunlearn.core.data.request import Change
from jaxunlearn.core.models.model import Model
from jaxunlearn.deep.problem import Problem
from jaxunlearn.training.scores import score

# A factor on the quick optimiser's schedule, for weights that are trained already.
RELEARNING_RATE = 0.6
# Fewer wrong labels than this share of the rows cost less accuracy than validation rows can show.
_MANY = 0.02
_SAMPLED_ROWS = 512


def are_corrected(problem: Problem) -> bool:
    change = problem.change
    return _can_tell(problem) and _relabelled(change) >= _MANY * len(change.before)


def are_deleted(problem: Problem, retrained: Model) -> bool:
    """Whether a model that never saw the deleted rows finds their labels far less often than those of unseen rows."""
    if not _can_tell(problem) or problem.change.classes or len(problem.deleted) < _MANY * len(problem.change.before):
        return False
    # Evenly spread, since a random sample would move the draws of every later run.
    parts = (rows[:: -(-len(rows) // _SAMPLED_ROWS)] for rows in (problem.deleted, problem.unseen))
    deleted, unseen = (score(retrained, rows, classifies=True).correct for rows in parts)
    return bool(deleted.mean() + 1 / np.sqrt(len(deleted)) < unseen.mean() / 2)


def _can_tell(problem: Problem) -> bool:
    return problem.classifies and not problem.change.after.partial and len(problem.unseen) > 0


def _relabelled(change: Change) -> int:
    _, old, new = np.intersect1d(change.forget.ids, change.replacement.ids, return_indices=True)
    differs = change.forget.y[old] != change.replacement.y[new]
    return int(differs.any(axis=tuple(range(1, differs.ndim))).sum())
