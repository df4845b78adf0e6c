"""How a store reads its tables, so that later ones agree with the one that it was fitted on."""

from typing import Any

from jaxunlearn.store.coding import Coding
from jaxunlearn.store.settings import Settings
from jaxunlearn.tables.categories import Categories
from jaxunlearn.tables.reader import Spelling


def spelling_of(settings: Settings, given: dict[str, Any]) -> Spelling:
    kept: dict[str, Any] = {"missing": tuple(settings.missing), "categorical": tuple(settings.categorical)}
    return Spelling(**kept | given)


def marks(settings: Settings) -> list[str]:
    """The decimal marks that the fitted table may have had, as far as it showed one."""
    if settings.source is None:
        return [".", ","]
    return [settings.source.decimal] if settings.source.decimal else []


def categories(name: str, settings: Settings, coding: Coding) -> Categories:
    """Of an input column, or the target's classes."""
    known = coding.classes if name == settings.target else coding.encoder.categories.get(name)
    return Categories(known or (), by_value=settings.source is None or name not in settings.categorical)
