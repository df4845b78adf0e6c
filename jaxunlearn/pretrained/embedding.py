"""Running an encoder over rows: a stream of batches, each of a shape that its rows' own shape decides.

Rounding depends on the shapes in a program. So a batch is always padded to its full size, and each device runs whole
batches alone. That gives a row the same bits whatever its neighbours are, and however many devices there are.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tqdm import tqdm

from jaxunlearn.core.data import batches
from jaxunlearn.core.data.dataset import Dataset
from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.pretrained.backbone import Backbone
from jaxunlearn.training.stacked import REPEATABLE

# Batches that run at once on a device, so that one's serial steps and transfers overlap with another's products.
_OVERLAP = 2


def embedded(backbone: Backbone, weights: PyTree, data: Dataset, mesh: Mesh | None, progress: bool) -> np.ndarray:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    devices = list(jax.tree.leaves(weights)[0].devices()) if mesh is None else mesh.local_devices
    with jax.set_mesh(None):
        copies = itertools.cycle([jax.device_put(weights, device) for device in devices])
    program, features = _program(backbone.abstract[0]), np.empty((len(data), backbone.width), np.float32)

    def run(copy: PyTree, positions: list[int], inputs: np.ndarray) -> int:
        features[positions] = np.asarray(program(copy, inputs))[: len(positions)]
        return len(positions)

    running: deque[Future[int]] = deque()
    threads = _OVERLAP * len(devices)
    bar = tqdm(total=len(data), desc="Embedding", unit="row", disable=not progress, leave=False)
    # New threads also have none of the caller's scoped settings, such as a mesh or a precision.
    with bar, ThreadPoolExecutor(threads) as pool:
        for batch in _batches(backbone, _prepared(backbone, data), devices[0].platform):
            running.append(pool.submit(run, next(copies), *batch))
            if len(running) > 2 * threads:
                bar.update(running.popleft().result())
        for future in running:
            bar.update(future.result())
    if not (finite := np.isfinite(features).all(1)).all():
        raise InputError(
            f"The features of the rows with ids {listed(data.ids[~finite])} are not finite, so the encoder's weights "
            "are damaged. Restore them, or download the model again."
        )
    return features


@lru_cache(32)
def _program(graph: Any) -> Callable[[PyTree, np.ndarray], jax.Array]:
    """One for equal networks, so that a restored encoder compiles nothing anew."""

    def features(weights: PyTree, inputs: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return nnx.merge(graph, weights, copy=True)(inputs)

    return jax.jit(features, compiler_options=REPEATABLE)


def _prepared(backbone: Backbone, data: Dataset) -> Iterator[np.ndarray]:
    def prepared(position: int, row: Any) -> np.ndarray:
        try:
            return backbone.prepared(row)
        except InputError as error:
            raise InputError(f"Row {position:,} (id {listed([data.ids[position]])}) {error}") from error

    with ThreadPoolExecutor() as pool:
        for span, rows in data.chunks(backbone.CHUNK):
            if not isinstance(rows, np.ndarray):
                raise InputError(f"An encoder takes one text or image a row, not a {type(rows).__name__}. Pass a list.")
            yield from pool.map(prepared, range(span.start, span.stop), rows)


def _batches(backbone: Backbone, rows: Iterable[np.ndarray], platform: str) -> Iterator[tuple[list[int], np.ndarray]]:
    """Rows of one shape, with their positions. A row waits until its batch is full, or the rows run out."""
    waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)

    def batch(shape: tuple[int, ...]) -> tuple[list[int], np.ndarray]:
        group = waiting.pop(shape)
        return list(group), batches.pad(np.stack(list(group.values())), backbone.batch_size(shape, platform))

    for position, row in enumerate(rows):
        waiting[row.shape][position] = row
        if len(waiting[row.shape]) == backbone.batch_size(row.shape, platform):
            yield batch(row.shape)
    yield from map(batch, list(waiting))
