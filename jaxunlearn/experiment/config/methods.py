"""`[[methods]]`: a family's public method by name, or the user's own as "module:Class", with its settings."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, PositiveInt

import jaxunlearn
from jaxunlearn.core.data.request import Change
from jaxunlearn.core.errors import UnlearningError, listed
from jaxunlearn.core.method import Context, Method, Outcome, require_method
from jaxunlearn.core.models.model import Model
from jaxunlearn.core.text import suggestion
from jaxunlearn.experiment.config.optimizers import ConstantOptimizerKind
from jaxunlearn.experiment.config.section import Section, imported, require_settings

FAMILIES = ("linear", "deep", "sisa", "federated", "pretrained")
DEFAULT = "default"

# Every run has these two.
NO_UPDATE = "no update"
RETRAIN = "retrain"
# In its place for a pretrained encoder, since it leaves out the time to embed the rows.
RETRAIN_HEAD = "retrain head"


class MethodEntry(Section):
    name: str
    label: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    optimizer: ConstantOptimizerKind | None = None
    # For a federated model: consent to pool the rows of all its clients, or of that many.
    pooled: Literal["all"] | PositiveInt | None = None

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def is_own(self) -> bool:
        return ":" in self.name

    @pydantic.model_validator(mode="after")
    def _require_buildable(self) -> Self:
        self.build()
        return self

    def build(self) -> Method | None:
        """The method, or None for the model's default."""
        settings = self.settings | ({"optimizer": self.optimizer.build()} if self.optimizer else {})
        if self.name == DEFAULT:
            if settings or self.pooled:
                raise ValueError(f"{DEFAULT!r} takes no settings. To set any, name a method.")
            return None
        kind = imported(self.name) if self.is_own else self._ours()
        require_settings(self.name, inspect.signature(kind).parameters.values(), settings)
        require_method(method := kind(**settings))
        if self.pooled is None:
            return method
        return jaxunlearn.federated.Pooled(method, clients=None if self.pooled == "all" else self.pooled)

    def _ours(self) -> Any:
        family = self.name.partition(".")[0]
        known = public_methods([family] if family in FAMILIES else FAMILIES)
        if self.name not in known:
            namesakes = " or ".join(repr(name) for name in known if name.endswith(f".{self.name}"))
            hint = f"Did you mean {namesakes}?" if namesakes else suggestion(self.name, [*known, DEFAULT])
            raise ValueError(f"Unknown method {self.name!r}. {hint} Retraining and no update are always compared.")
        return known[self.name]


def public_methods(families: Sequence[str]) -> dict[str, Any]:
    modules = {family: getattr(jaxunlearn, family) for family in families}
    public = {f"{family}.{name}": getattr(each, name) for family, each in modules.items() for name in each.__all__}
    return {name: value for name, value in public.items() if hasattr(value, "check") and hasattr(value, "apply")}


def name_of(method: Method) -> str:
    """A method's name under `ju.`."""
    kind = type(method)
    families = [family for family in FAMILIES if kind.__module__.startswith(f"jaxunlearn.{family}.")]
    return ".".join([*families, kind.__name__])


@contextlib.contextmanager
def blamed_on(title: str) -> Iterator[None]:
    try:
        yield
    except UnlearningError as error:
        error.add_note(f"This came from the method {title!r}.")
        raise


@dataclasses.dataclass(frozen=True)
class NoUpdate:
    """The original weights. They go through `unlearn` so that revoked columns are zero for them too."""

    needs: ClassVar[frozenset[str]] = frozenset()

    def check(self, model: Model, change: Change) -> None:
        """Doing nothing serves every request."""

    def apply(self, model: Model, change: Change, context: Context) -> Outcome:
        return Outcome(model)


def require_distinct_titles(titles: list[str]) -> None:
    if repeated := sorted({title for title in titles if titles.count(title) > 1}):
        raise ValueError(f"More than one method is shown as {listed(repeated)}. Give each its own label.")
