"""Blocks with a frozen base as one loop, so that a program holds one block's code and not every block's.

On a CPU each unrolled program of a small model takes a fifth of the weights' memory, and a request needs several. The
usual loop scans over stacked weights, which would be a copy of the base. Here each turn fetches its own block's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunlearn.nets.attention import Cache
from jaxunlearn.nets.lora import FACTORS
from jaxunlearn.nets.transformer import Block

_FEWEST_BLOCKS = 3


def can_roll(blocks: Sequence[Block]) -> bool:
    """Whether they have adapters, and differ in nothing but their values."""
    if len(blocks) < _FEWEST_BLOCKS or jax.default_backend() != "cpu" or not any(_in_adapter(blocks[0])):
        return False
    if _is_stacked(blocks[0]):
        return True
    # A layer that has been replaced by a function, to record its inputs, must be called once for each block.
    if any(map(callable, jax.tree.leaves(blocks))):
        return False
    first, *others = ((jax.tree.structure(each), list(map(jax.typeof, jax.tree.leaves(each)))) for each in blocks)
    return all(form == first for form in others)


def rolled(
    blocks: Sequence[Block], x: jax.Array, through: Callable[[Block, jax.Array], tuple[jax.Array, Cache]], remat: bool
) -> tuple[jax.Array, list[Cache]]:
    """`x` after `through` each block in turn, and their caches.

    The backward pass keeps each block's input and, without `remat`, its dear products. It computes the rest again.
    """
    flags, structure = _in_adapter(blocks[0]), jax.tree.structure(blocks[0])
    fetches: list[Any] = [partial(list, _leaves(block, of_adapter=False)) for block in blocks]
    adapters = [_leaves(block, of_adapter=True) for block in blocks]
    factors = adapters[0] if _is_stacked(blocks[0]) else _stacked(adapters)

    def turn(x: jax.Array, own: Any) -> tuple[jax.Array, Cache]:
        base, adapter = iter(jax.lax.switch(own[0], fetches)), iter(own[1])
        return through(jax.tree.unflatten(structure, [next(adapter if flag else base) for flag in flags]), x)

    policy = None if remat else partial(_is_dear, blocks[0].config.width)
    body = jax.checkpoint(turn, prevent_cse=False, policy=policy)
    x, caches = jax.lax.scan(body, x, (jnp.arange(len(blocks)), factors))
    return x, _unstacked(caches)


@jax.custom_vjp
def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _unstacked(tree: Any) -> list[Any]:
    """XLA would compile a kernel for each constant place. With places from a loop, a shape's slices share one."""
    numbers: Any = np.arange(len(jax.tree.leaves(tree)[0]), dtype=np.uint32)
    places = jax.lax.scan(lambda last, at: ([*last[1:], at], None), list(0 * numbers), numbers)[0]
    return [jax.tree.map(partial(jax.lax.dynamic_index_in_dim, index=at, keepdims=False), tree) for at in places]


_stacked.defvjp(lambda trees: (_stacked(trees), None), lambda _, slopes: (_unstacked(slopes),))


def _in_adapter(block: Block) -> list[bool]:
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(block))
    return [any(factor in path for factor in FACTORS) for path in paths]


def _leaves(block: Block, *, of_adapter: bool) -> list[jax.Array]:
    return [leaf for leaf, flag in zip(jax.tree.leaves(block), _in_adapter(block), strict=True) if flag == of_adapter]


def _is_stacked(block: Block) -> bool:
    """Whether it has every block's factors already, as `lora.stacking` leaves it."""
    return any(factor.ndim == 3 for factor in _leaves(block, of_adapter=True))


def _is_dear(width: int, primitive: Any, *operands: Any, **settings: Any) -> bool:
    """A product over an axis about as long as the width, as the base's are and attention's scores are not."""
    if primitive.name != "dot_general":
        return False
    return any(2 * operands[0].shape[axis] >= width for axis in settings["dimension_numbers"][0][0])
