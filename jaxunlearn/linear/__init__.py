"""Logistic, ridge and squared-hinge models, and ways to unlearn from them. All of it computes in float64."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
