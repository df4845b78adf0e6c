"""The SISA ensemble of a store of format 1: enough to predict with it, and to check it against a new fit."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxunlearn import sisa
from jaxunlearn.checkpoint import storage
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.sisa.ensemble import lineage_of
from jaxunlearn.store.data.rows import Rows
from jaxunlearn.store.difference import Difference, of_bits
from jaxunlearn.store.format_1.network import TableNetwork, compact
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.models.shards import key_hashes, made_distinct, shard_recipe
from jaxunlearn.store.settings import Settings
from jaxunlearn.training.recipe import Recipe


def fit(settings: Settings, rows: Rows, coding: Coding) -> sisa.Ensemble:
    options = {name: settings.options[name] for name in ("shards", "slices", "seed")}
    return sisa.fit(_recipe_for(settings, coding), _dataset(settings, rows, coding), **options)


def load(settings: Settings, coding: Coding, folder: Path) -> sisa.Ensemble:
    return storage.load(folder, recipe=_recipe_for(settings, coding))


def outputs(model: sisa.Ensemble, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The position of each row's class, and the probabilities."""
    probabilities = model.probabilities(compact(features, coding.encoder.categories))
    return probabilities.argmax(axis=1), probabilities


def difference(stored: sisa.Ensemble, refitted: sisa.Ensemble) -> Difference | None:
    return of_bits(*((jax.tree.leaves(each), lineage_of(each).made_with["setup"]) for each in (stored, refitted)))


def _recipe_for(settings: Settings, coding: Coding) -> Recipe:
    return shard_recipe(
        TableNetwork, len(coding.encoder.positions), len(coding.classes or ()), settings.options["epochs"]
    )


def _dataset(settings: Settings, rows: Rows, coding: Coding) -> Dataset:
    x, y = compact(rows.features, coding.encoder.categories), coding.targets(rows)
    subjects = None if settings.subject is None else key_hashes(rows["subject"])
    if settings.id is not None:
        ids = key_hashes(rows["id"])
    else:
        # Row numbers would differ in a table without the erased rows, and a row's id decides its place and order.
        ids = made_distinct(hash_rows(x) + hash_rows(y, "y") + (np.uint64(0) if subjects is None else subjects))
    return Dataset(x, y, ids=ids.view(np.int64), subjects=None if subjects is None else subjects.view(np.int64))
