"""Image data sets, each read into a `Dataset` of uint8 NHWC images."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
