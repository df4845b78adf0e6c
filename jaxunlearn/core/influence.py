"""Which rows or subjects harm a model. Each family estimates that in its own way."""

import dataclasses
from typing import Literal

import numpy as np
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset, sample_of
from jaxunlearn.core.errors import InputError, SolverError, UnsupportedError, listed, require_choice
from jaxunlearn.core.families import FAMILIES
from jaxunlearn.core.models.model import Model, require_model
from jaxunlearn.core.resolving import training_rows
from jaxunlearn.core.unlearn import validation_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Influence:
    """What `influence` returns.

    Attributes:
        ids: The rows' ids in the data's order, or the subjects in sorted order.
        scores: How far the mean validation loss would fall without each one, so the harmful score highest.
            It is −∞ if a linear model would lose a class that the validation rows have.
        estimate: How they were estimated: "newton step" or "first order" for a linear model, "damped" for a network.
    """

    ids: np.ndarray
    scores: np.ndarray
    estimate: str


def influence(
    model: Model, data: Dataset, validation: Dataset, *, by: Literal["row", "subject"] = "row", progress: bool = False
) -> Influence:
    """Estimate what leaving out each training row, or each subject, would do to the validation loss.

    It serves linear models and networks (Koh and Liang, 2017). The rows are read in chunks.

    Args:
        data: All the rows that `model` was trained on.
        validation: Rows whose labels you trust.
        progress: Show a progress bar on standard error.
    """
    require_model(model, advice="See ju.Model.from_nnx and ju.linear.from_sklearn.")
    require_choice("by", by, ("row", "subject"))
    estimator = FAMILIES[model.kind]().influence if model.kind in FAMILIES else None
    if estimator is None or (model.kind == Model.kind and not model.is_network):
        raise UnsupportedError(f"ju.influence serves linear models and single networks, not a {type(model).__name__}.")
    data, validation = training_rows(model, data), validation_rows(model, validation)
    shapes = [batches.row_shape(sample_of(each)) for each in (data, validation)]
    if model.reader is None and shapes[0] != shapes[1]:
        raise InputError(f"A row of data has shape {shapes[0]}, but one of validation has {shapes[1]}.")
    if data.partial:
        raise InputError("A row's influence depends on all the other training rows, but the data is partial.")
    if by == "subject" and data.subjects is None:
        raise InputError('by="subject" needs to know whose row each one is. Pass subjects= to ju.Dataset.')
    ids, groups = (data.ids, np.arange(len(data))) if by == "row" else np.unique(data.subjects, return_inverse=True)
    if np.count_nonzero(np.bincount(groups, data.weights)) < 2:
        raise InputError(f"Without its only {by} the data would have nothing to train on, so there is no score.")
    if validation.weights is not None and not validation.weights.any():
        raise InputError("Every weight of validation is zero, so it has no mean loss.")
    with tqdm(total=len(data), desc="Scoring", unit="row", disable=not progress, leave=False) as bar:
        scores, estimate = estimator(model, data, validation, groups, bar.update)
    if len(broken := ids[~(scores < np.inf)]):
        raise SolverError(f"The scores of {listed(broken)} are not finite. Check the model's loss on those rows.")
    return Influence(ids, scores, estimate)
