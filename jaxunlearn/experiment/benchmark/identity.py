"""Telling whether a user's function or method is the one that an earlier process ran."""

import dis
import enum
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxunlearn.core.data.dataset import Dataset

_PLAIN = (bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype, types.NoneType, type(...))
_MOST_PARTS, _MOST_DEPTH = 100_000, 60
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")] + [Path(__file__).parents[2]]


class Identity(NamedTuple):
    """
    Attributes:
        digest: Of the code, and of the settings, closures and globals that it reads. Equal in every process.
        whole: False if it reaches something whose contents are left out, so that equal digests prove nothing. Arrays
            are, because they may hold forgotten rows.
    """

    digest: str
    whole: bool


def identity_of(value: Any) -> Identity:
    walk = _Walk()
    return Identity(hashlib.sha256(walk.text(value, 0).encode()).hexdigest(), walk.whole)


class _Walk:
    def __init__(self) -> None:
        self.whole, self._parts = True, 0
        # The objects are kept, or a later one could take an earlier one's id.
        self._seen: dict[int, tuple[int, Any]] = {}

    def text(self, value: Any, depth: int) -> str:
        self._parts += 1
        if self._parts > _MOST_PARTS or depth > _MOST_DEPTH:
            return self._left_out(value)
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, set | frozenset):
            return repr(sorted(self.text(each, depth + 1) for each in value))
        # Python shares equal tuples and code when it likes, so being the same object means nothing for those.
        if not isinstance(value, tuple | types.CodeType):
            if id(value) in self._seen:
                return f"#{self._seen[id(value)][0]}"
            self._seen[id(value)] = len(self._seen), value
        if (parts := _parts(value)) is None:
            return self._left_out(value)
        return f"{type(value).__qualname__}({', '.join(self.text(each, depth + 1) for each in parts)})"

    def _left_out(self, value: Any) -> str:
        self.whole = False
        return type(value).__qualname__


def _parts(value: Any) -> list[Any] | None:
    """What decides how it behaves; None if that cannot, or must not, be read."""
    match value:
        case np.ndarray() | jax.Array() | Dataset():
            return None
        case jax.sharding.Mesh():
            return [repr(value), [device.id for device in value.devices.flat]]
        case tuple() | list():
            return [*value]
        case Mapping():
            return [*value.items()]
        case partial():
            return [value.func, value.args, value.keywords]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.ModuleType():
            return _release(value.__name__)
        case type():
            if release := _release(value.__module__):
                return [release, value.__qualname__]
            own = {name: each for name, each in vars(value).items() if name[0] != "_" or _is_code(each)}
            return [value.__bases__, own]
        case types.FunctionType():
            return _function(value)
        case types.BuiltinFunctionType() | np.ufunc():
            return [value.__name__] if isinstance(getattr(value, "__self__", None), types.ModuleType | None) else None
    if "__wrapped__" in (members := getattr(value, "__dict__", {})):  # as by jax.jit
        return [type(value), members["__wrapped__"]]
    return [type(value), members] if hasattr(value, "__dict__") else None


def _function(function: types.FunctionType) -> list[Any]:
    held = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # a variable that is yet to be assigned
            held.append(None)
    if release := _release(function.__globals__.get("__name__", "")):
        return [release, function.__code__.co_qualname, held]
    return [function.__code__, held, [*_read_by(function.__code__, function.__globals__)]]


def _read_by(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" or step.argval in ("open", "environ", "getenv"):
            yield object()  # it reaches beyond its own variables
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
            yield scope[step.argval]
        elif isinstance(step.argval, types.CodeType):
            yield from _read_by(step.argval, scope)


def _is_code(member: Any) -> bool:
    return isinstance(member, types.FunctionType | staticmethod | classmethod | property)


def _release(module: str) -> list[str] | None:
    """The name and version that stand for the code of an installed module; None for the user's own."""
    top = sys.modules.get(module.partition(".")[0])
    file = getattr(sys.modules.get(module), "__file__", None)
    installed = file and module != "__main__" and any(map(Path(file).is_relative_to, _INSTALLED))
    return [module, str(getattr(top, "__version__", ""))] if installed or module in sys.builtin_module_names else None
