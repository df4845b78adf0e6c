"""Unlearning for neural networks. With no arguments a method finds its own strength."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
