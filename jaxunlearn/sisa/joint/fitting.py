"""Fitting the joint head, and renewing the blocks of the shards that a request has changed."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import jax
import joblib
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core.errors import InputError, StorageError, UnsupportedError
from jaxunlearn.core.limits import require_memory
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.processes import failing_together, from_first, is_first
from jaxunlearn.curvature import ridge
from jaxunlearn.curvature.convex.threads import one_blas_thread
from jaxunlearn.sisa.checkpoints import Checkpoints
from jaxunlearn.sisa.joint.cache import Cache
from jaxunlearn.sisa.joint.features import LARGEST, Head
from jaxunlearn.sisa.joint.sums import Sums
from jaxunlearn.sisa.joint.tiles import Block, width_of
from jaxunlearn.sisa.layout import Placed
from jaxunlearn.training.placement import stack_mesh

log = logging.getLogger(__name__)

# Each pair of shards has a file.
MOST_SHARDS = 128
# Takes arrays, and gives their names.
Keep: TypeAlias = Callable[[Sequence[np.ndarray]], list[str]]


class Earlier(NamedTuple):
    """The head before a request, with the rows that it was fitted on and the shards that have changed since."""

    head: Head
    cache: Cache
    checkpoints: Checkpoints
    placed: Placed
    touched: Sequence[int]


class Fitted(NamedTuple):
    """Of several processes, only the first has a `cache`."""

    head: Head
    cache: Cache | None
    diagnostics: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Joint:
    """The head to be fitted on these rows, with `width` features from each shard and an output for each label."""

    placed: Placed
    width: int
    labels: np.ndarray

    @classmethod
    def of(cls, member: Model, placed: Placed, *, in_memory: bool) -> "Joint":
        """Raises if there can be no such head. `member` may have any weights."""
        data, shards = placed.data, placed.layout.shards
        with precision_scope(member), jax.set_mesh(None):
            if (labels := member.class_labels(data)) is None:
                raise UnsupportedError(
                    'head="joint" needs a classifier, and for each row one label that it has an output for. For a '
                    "regression or several labels a row, leave head out."
                )
            member.targets(data)  # raises for a label that has no output
            width = width_of(member, data)
        total = shards * width
        ridge.require_size(
            len(data), total + 1 + len(labels), len(labels), "Use fewer shards, or a narrower last hidden layer."
        )
        if in_memory:
            what = f"{total:,} features of each of {len(data):,} rows"
            require_memory(what, total * len(data), "Fit with checkpoints=, which keeps them on disk.")
        return cls(placed, width, labels)

    def fit(
        self, members: Sequence[Model], keep: Keep, mesh: Mesh | None, earlier: Earlier | None, *, progress: bool
    ) -> Fitted:
        """All processes of the mesh must call. The first does the work, so that all get the same bits."""
        scales = np.zeros((len(members), self.width), np.float32)
        kernel, bias = (np.zeros((*shape, len(self.labels)), np.float32) for shape in (scales.shape, ()))
        fitted = Fitted(Head(scales, scales, kernel, bias), None, {})
        device = stack_mesh(mesh).local_devices[0]
        with failing_together(mesh), precision_scope(members[0]), jax.set_mesh(None), jax.default_device(device):
            if is_first(mesh):
                own = [frozen.map_others(jax.device_put, member) for member in members]
                fitted = self._by_cache_or_afresh(own, keep, earlier, progress)
        return fitted._replace(head=from_first(mesh, fitted.head))

    def _by_cache_or_afresh(self, members: list[Model], keep: Keep, earlier: Earlier | None, progress: bool) -> Fitted:
        # Weights count as shares of the largest, so with another largest all the sums change.
        if earlier is None or len(earlier.touched) == len(members) or _unit(earlier.placed) != _unit(self.placed):
            return self._renewed(members, keep, None, progress)
        try:
            return self._renewed(members, keep, earlier, progress)
        except _LostError as error:
            log.warning("The joint head's features are all computed again. %s", error)
            fitted = self._renewed(members, keep, None, progress)
            return fitted._replace(diagnostics=fitted.diagnostics | {"damaged_features": str(error)})

    def _renewed(self, members: list[Model], keep: Keep, earlier: Earlier | None, progress: bool) -> Fitted:
        shards = range(len(members))
        touched = list(shards if earlier is None else earlier.touched)
        kept = [shard for shard in shards if shard not in touched]
        head, names = self._scaled(members, touched, earlier), []
        packed = None if earlier is None else _read(earlier, earlier.cache.sums, np.float64)
        sums = Sums(packed, np.isin(shards, touched), self.width, self.labels, _unit(self.placed))
        # BLAS's own threads would spin between the products, and take cores from the features. A fit's are long enough.
        with one_blas_thread() if kept else nullcontext(), ThreadPoolExecutor(joblib.cpu_count()) as pool:
            for shard in tqdm(shards, "Fitting the head", unit="shard", disable=not progress, leave=False):
                block, named = Block.of(self.placed, shard, members[0]), {}
                block.compute(touched, members, head)
                if earlier is not None and shard in touched:
                    old = Block.of(earlier.placed, shard, members[0])
                    old.tiles.update(self._stored(earlier, shard, kept))
                    block.compute(kept, members, head, old)
                    sums.exchange(old, block)
                elif earlier is not None:
                    block.tiles.update(self._stored(earlier, shard, kept))
                    named = {each: earlier.cache.tiles[shard][each] for each in kept}
                sums.add(block, pool)
                new = [each for each in shards if each not in named]
                named |= zip(new, keep([block.tiles[each] for each in new]), strict=True)
                names.append(tuple(named[each] for each in shards))
        weights, packed = sums.solved(int(self.placed.sizes.sum()))
        head = head._replace(kernel=weights[:-1].reshape(*head.gain.shape, -1), bias=weights[-1] * LARGEST)
        return Fitted(head, Cache(tuple(names), *keep([packed])), {"blocks": len(touched)})

    def _scaled(self, members: list[Model], touched: list[int], earlier: Earlier | None) -> Head:
        """A head that has only its centres and gains so far."""
        centre, gain = np.zeros((2, len(members), self.width), np.float32)
        if earlier is not None:
            centre[:], gain[:] = earlier.head.centre, earlier.head.gain
        for shard in touched:
            centre[shard], gain[shard] = Block.of(self.placed, shard, members[shard]).scales(members[shard])
        return Head(centre, gain, None, None)

    def _stored(self, earlier: Earlier, shard: int, columns: list[int]) -> dict[int, np.ndarray]:
        names = earlier.cache.tiles[shard]
        return {each: _read(earlier, names[each], np.int8).reshape(-1, self.width) for each in columns}


class _LostError(StorageError):
    """Of the cache, which can be made again. A failure to write is another matter."""


def require_joinable(shards: int, aggregate: Any, route: Any) -> None:
    if shards > MOST_SHARDS:
        raise InputError(f'head="joint" takes at most {MOST_SHARDS} shards, not {shards:,}.')
    if aggregate is not None:
        raise InputError(f'head="joint" takes the place of aggregate={aggregate!r}. Pass only one of them.')
    if route is not None:
        raise UnsupportedError(
            f"The model is routed by {route!r} of x, so only a person's own shard can answer for them, and "
            'head="joint" would mix in all the others. Leave head out.'
        )


def _read(earlier: Earlier, name: str, dtype: type) -> np.ndarray:
    try:
        return earlier.checkpoints.read_bytes(name).view(dtype)
    except StorageError as error:
        raise _LostError(error) from error


def _unit(placed: Placed) -> float:
    return 1.0 if placed.data.weights is None else float(placed.data.weights.max())
