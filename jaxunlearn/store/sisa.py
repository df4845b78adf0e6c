"""A store's SISA ensemble. A checkpoint is named by the rows it has seen, so a fit finds those that still serve."""

import hashlib
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxunlearn import sisa
from jaxunlearn.checkpoint import atomic, storage
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_rows, mix
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.models.model import Model
from jaxunlearn.nets.building import build
from jaxunlearn.sisa.ensemble import lineage_of
from jaxunlearn.sisa.layout import Layout, stage_epochs
from jaxunlearn.store.coding import Coding
from jaxunlearn.store.difference import Difference
from jaxunlearn.store.network import TableNetwork, compact
from jaxunlearn.store.rows import Rows
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.arrow import pc, to_numpy
from jaxunlearn.training.recipe import Recipe

METHOD = "replay"
GUARANTEE = BITWISE


def train(
    settings: Settings, rows: Rows, coding: Coding, folder: Path | None, earlier: tuple[Path, Coding] | None
) -> sisa.Ensemble:
    if earlier is not None and folder is not None:
        shutil.copytree(earlier[0] / atomic.PARTS, folder / atomic.PARTS)
    options = {name: settings.options[name] for name in ("shards", "slices", "seed")}
    return sisa.fit(_recipe_for(settings, coding), _dataset(settings, rows, coding), **options, checkpoints=folder)


def load(settings: Settings, coding: Coding, folder: Path) -> sisa.Ensemble:
    return storage.load(folder, recipe=_recipe_for(settings, coding))


def outputs(model: sisa.Ensemble, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The position of each row's class, and the probabilities."""
    probabilities = model.probabilities(compact(features, coding.encoder.categories))
    return probabilities.argmax(axis=1), probabilities


def share_retrained(settings: Settings, before: tuple[Rows, Coding], after: tuple[Rows, Coding]) -> float | None:
    """The work of the stages that would be replayed, over that of them all."""
    options = settings.options
    if _recipe_for(settings, after[1]) is not _recipe_for(settings, before[1]):
        return 1.0
    layout = Layout(options["shards"], options["slices"], options["seed"])
    old, new = (layout.place(_dataset(settings, *each)) for each in (before, after))
    changed = np.not_equal(*(np.array(each.names([""] * layout.shards))[:, 1:] for each in (old, new)))
    work = new.sizes.cumsum(axis=1) * stage_epochs(options["epochs"], layout.slices)
    return float(work[changed].sum() / work.sum())


def difference(stored: sisa.Ensemble, refitted: sisa.Ensemble) -> Difference | None:
    if all(map(np.array_equal, jax.tree.leaves(stored), jax.tree.leaves(refitted))):
        return None
    then, now = (lineage_of(each).made_with["setup"] for each in (stored, refitted))
    advice = "" if then == now else f". It was trained with {then}, and bits need not repeat with {now}"
    return Difference(f"its weights are not those of a refit{advice}", conclusive=then == now)


def _recipe_for(settings: Settings, coding: Coding) -> Recipe:
    return _recipe(len(coding.encoder.positions), len(coding.classes or ()), settings.options["epochs"])


@cache
def _recipe(columns: int, classes: int, epochs: int) -> Recipe:
    def network(key: jax.Array) -> Model:
        return build(TableNetwork, columns, classes, key=key, dtype=np.float32)

    return Recipe(network, _optimizer, epochs=epochs, batch_size=64)


def _optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.1)


def _dataset(settings: Settings, rows: Rows, coding: Coding) -> Dataset:
    x, y = compact(rows.features, coding.encoder.categories), coding.targets(rows)
    subjects = None if settings.subject is None else _hashes(rows["subject"])
    if settings.id is not None:
        ids = _hashes(rows["id"])
    else:
        # Row numbers would differ in a table without the erased rows, and a row's id decides its place and order.
        ids = _distinct(hash_rows(x) + hash_rows(y, "y") + (np.uint64(0) if subjects is None else subjects))
    return Dataset(x, y, ids=ids.view(np.int64), subjects=None if subjects is None else subjects.view(np.int64))


def _hashes(keys: Any) -> np.ndarray:
    coded = pc.dictionary_encode(keys)
    digests = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in coded.dictionary.to_pylist())
    return np.frombuffer(digests, "<u8")[to_numpy(coded.indices, np.int32)]


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """Equal rows are told apart by their count so far, so it does not matter which of them is erased."""
    order = np.argsort(hashes, kind="stable")
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return mix(mix(hashes) + repeats)
