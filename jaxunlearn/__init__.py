"""Fast, audited machine unlearning in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxunlearn.core.lazy import lazy_names

if TYPE_CHECKING:
    from jaxunlearn import audit, curvature, datasets, deep, federated, linear, lm, nets, sisa, store, training
    from jaxunlearn.core.dataset import Dataset
    from jaxunlearn.core.errors import (
        BudgetError,
        ForgettingError,
        InputError,
        RequestError,
        SolverError,
        StorageError,
        UnlearningError,
        UnsupportedError,
    )
    from jaxunlearn.core.guarantee import Guarantee
    from jaxunlearn.core.method import Context, Method, Outcome
    from jaxunlearn.core.model import Model
    from jaxunlearn.core.request import Change, Request
    from jaxunlearn.core.retrain import Retrain
    from jaxunlearn.core.storage import load, save
    from jaxunlearn.core.unlearn import Result, unlearn
    from jaxunlearn.training.recipe import Recipe, train

__all__ = [
    "BudgetError",
    "Change",
    "Context",
    "Dataset",
    "ForgettingError",
    "Guarantee",
    "InputError",
    "Method",
    "Model",
    "Outcome",
    "Recipe",
    "Request",
    "RequestError",
    "Result",
    "Retrain",
    "SolverError",
    "StorageError",
    "UnlearningError",
    "UnsupportedError",
    "audit",
    "curvature",
    "datasets",
    "deep",
    "federated",
    "linear",
    "lm",
    "load",
    "nets",
    "save",
    "sisa",
    "store",
    "train",
    "training",
    "unlearn",
]

# Names load on first use, so that the command line can answer without starting JAX.
_HOMES = {
    "core.dataset": ("Dataset",),
    "core.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "core.guarantee": ("Guarantee",),
    "core.method": ("Context", "Method", "Outcome"),
    "core.model": ("Model",),
    "core.request": ("Change", "Request"),
    "core.retrain": ("Retrain",),
    "core.storage": ("load", "save"),
    "core.unlearn": ("Result", "unlearn"),
    "training.recipe": ("Recipe", "train"),
}
_SUBPACKAGES = set(__all__).difference(*_HOMES.values())


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    return lazy_names(__name__, _HOMES)(name)


def __dir__() -> list[str]:
    return __all__
