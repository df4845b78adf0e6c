"""Declarative maps between a network's weights and the arrays of a checkpoint, in both directions."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.core.errors import StorageError, listed
from jaxunlearn.core.models.model import PyTree
from jaxunlearn.core.models.paths import paths

# PyTorch's names for the leaves of a module.
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class Stored(NamedTuple):
    """One array of a checkpoint.

    Attributes:
        leaves: The positions in our tree of the leaves that it holds, which lie end to end along their first axis.
        axes: For each of its axes, which of ours that is.
    """

    leaves: list[int]
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array that `np.asarray` computes each time, so that no more than one need exist."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[], Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.compute(), dtype)


def _float32(part: np.ndarray) -> jax.Array:
    return jax.device_put(part.astype(np.float32, copy=False))


@dataclasses.dataclass(frozen=True)
class WeightMap:
    """A leaf called "kernel" has Flax's order of axes, [..., inputs, outputs]. Any other has PyTorch's.

    Attributes:
        names: Their name for each of our modules, or for a single leaf, as in {"blocks/*/up": "layers.*.fc1"}. A `*`
            stands for a number. Modules that share a name lie end to end in it, in the order given here.
        transposed: Whether the leaves called "weight" are stored as [inputs, outputs], as GPT-2 has them.
    """

    names: Mapping[str, str]
    transposed: bool = False

    def name(self, path: str) -> str:
        """Their name for one of our leaves or modules."""
        pattern, parts = self._pattern(path), path.split("/")
        name = self.names[pattern].replace("*", "{}").format(*filter(str.isdigit, parts))
        return name if pattern.count("/") == path.count("/") else f"{name}.{_LEAVES.get(parts[-1], parts[-1])}"

    def stored(self, tree: PyTree) -> dict[str, Stored]:
        order, found = list(self.names), defaultdict(list)
        for number, (path, leaf) in enumerate(zip(paths(tree), jax.tree.leaves(tree), strict=True)):
            axes = tuple(range(leaf.ndim))
            if path.endswith("/kernel") or (self.transposed and path.endswith("/weight")):
                axes = (axes[-1], axes[-2], *axes[:-2])
            found[self.name(path), axes].append((order.index(self._pattern(path)), number))
        return {name: Stored([leaf for _, leaf in sorted(parts)], axes) for (name, axes), parts in found.items()}

    def read(self, shapes: PyTree, arrays: Mapping[str, Any], put: Callable[[np.ndarray], Any] = _float32) -> PyTree:
        """The tree of `shapes`, filled from arrays that are all that it needs and no more.

        They are read one at a time and handed to `put`, so that the host never holds a second copy of all.
        """
        wanted, (leaves, structure) = self.stored(shapes), jax.tree.flatten(shapes)
        _require_same(wanted, arrays)
        for name, (numbers, axes) in wanted.items():
            value, (rows, *columns) = np.asarray(arrays[name]), leaves[numbers[0]].shape
            shape = tuple((rows * len(numbers), *columns)[axis] for axis in axes)
            if value.shape != shape or not jnp.issubdtype(value.dtype, jnp.floating):
                raise StorageError(
                    f"{name} is {value.dtype} of shape {value.shape}, but config.json calls for real numbers of shape "
                    f"{shape}. Use the config.json that was saved with these weights."
                )
            for number, part in zip(numbers, np.split(value.transpose(np.argsort(axes)), len(numbers)), strict=True):
                leaves[number] = put(part)
        return jax.tree.unflatten(structure, leaves)

    def write(self, tree: PyTree) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self.deferred(tree).items()}

    def deferred(self, tree: PyTree) -> dict[str, Deferred]:
        """The checkpoint's arrays, not yet made. The tree's leaves may be deferred too."""
        leaves, values = jax.tree.leaves(tree), {}
        for name, (numbers, axes) in self.stored(tree).items():
            parts = [leaves[number] for number in numbers]
            shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
            dtype = np.result_type(*(part.dtype for part in parts))
            values[name] = Deferred(tuple(shape[axis] for axis in axes), dtype, partial(_joined, parts, axes))
        return values

    def _pattern(self, path: str) -> str:
        """The entry for a leaf, or else for its module."""
        pattern = "/".join("*" if part.isdigit() else part for part in path.split("/"))
        return pattern if pattern in self.names else pattern.rpartition("/")[0]


def _joined(parts: list[Any], axes: tuple[int, ...]) -> np.ndarray:
    value = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate([np.asarray(part) for part in parts])
    return np.ascontiguousarray(value.transpose(axes))


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    """The names with a prefix on each side."""
    return {ours + path: theirs + name for path, name in names.items()}


def require_layers(layers: int, arrays: Collection[str]) -> None:
    """A check to make before the layers are built, which takes long for many."""
    if layers > len(arrays):
        raise StorageError(
            f"config.json calls for {layers:,} layers, but the checkpoint has only {len(arrays):,} arrays. "
            "Use the config.json that was saved with these weights."
        )


def _require_same(wanted: Collection[str], found: Collection[str]) -> None:
    missing, unexpected = sorted({*wanted} - {*found}), sorted({*found} - {*wanted})
    faults = [f"lacks the weights {listed(missing)}"] if missing else []
    faults += [f"has the unexpected weights {listed(unexpected)}"] if unexpected else []
    if faults:
        raise StorageError(
            f"The checkpoint {' and '.join(faults)}, so it is not the model that its config.json describes. "
            "Use a whole checkpoint of that kind of model, with any adapters merged."
        )
