"""What every table of a config has in common."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Annotated, Any, TypeAlias

import pydantic

from jaxunlearn.core.errors import InputError
from jaxunlearn.core.limits import MOST_REPEATS
from jaxunlearn.core.text import suggestion

Share: TypeAlias = Annotated[float, pydantic.Field(gt=0, lt=1)]
Repeats: TypeAlias = Annotated[int, pydantic.Field(gt=0, le=MOST_REPEATS)]


class Section(pydantic.BaseModel):
    # Strict, so that `true` or "1" is never taken for a number.
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := [key for key in table if key not in cls.model_fields][:10]):
            raise ValueError(" ".join(f"Unknown key {key!r}. {suggestion(key, cls.model_fields)}" for key in unknown))
        return table


def imported(name: str) -> Callable[..., Any]:
    """The function or class that "module:name" stands for."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {name!r}: {error}. Check the name, and that its module is on PYTHONPATH."
        ) from error
    if not callable(found):
        raise InputError(f"{name} must be a function or a class, not {type(found).__name__}.")
    return found


def require_settings(name: str, parameters: Iterable[Parameter], settings: Mapping[str, Any]) -> None:
    """Require `settings` to be keyword arguments that those parameters accept, with none missing."""
    parameters = list(parameters)
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for key in settings:
        if key not in named and not takes_any:
            raise ValueError(f"{name} has no setting {key!r}. {suggestion(key, named)}")
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in settings:
            raise ValueError(f"{name} needs settings = {{ {key} = ... }}.")
