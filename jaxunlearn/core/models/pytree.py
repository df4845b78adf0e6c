"""A model as a pytree whose structure is that of its function, whatever its past."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax

from jaxunlearn.core.data.batches import is_traced

# A field's metadata. Provenance stays with the model through `jax.tree.map`, but is no part of the tree's structure,
# and has its default inside a transformation. A cache may hold forgotten rows, so it is never copied.
PROVENANCE, CACHE = {"provenance": True}, {"cache": True}
# Provenance that is the user's code, which may close over rows, and so is not pickled.
CODE = PROVENANCE | {"code": True}
_LEAVES = "params", "state"


@dataclasses.dataclass(frozen=True)
class _Structure:
    """What JAX knows of a model besides its leaves. Only `settings` tells two structures apart."""

    settings: tuple[tuple[str, Any], ...]
    provenance: Mapping[str, Any] = dataclasses.field(compare=False)


def _flatten(model: Any) -> tuple[Any, _Structure]:
    fields = [field for field in dataclasses.fields(model) if field.name not in _LEAVES]
    kept = {field: getattr(model, field.name) for field in fields if not field.metadata.get("cache")}
    provenance = {field.name: value for field, value in kept.items() if field.metadata.get("provenance")}
    settings = [(field.name, value) for field, value in kept.items() if field.name not in provenance]
    leaves = [(jax.tree_util.GetAttrKey(name), getattr(model, name)) for name in _LEAVES]
    return leaves, _Structure((*settings, ("history", model.history.untracked())), provenance)


def _unflatten(cls: type, structure: _Structure, children: Any) -> Any:
    # One trace serves every model of this structure, so it must not hand the first one's past to the others.
    provenance = {} if is_traced(children) else structure.provenance
    return cls(**dict(zip(_LEAVES, children, strict=True)), **{**dict(structure.settings), **provenance})


def register(cls: type) -> None:
    jax.tree_util.register_pytree_with_keys(cls, _flatten, partial(_unflatten, cls))


def reduced(model: Any) -> tuple[Any, ...]:
    """For `copy` and `pickle`."""
    structure, code = _flatten(model)[1], {field.name for field in dataclasses.fields(model) if field.metadata == CODE}
    kept = {name: value for name, value in structure.provenance.items() if name not in code}
    return _unflatten, (type(model), _Structure(structure.settings, kept), (model.params, model.state))
