"""A table, a model trained on it and a ledger, in one folder that takes erasure requests."""

from typing import TYPE_CHECKING

from jaxunlearn.core.lazy import lazy_names

if TYPE_CHECKING:
    from jaxunlearn.store.ledger import Receipt
    from jaxunlearn.store.predictions import Predictions
    from jaxunlearn.store.requests import Preview
    from jaxunlearn.store.store import Store, fit

__all__ = ["Predictions", "Preview", "Receipt", "Store", "fit"]

__getattr__ = lazy_names(
    __name__,
    {"ledger": ("Receipt",), "predictions": ("Predictions",), "requests": ("Preview",), "store": ("Store", "fit")},
)
