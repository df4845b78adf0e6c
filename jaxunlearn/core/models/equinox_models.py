"""Equinox modules as pure forward functions. Weights and state are dicts by path, such as "layers/0/weight"."""

import dataclasses
import inspect
from typing import Any

import equinox as eqx
import jax

from jaxunlearn.core.errors import InputError, listed
from jaxunlearn.core.models.arguments import mode_keywords, spread


@jax.tree_util.register_pytree_node_class
class _State(eqx.nn.State):
    """Inside `shard_map`, Equinox takes a constant flag for another type than the traced one that it replaces."""

    def set(self, item: Any, value: Any) -> Any:
        return _tolerant(super().set(item, value | (self.get(item) & False) if _is_flag(value) else value))


def _is_flag(value: Any) -> bool:
    return eqx.is_array(value) and value.dtype == bool


def _tolerant(state: Any) -> Any:
    state.__class__ = _State  # `set` makes a plain State, whatever it is called on
    return state


@dataclasses.dataclass(frozen=True)
class Equinox:
    """Equal for modules of equal structure, so that they share compiled programs.

    Attributes:
        leaves: For each leaf of the module, its path if it is an array, and otherwise its value.
        stateful: The group and the path of each entry of the `eqx.nn.State`, in its order.
        axis: The name by which BatchNorm knows the batch.
    """

    structure: Any
    leaves: tuple[tuple[str | None, Any], ...]
    state_structure: Any
    stateful: tuple[tuple[str, str], ...]
    axis: Any

    def __hash__(self) -> int:
        return hash((len(self.leaves), self.stateful))  # the module's own fields need not have a hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Through an empty module, since a copy of its tree structure would not be Equinox's own.
        hollow = self.structure.unflatten([0] * len(self.leaves))
        return _from_hollow, (hollow, self.leaves, self.state_structure, self.stateful, self.axis)

    def module(self, params: Any, state: Any, *, train: bool = False) -> tuple[Any, Any]:
        """With its `eqx.nn.State`, or None if it was given none."""
        arrays = {**params, **state.get("buffers", {})}
        module = self.structure.unflatten([value if path is None else arrays[path] for path, value in self.leaves])
        values = jax.tree.leaves([state[group][path] for group, path in self.stateful])
        return eqx.nn.inference_mode(module, not train), self.state_structure.unflatten(values)

    def __call__(self, params: Any, state: Any, x: Any, key: Any, train: bool) -> tuple[Any, Any]:
        module, own = self.module(params, state, train=train)
        own = _tolerant(own) if any(map(_is_flag, jax.tree.leaves(own))) else own
        call = type(module).__call__.__get__(module)
        parameters, modes = inspect.signature(call).parameters, dict(mode_keywords(call, None, train=train))
        modes |= {"inference": not train} if "inference" in parameters else {}

        def one(row: Any, key: Any) -> tuple[Any, Any]:
            inputs, named = spread(call, row)
            named |= modes | {name: key for name in parameters if name in ("rng", "key") or name.endswith("_key")}
            if own is None:
                return module(*inputs, **named), None
            given = (inputs, named | {"state": own}) if "state" in parameters else ((*inputs, own), named)
            outputs, updated = module(*given[0], **given[1])
            return outputs, [updated.get(index) for index in _indexes(module).values()] if train else None

        if train and key is not None:
            key, key_axis = jax.random.split(key, len(jax.tree.leaves(x)[0])), 0
        else:
            # A module may split its key whatever the mode. One key for all keeps a row's outputs its own.
            key, key_axis = None if train else jax.random.key(0), None
        outputs, values = jax.vmap(one, (0, key_axis), (0, None), axis_name=self.axis)(x, key)
        return outputs, state if values is None else {**state, **_grouped(self.stateful, values)}

    def blank_state(self, state: Any) -> Any:
        """A state from which one training call leaves BatchNorm with just that batch's statistics."""

        def blank(leaf: Any) -> Any:
            return jax.numpy.full_like(leaf, leaf.dtype == bool)  # "first time" is true, and all else is zero

        return {group: jax.tree.map(blank, part) if group == "batch_stats" else part for group, part in state.items()}


def from_equinox(module: Any, state: Any) -> tuple[Equinox, Any, Any]:
    if not isinstance(module, eqx.Module) or not callable(module):
        raise InputError(f"from_equinox takes a callable eqx.Module, not {type(module).__name__}.")
    if not (isinstance(state, eqx.nn.State) or (state is None and not _indexes(module))):
        raise InputError(
            f"state must be the module's eqx.nn.State, not {type(state).__name__}. A module with BatchNorm needs "
            "one: pass both results of eqx.nn.make_with_state(YourModule)(...)."
        )
    norms = _of_type(module, eqx.nn.BatchNorm)
    axes = {name for norm in norms.values() for name in jax.tree.leaves(norm.axis_name)}
    if len(axes) > 1:
        raise InputError(f"The BatchNorm layers must share one axis_name, the batch's, but have {listed(axes)}.")
    if state is not None:
        module, state = _with_own_state(module, state)
    indexes = _indexes(module)
    stateful = tuple(("batch_stats" if path.rpartition("/")[0] in norms else "other", path) for path in indexes)
    groups = _grouped(stateful, [state.get(index) for index in indexes.values()])

    named, structure = jax.tree.flatten_with_path(eqx.nn.inference_mode(module))
    arrays = {_name(path): leaf for path, leaf in named if eqx.is_array(leaf)}
    leaves = tuple((_name(path), None) if eqx.is_array(leaf) else (None, leaf) for path, leaf in named)
    params = {path: leaf for path, leaf in arrays.items() if eqx.is_inexact_array(leaf)}
    if buffers := {path: leaf for path, leaf in arrays.items() if path not in params}:
        groups["buffers"] = buffers
    return Equinox(structure, leaves, jax.tree.structure(state), stateful, min(axes, default=None)), params, groups


def _from_hollow(module: Any, *fields: Any) -> Equinox:
    return Equinox(jax.tree.structure(module), *fields)


def _with_own_state(module: Any, state: Any) -> tuple[Any, Any]:
    """Keyed by path, however it was made, and with no second copy of the state inside the module."""

    def refilled(node: Any) -> Any:
        return eqx.nn.StateIndex(state.get(node)) if isinstance(node, eqx.nn.StateIndex) else node

    try:
        filled = jax.tree.map(refilled, module, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    except (KeyError, ValueError) as error:
        raise InputError("state is not this module's, or a call has used it up. Pass its latest state.") from error
    return eqx.nn.make_with_state(lambda: filled)()


def _grouped(places: tuple[tuple[str, str], ...], values: list[Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for (group, path), value in zip(places, values, strict=True):
        groups.setdefault(group, {})[path] = value
    return groups


def _indexes(module: Any) -> dict[str, Any]:
    return _of_type(module, eqx.nn.StateIndex)


def _of_type(module: Any, kind: type) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, kind))
    return {_name(path): node for path, node in nodes if isinstance(node, kind)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
