"""Telling training runs apart by what they compute, not by the names or addresses of their functions."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxunlearn.core.data.batches import Batch
from jaxunlearn.core.errors import UnsupportedError
from jaxunlearn.core.models.jaxprs import Shapes, lowered
from jaxunlearn.core.models.model import precision_scope
from jaxunlearn.core.models.paths import paths
from jaxunlearn.training.loop import Signature, take_steps
from jaxunlearn.training.stacked import untyped

if TYPE_CHECKING:
    from jaxunlearn.training.recipe import Augment, Recipe, Run

_CALLBACKS = ("pure_callback", "io_callback")


class Fingerprints:
    """Fingerprints runs of one recipe. It lowers a step once for each distinct model function, so keep it for a call.

    Kept for longer, it would miss a change in a variable that the recipe's functions read.
    """

    def __init__(self) -> None:
        self._lowered = lru_cache(maxsize=4)(_lowered)
        self._steps: set[str] = set()

    def of_step(self, run: "Run") -> str | None:
        """Equal for runs whose steps compute the same. None if a step calls back into Python, which is opaque."""
        with precision_scope(run.model):
            shapes = Shapes.of((run.descent.start(run.model), run.feed.read(range(1)), run.key))
            return self._lowered(run.descent, Signature.of(run.model), shapes)

    def of_run(self, run: "Run") -> str:
        """A SHA-256 of all that decides the trained model, equal in every process with the same versions."""
        if (step := self.of_step(run)) is None:
            raise UnsupportedError(
                "This recipe's training step calls back into Python, so a change in it could not be noticed. "
                "Leave cache out."
            )
        self._steps.add(step)
        feed, data = run.feed, run.feed.data
        settings = (
            step,
            software(),
            [int(number) for number in (run.steps, feed.batch_size, *feed.seed)],
            [str(column) for column in data.revoked],
            data.partial,
            paths((run.model.params, run.model.state)),
        )
        with precision_scope(run.model):
            # The whole carry, because an optimiser may keep its settings in its state.
            start = run.descent.start(run.model), run.key
        return _sha256(repr(settings), jax.tree.leaves((start, data.row_hashes, data.weights)))

    def pinned(self, recipe: "Recipe") -> "Recipe":
        """The recipe, made to train as it did when its runs were fingerprinted.

        `jit` knows a function by its identity. After a change in a variable that one reads, it would run the program
        compiled earlier, and the old model would be kept under the new fingerprint.
        """
        return dataclasses.replace(recipe, augment=Pinned(recipe.augment, frozenset(self._steps)))


@dataclasses.dataclass(frozen=True)
class Pinned:
    """An augmentation that carries the steps' fingerprints into the key of the compiled program."""

    augment: "Augment | None"
    steps: frozenset[str]

    def __call__(self, key: jax.Array, x: Batch) -> Batch:
        return x if self.augment is None else self.augment(key, x)


@cache
def software() -> str:
    """The code that shapes a training step. Ours goes by its source, which can change under one version number."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for part in ("core", "nets", "training") for path in (package / part).rglob("*.py")):
        digest.update(path.read_text(encoding="utf-8").encode())
    versions = [f"{name} {metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax", "jaxunlearn")]
    return f"{', '.join(versions)} ({digest.hexdigest()[:8]})"


def digest_of(tree: Any) -> str:
    return _sha256("", jax.tree.leaves(tree))


def _lowered(descent: Any, signature: Signature, shapes: Shapes) -> str | None:
    # Flat arguments and results, which the text would otherwise name.
    def step(number: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        carry, rows, key = jax.tree.unflatten(shapes.structure, leaves)
        return jax.tree.leaves(take_steps(descent, signature, carry, (rows,), jax.numpy.ones(1), number, 1, key))

    program, text = lowered(step, np.int32(0), *shapes.leaves)
    if any(equation.name in _CALLBACKS for equation in program.walk()):
        return None
    # JAX may pass constants as hidden arguments, and then the text does not hold their values.
    programs = list(program.programs())
    constants = [array for each in programs for array in each.constants.values()]
    for each in programs:
        constants += [number for value, number in each.literals.items() if value not in each.outputs]
    return _sha256(_without_names(text), constants)


def _without_names(text: str) -> str:
    """The module with its inner functions numbered, since they are named after the Python ones."""
    symbol = r'@(?:"[^"]*"|[\w$.-]+)'
    numbers = {name: f"@{at}" for at, name in enumerate(re.findall(rf"func\.func private ({symbol})", text))}
    return re.sub(symbol, lambda match: numbers.get(match[0], match[0]), text)


def _sha256(text: str, arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in map(np.asarray, map(untyped, arrays)):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
