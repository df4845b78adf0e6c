"""A store's SISA ensemble. A checkpoint is named by the rows it has seen, so a fit finds those that still serve."""

import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn import sisa
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.data.hashing import hash_rows
from jaxunlearn.core.guarantee import BITWISE
from jaxunlearn.core.models.model import Model
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.ensemble import lineage_of
from jaxunlearn.sisa.layout import Layout, stage_epochs
from jaxunlearn.sisa.stages import Members
from jaxunlearn.store.data.rows import Rows
from jaxunlearn.store.data.segments import Segments
from jaxunlearn.store.difference import Difference, of_bits
from jaxunlearn.store.models.coding import Coding
from jaxunlearn.store.models.network import WIDTH, Inputs, TableNetwork, ranked
from jaxunlearn.store.models.ranks import quantiles_of, ranks_among
from jaxunlearn.store.models.shards import key_hashes, made_distinct, shard_recipe
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.texts import HASH_BITS
from jaxunlearn.training.recipe import Recipe

METHOD = "replay"
GUARANTEE = BITWISE

_SHARDS, _QUANTILES, _ENDING = "shards.json", "quantiles.npy", ".npz"


class Trained(NamedTuple):
    """The shards that have rows: the network and the quantiles of each. `setup` is the libraries and the processor."""

    members: list[Model]
    quantiles: np.ndarray
    setup: Any


def train(
    settings: Settings, segments: Segments, coding: Coding, earlier: tuple[Mapping[str, bytes], Coding] | None
) -> dict[str, bytes]:
    """A file for each checkpoint, one that says which are the shards' last, and one with their quantiles."""
    recipe, options = _recipe_for(settings, coding), settings.options
    known = earlier[0] if earlier is not None and _recipe_for(settings, earlier[1]) is recipe else {}
    like = Members.of(recipe, options["seed"]).template
    held = {name.removesuffix(_ENDING): _unpacked(known[name], like) for name in known if name.endswith(_ENDING)}
    sizes = {name: options[name] for name in ("shards", "slices", "seed")}
    data, quantiles = _dataset(settings, segments.rows, coding)
    lineage = lineage_of(ensemble := sisa.fit(recipe, data, **sizes, checkpoints=Checkpoints(None, held)))
    files = {
        name + _ENDING: known.get(name + _ENDING) or _packed(lineage.checkpoints.read(name, like))
        for name in lineage.stage_names
    }
    shards = {"last": [lineage.names[shard][-1] for shard in ensemble.active], "setup": lineage.made_with["setup"]}
    np.save(packed := io.BytesIO(), quantiles)
    return files | {_SHARDS: json.dumps(shards).encode(), _QUANTILES: packed.getvalue()}


def load(settings: Settings, coding: Coding, files: Mapping[str, bytes]) -> Trained:
    shards, recipe = json.loads(files[_SHARDS]), _recipe_for(settings, coding)
    like = Members.of(recipe, settings.options["seed"]).template
    members = [_unpacked(files[name + _ENDING], like) for name in shards["last"]]
    return Trained(members, np.load(io.BytesIO(files[_QUANTILES]), allow_pickle=False), shards["setup"])


def outputs(trained: Trained, coding: Coding, features: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The position of each row's class, and the mean of the shards' probabilities."""
    inputs = Inputs.of(features, coding.encoder.categories)
    x, total = inputs.unranked, np.zeros((features.num_rows, len(coding.classes or ())))
    for member, quantiles in zip(trained.members, trained.quantiles, strict=True):
        total += member.probabilities(ranked(x, ranks_among(inputs.values, quantiles)))
    probabilities = (total / len(trained.members)).astype(np.float32)
    return probabilities.argmax(axis=1), probabilities


def share_retrained(
    settings: Settings, before: tuple[Segments, Coding], after: tuple[Segments, Coding]
) -> float | None:
    """The work of the stages that would be replayed, over that of them all."""
    options = settings.options
    if _recipe_for(settings, after[1]) is not _recipe_for(settings, before[1]):
        return 1.0
    layout = _layout(settings)
    old, new = (layout.place(_dataset(settings, segments.rows, coding)[0]) for segments, coding in (before, after))
    changed = np.not_equal(*(np.array(each.names([""] * layout.shards))[:, 1:] for each in (old, new)))
    work = new.sizes.cumsum(axis=1) * stage_epochs(options["epochs"], layout.slices)
    return float(work[changed].sum() / work.sum())


def difference(stored: Trained, refitted: Trained) -> Difference | None:
    return of_bits(*(([each.quantiles, *jax.tree.leaves(each.members)], each.setup) for each in (stored, refitted)))


def _packed(member: Model) -> bytes:
    np.savez(file := io.BytesIO(), *jax.tree.leaves(member))
    return file.getvalue()


def _unpacked(content: bytes, like: Model) -> Model:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return jax.tree.unflatten(jax.tree.structure(like), list(arrays.values()))


def input_width(settings: Settings, coding: Coding) -> int:
    """Of a shard's network."""
    text = HASH_BITS if settings.encoder is None else settings.encoder.width
    return sum(text if name in settings.text else WIDTH for name in coding.encoder.columns)


def _layout(settings: Settings) -> Layout:
    return Layout(*(settings.options[name] for name in ("shards", "slices", "seed")))


def _recipe_for(settings: Settings, coding: Coding) -> Recipe:
    return shard_recipe(
        TableNetwork, input_width(settings, coding), len(coding.classes or ()), settings.options["epochs"]
    )


def _dataset(settings: Settings, rows: Rows, coding: Coding) -> tuple[Dataset, np.ndarray]:
    """The rows, each ranked within its own shard; and the quantiles of each shard that has any rows.

    The ranks are among the values that name a checkpoint, so one is trained again whenever its ranks change.
    """
    inputs, y = Inputs.of(rows.features, coding.encoder.categories), coding.targets(rows)
    x, subjects = inputs.unranked, None if settings.subject is None else key_hashes(rows["subject"])
    if settings.id is not None:
        ids = key_hashes(rows["id"])
    else:
        # Row numbers would differ in a table without the erased rows, and a row's id decides its place and order.
        contents = hash_rows(x | {"sizes": np.nan_to_num(inputs.values)} if "sizes" in x else x) + hash_rows(y, "y")
        ids = made_distinct(contents + (np.uint64(0) if subjects is None else subjects))
    ids, subjects = ids.view(np.int64), None if subjects is None else subjects.view(np.int64)
    placed = _layout(settings).place(Dataset(y[:, None], y, ids=ids, subjects=subjects))
    ranks, quantiles = np.zeros(inputs.values.shape, np.float32), []
    for shard in placed.active:
        values = inputs.values[own := np.flatnonzero(placed.shards == shard)]
        quantiles.append(quantiles_of(values, placed.slices[own]))
        ranks[own] = ranks_among(values, quantiles[-1])
    return Dataset(ranked(x, ranks), y, ids=ids, subjects=subjects), np.stack(quantiles)
