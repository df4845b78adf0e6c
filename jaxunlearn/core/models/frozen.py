"""The part of a model's state that nothing ever changes, such as the base under an adapter.

It is an argument of every program, like any other leaf. But training carries no copy of it, and models that train side
by side or form an ensemble share one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxunlearn.core.data.hashing import hash_weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    value: Any


def parts(tree: Any) -> list[Frozen]:
    return list(filter(_is_frozen, jax.tree.leaves(tree, is_leaf=_is_frozen)))


def hollow(tree: Any) -> Any:
    """Without the frozen arrays, and with their places marked."""
    return filled(tree, [Frozen(None)] * len(parts(tree)))


def filled(tree: Any, given: Sequence[Frozen]) -> Any:
    """With those `parts` in place of its own."""
    each = iter(given)
    return (
        jax.tree.map(lambda node: next(each) if _is_frozen(node) else node, tree, is_leaf=_is_frozen) if given else tree
    )


def map_others(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`jax.tree.map` over the leaves that are not frozen. The frozen ones are those of the first tree."""
    return jax.tree.map(
        lambda *nodes: nodes[0] if _is_frozen(nodes[0]) else function(*nodes), tree, *rest, is_leaf=_is_frozen
    )


def are_equal(first: Any, second: Any) -> bool:
    """Whether two trees have the same frozen arrays."""
    ours, theirs = (jax.tree.leaves(parts(tree)) for tree in (first, second))
    return list(map(id, ours)) == list(map(id, theirs)) or hash_weights(ours) == hash_weights(theirs)


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)
