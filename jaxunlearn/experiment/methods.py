"""`[[methods]]`: a family's public method by name, with its settings."""

import dataclasses
import inspect
from importlib import import_module
from typing import Any, ClassVar, Self

import pydantic
from pydantic import Field

from jaxunlearn.core.method import Context, Method, Outcome
from jaxunlearn.core.model import Model
from jaxunlearn.core.request import Change
from jaxunlearn.datasets.text import suggestion
from jaxunlearn.experiment.section import Section

FAMILIES = ("linear",)

# Every run has these two.
NO_UPDATE = "no update"
RETRAIN = "retrain"


class MethodEntry(Section):
    name: str
    label: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)

    @property
    def title(self) -> str:
        return self.label or self.name

    @pydantic.model_validator(mode="after")
    def _require_buildable(self) -> Self:
        self.build()
        return self

    def build(self) -> Method:
        known = _methods()
        if self.name not in known:
            hint = suggestion(self.name, known)
            raise ValueError(f"Unknown method {self.name!r}. {hint} Retraining and no update are always compared.")
        parameters = inspect.signature(known[self.name]).parameters
        for key in self.settings:
            if key not in parameters:
                raise ValueError(f"{self.name} has no setting {key!r}. {suggestion(key, parameters)}")
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in self.settings:
                raise ValueError(f"{self.name} needs settings = {{ {key} = ... }}.")
        return known[self.name](**self.settings)


def _methods() -> dict[str, Any]:
    modules = {family: import_module(f"jaxunlearn.{family}") for family in FAMILIES}
    public = {f"{family}.{name}": getattr(each, name) for family, each in modules.items() for name in each.__all__}
    return {name: value for name, value in public.items() if hasattr(value, "check") and hasattr(value, "apply")}


@dataclasses.dataclass(frozen=True)
class NoUpdate:
    """The original weights. They go through `unlearn` so that revoked columns are zero for them too."""

    needs: ClassVar[frozenset[str]] = frozenset()

    def check(self, model: Model, change: Change) -> None:
        """Doing nothing serves every request."""

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        return Outcome(model)
