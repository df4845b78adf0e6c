"""Choosing layers of a pytree by name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import jax

from jaxunlearn.core.errors import InputError, listed

Layers: TypeAlias = str | Sequence[str] | None


def paths(tree: Any) -> list[str]:
    """A name for each leaf, such as "blocks/0/conv/kernel"."""
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]


def selected(tree: Any, layers: Layers) -> tuple[bool, ...]:
    """A flag for each leaf. A pattern, which may hold `*`, chooses the leaves at or under it; None chooses all."""
    names = paths(tree)
    if layers is None:
        return (True,) * len(names)
    patterns = [layers] if isinstance(layers, str) else list(layers) if isinstance(layers, Sequence) else []
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(
            f"layers must be a path or a list of paths, not {layers!r}. The paths are {listed(names, 40)}."
        )
    matches = {
        pattern: [fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for name in names]
        for pattern in patterns
    }
    if unmatched := [pattern for pattern, flags in matches.items() if not any(flags)]:
        raise InputError(f"No weights match the layers {listed(unmatched)}. The paths are {listed(names, 40)}.")
    return tuple(any(flags) for flags in zip(*matches.values(), strict=True))
