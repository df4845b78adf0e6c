"""Pretrained encoders of texts and images: exact heads on their features, and fine-tuned classifiers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
