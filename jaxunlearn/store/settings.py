"""What was chosen when a store was fitted, and how its table was written. None of it holds a value from the rows."""

import dataclasses
from typing import Any, Literal, Self, TypeAlias, get_args

from jaxunlearn.core.errors import InputError, require_choice, require_count, require_number

ModelName: TypeAlias = Literal["logistic", "svm", "ridge", "sisa"]

_LINEAR = {"l2": 1.0}
_SISA = {"shards": 8, "slices": 2, "epochs": 12, "seed": 0}
_MOST = {"shards": 1_000, "slices": 100, "epochs": 10_000, "seed": 2**31 - 1}


@dataclasses.dataclass(frozen=True)
class Source:
    """What later requests must know of the table that was fitted.

    Attributes:
        decimal: Its decimal mark, if that was given or proved.
        numberings: For a store that numbers its rows, the columns that numbered them otherwise and are not stored.
            For each, whether some of its numbers are row numbers too.
        date_orders: "dmy" or "mdy", for each column of dates that had the day and the month as numbers before the year.
            None once it has come in both orders.
        numbered: For a store that numbers its rows, how many numbers it has used; None if it did not record that.
    """

    decimal: str | None
    numberings: dict[str, bool]
    date_orders: dict[str, Any] = dataclasses.field(default_factory=dict)
    numbered: int | None = None


@dataclasses.dataclass(frozen=True)
class Pin:
    """A pretrained encoder.

    Attributes:
        name, revision: Its name and commit on the Hugging Face Hub; or its folder, and None.
        digest: A hash of its weights, tokenizer and settings.
    """

    name: str
    revision: str | None
    digest: str
    width: int


@dataclasses.dataclass(frozen=True)
class Settings:
    """
    Attributes:
        options: The model's own: `l2`, or `shards`, `slices`, `epochs` and `seed`.
        missing, categorical: How the table was read, and so how later ones are.
        ignored: The columns that were dropped or have been revoked.
        source: None in a store that did not record it. Such a store also spelled numeric categories by their value.
        text, encoder: The columns of free text, and what embeds them if they are not read as terms.
    """

    model: ModelName
    options: dict[str, Any]
    target: str
    id: str | None
    subject: str | None
    missing: list[str]
    categorical: list[str]
    ignored: list[str]
    source: Source | None = None
    text: list[str] = dataclasses.field(default_factory=list)
    encoder: Pin | None = None

    @classmethod
    def from_json(cls, entries: dict[str, Any]) -> Self:
        own, source = dict(entries["settings"]), entries.get("source")
        pin = own.pop("encoder", None)
        return cls(**own, source=Source(**source) if source else None, encoder=pin and Pin(**pin))

    def to_json(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        return {"source": settings.pop("source"), "settings": settings}

    @property
    def classifies(self) -> bool:
        return self.model != "ridge"

    @property
    def spelling(self) -> dict[str, Any]:
        """The keywords of `Spelling` that every later table is read with."""
        return {"missing": self.missing, "categorical": self.categorical, "text": self.text}

    def date_order(self, name: str) -> Any:
        """The one that this column had in the fitted table, if any."""
        return self.source and self.source.date_orders.get(name)

    @property
    def marks(self) -> list[str]:
        """The decimal marks that the fitted table may have had, as far as it showed one."""
        return [".", ","] if self.source is None else list(self.source.decimal or "")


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
            require_count(name, value, least=0 if name == "seed" else 1, most=_MOST[name])
    return {name: type(default)(chosen.get(name, default)) for name, default in defaults.items()}
