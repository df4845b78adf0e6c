"""A table, a model trained on it and a ledger, in one folder that takes erasure requests."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
