"""Evidence about whether a model has forgotten. The yardstick is always a model retrained without the rows."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
