"""Telling training steps apart by what they compute, not by the names or addresses of their functions."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxunlearn.core import shards
from jaxunlearn.core.models import frozen
from jaxunlearn.core.models.jaxprs import Shapes, lowered
from jaxunlearn.core.models.model import Model, precision_scope
from jaxunlearn.core.models.on_mesh import placed
from jaxunlearn.training.feed import Feed
from jaxunlearn.training.loop import Descent, Signature, take_steps
from jaxunlearn.training.placement import untyped

_CALLBACKS = ("pure_callback", "io_callback")


class StepDigests:
    """Lowers a step once for each distinct model function, so keep it for one call.

    Kept for longer, it would miss a change in a variable that the step's functions read.
    """

    def __init__(self) -> None:
        self._lowered = lru_cache(maxsize=4)(_lowered)

    def __call__(self, descent: Descent, model: Model, feed: Feed) -> str | None:
        """Equal for steps that compute the same. None if a step calls back into Python, which is opaque."""
        with precision_scope(model), placed(model) as own:
            shapes = Shapes.of((descent.start(own), feed.sample(), jax.random.key(0), frozen.parts(own.state)))
            step = self._lowered(descent, Signature.of(own), shapes)
        return step and step + fixed_digest(model)


def fixed_digest(model: Model) -> str:
    """Of what it has besides its code and the arrays that training moves: a frozen base and a reader. Often empty."""
    base = frozen.parts(model.state)
    return digest_of(base, model.reader.digest if model.reader else "") if base or model.reader else ""


def _lowered(descent: Descent, signature: Signature, shapes: Shapes) -> str | None:
    # Flat arguments and results, which the text would otherwise name.
    def step(number: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        carry, rows, key, base = jax.tree.unflatten(shapes.structure, leaves)
        return jax.tree.leaves(take_steps(descent, signature, carry, (rows,), jax.numpy.ones(1), number, 1, key, base))

    return program_digest(step, np.int32(0), *shapes.leaves)


def program_digest(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Equal for functions that compute the same from such arguments. None if one calls back into Python."""
    program, text = lowered(function, *arguments)
    if any(equation.name in _CALLBACKS for equation in program.walk()):
        return None
    # JAX may pass constants as hidden arguments, and then the text does not hold their values.
    programs = list(program.programs())
    constants = [array for each in programs for array in each.constants.values()]
    for each in programs:
        constants += [number for value, number in each.literals.items() if value not in each.outputs]
    return digest_of(constants, _without_names(text))


def digest_of(tree: Any, text: str = "") -> str:
    """A SHA-256 of the text, and of the dtypes, shapes and values of the tree's arrays."""
    digest = hashlib.sha256(text.encode())
    for leaf in map(untyped, jax.tree.leaves(tree)):
        array = leaf if shards.is_split(leaf) else np.asarray(leaf)
        digest.update(f"{array.dtype}{array.shape}".encode())
        for block in shards.blocks(array):
            digest.update(block.tobytes())
    return digest.hexdigest()


@cache
def software() -> str:
    """The code that shapes a training step. Ours goes by its source, which can change under one version number."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for part in ("core", "nets", "training") for path in (package / part).rglob("*.py")):
        digest.update(path.read_text(encoding="utf-8").encode())
    versions = [f"{name} {metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax", "jaxunlearn")]
    return f"{', '.join(versions)} ({digest.hexdigest()[:8]})"


def _without_names(text: str) -> str:
    """The module with its inner functions numbered, since they are named after the Python ones."""
    symbol = r'@(?:"[^"]*"|[\w$.-]+)'
    numbers = {name: f"@{at}" for at, name in enumerate(re.findall(rf"func\.func private ({symbol})", text))}
    return re.sub(symbol, lambda match: numbers.get(match[0], match[0]), text)
