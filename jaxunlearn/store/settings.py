"""What was chosen when a store was fitted. None of it is computed from rows."""

import dataclasses
from importlib import import_module
from typing import Any, Literal, TypeAlias, get_args

from jaxunlearn.core.errors import InputError, require_choice, require_count, require_number

ModelName: TypeAlias = Literal["logistic", "svm", "ridge", "sisa"]

_LINEAR = {"l2": 1.0}
_SISA = {"shards": 8, "slices": 2, "epochs": 12, "seed": 0}


@dataclasses.dataclass(frozen=True)
class Settings:
    """
    Attributes:
        options: The model's own: `l2`, or `shards`, `slices`, `epochs` and `seed`.
        missing, categorical: How the table was read, and so how later ones are.
        ignored: The columns that were dropped or have been revoked.
    """

    model: ModelName
    options: dict[str, Any]
    target: str
    id: str | None
    subject: str | None
    missing: list[str]
    categorical: list[str]
    ignored: list[str]

    @property
    def classifies(self) -> bool:
        return self.model != "ridge"

    @property
    def learner(self) -> Any:
        """The module that trains this kind of model. It imports JAX, which reading the ledger should not wait for."""
        return import_module(f"jaxunlearn.store.{'sisa' if self.model == 'sisa' else 'linear'}")


def model_options(model: ModelName, **given: Any) -> dict[str, Any]:
    require_choice("model", model, get_args(ModelName))
    defaults = _SISA if model == "sisa" else _LINEAR
    chosen = {name: value for name, value in given.items() if value is not None}
    for name, value in chosen.items():
        if name not in defaults:
            raise InputError(f"{name} is not a setting of a {model} model, which has {', '.join(defaults)}.")
        if name == "l2":
            require_number(name, value)
        else:
            require_count(name, value, least=0 if name == "seed" else 1)
            if value >= 2**31:
                raise InputError(f"{name} must be below {2**31:,}, not {value}.")
    return {name: type(default)(chosen.get(name, default)) for name, default in defaults.items()}
